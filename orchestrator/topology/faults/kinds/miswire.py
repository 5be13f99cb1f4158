"""`miswire`: two cables were plugged into each other's ports, which the manager finds out at bring-up."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError
from fabriclab.model.channels import cable_of, reverse_of
from fabriclab.model.discovery import End
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.keys import START_KEYS, WrittenFault
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric
from fabriclab.orchestrator.topology.keys.patterns import match_channels


class Miswire(Fault):
    key = "miswire"
    order = 12
    help = "Swaps the far ends of these two cables, before the job."
    names = Target.LINKS
    can_last = False
    effect = Effect.SLOWDOWN
    least_fidelity = Fidelity.FLOW
    example = "'miswire=[nic0-leaf0,nic4-leaf1]'"
    changes_cabling = True

    @classmethod
    def check_keys(cls, written: WrittenFault) -> None:
        problem = "cables are swapped before the job; leave it out, or use down to pull one during a job"
        for key in START_KEYS:
            if getattr(written.entry, key):
                raise written.error(key, problem=problem)

    @classmethod
    def match(cls, patterns: list[str], wiring: Wiring) -> tuple[list[int], list[int]]:
        """It hits nothing during the job. `recable` matches the patterns."""
        return [], []

    def recable(self, wiring: Wiring, ports: list[End]) -> None:
        cables = sorted({cable_of(channel) for channel in match_channels(wiring, self.patterns)})
        _require_two_real_cables(wiring, cables)
        if len(set(map(wiring.network_of_cable, cables))) > 1:
            raise ConfigError("names a cable of each network, whose plugs differ; name two of one network")
        one, other = (reverse_of(wiring.upward_channel(cable)) for cable in cables)
        ports[one], ports[other] = ports[other], ports[one]
        for channel in (one, other):
            address = ports[channel].address
            if address == ports[reverse_of(channel)].address:
                raise ConfigError(f"would cable {wiring.names[address]} to itself; name other cables")

    def act(self, fabric: RunningFabric) -> None:
        """The cables were swapped as the topology was loaded, so nothing is left to do."""

    def longest_outage(self) -> None:
        return None

    @property
    def target(self) -> list[str]:
        return self.patterns


def _require_two_real_cables(wiring: Wiring, cables: list[int]) -> None:
    inner = [cable for cable in cables if wiring.is_inner(cable)]
    if inner and len(cables) <= 2:
        raise ConfigError(f"{wiring.cable_name(inner[0])} is inside a chip; name cables between routers")
    if len(cables) != 2:
        problem = f"swaps the far ends of two cables, and this names {len(cables):,}"
        raise ConfigError(f"{problem}; {_how_to_name_two(wiring, cables[0])}")


def _how_to_name_two(wiring: Wiring, named: int) -> str:
    real = [cable for cable in range(wiring.cables) if not wiring.is_inner(cable)]
    if len(real) < 2:
        return "the fabric has no two, so leave it out"
    first = named if named in real else real[0]
    # A second cable that shares no device with the first makes the plainest example.
    second = min(
        (cable for cable in real if cable != first),
        key=lambda cable: len(set(wiring.ends(cable)) & set(wiring.ends(first))),
    )
    names = [wiring.cable_name(cable, exactly=True) for cable in (first, second)]
    return f"write it like [{', '.join(names)}]"
