"""`drain`: traffic is moved off a link, a NIC or a switch, so that work on it loses nothing."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from fabriclab.core.errors import ConfigError
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.reach import Reach
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.drained_parts import match_parts, parts_of, why_not_drain
from fabriclab.orchestrator.topology.faults.fault import CableState, Effect, Fault, Target, Trigger
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Drain(Fault):
    key = "drain"
    order = 20
    help = "Moves traffic off these links, NICs or switches, with no frame lost. `duration` puts them back."
    takes = ("duration",)
    example = "drain=spine0,at=10us,duration=200us"
    names = Target.LINKS_OR_DEVICES
    can_last = True
    effect = Effect.SLOWDOWN
    trigger = Trigger.CONSENT
    least_fidelity = Fidelity.FLOW
    cable_state = CableState.DRAINED
    drains = True

    @classmethod
    def match(cls, patterns: list[str], wiring: Wiring) -> tuple[list[int], list[int]]:
        return match_parts(*super().match(patterns, wiring), wiring)

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        parts = parts_of(wiring, self.channels, self.devices)
        if problem := why_not_drain(wiring, parts, [], partial(Reach, wiring)):
            raise ConfigError(f"{problem}; drain only what the fabric has another way round")

    def act(self, fabric: RunningFabric) -> None:
        schedule = fabric.schedule
        if problem := fabric.why_not_drain(self.channels, self.devices):
            schedule.note_refused(problem)
            return
        schedule.note_fired(str(self))
        fabric.drain(self.channels, self.devices)
        if self.entry.duration:
            schedule.end_at(schedule.now + self.entry.duration, str(self), partial(self.undo, fabric))

    @property
    def undo_after(self) -> None:
        """A drain that is refused has no end, so `act` plans that itself."""
        return None

    def undo(self, fabric: RunningFabric) -> None:
        fabric.undrain(self.channels, self.devices)

    def longest_outage(self) -> None:
        return None
