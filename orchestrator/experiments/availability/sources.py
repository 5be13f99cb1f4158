"""The outages of one topology, drawn from rates or taken from a trace.

Each part draws from its own name and the seed. So a longer period starts as the shorter one does, and two
topologies have the same failures in the parts that they share, which leaves less noise in their difference.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.rng import stable_hash
from fabriclab.orchestrator.experiments.availability.fault_trace import FaultTrace
from fabriclab.orchestrator.experiments.availability.outages import Cause, Outage
from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind, parts_of
from fabriclab.orchestrator.experiments.availability.rates import Rates, Repair
from fabriclab.orchestrator.topology.loading.load import Topology

# The rate of software failures is that of a server. On a fabric that has no servers, this many xPUs share it.
_XPUS_OF_A_SERVER = 8
_VALUES_OF_A_DRAW = 1 << 52


class _Exposure(NamedTuple):
    """One way in which one part can fail."""

    cause: Cause
    part: Part
    mtbf: float
    repair: Repair


class DrawnOutages:
    def __init__(self, topology: Topology, rates: Rates, job_xpus: Collection[int]) -> None:
        server_of = topology.wiring.server_of
        job_kind = PartKind.SERVER if server_of else PartKind.XPU
        job_parts = {server_of[xpu] for xpu in job_xpus} if server_of else set(job_xpus)
        self._exposures: list[_Exposure] = []
        for part in parts_of(topology):
            causes = [Cause(part.kind)]
            if part.kind is PartKind.CABLE:
                causes.append(Cause.FLAP)
            if part.kind is job_kind and part.number in job_parts:
                causes.append(Cause.SOFTWARE)
            for cause in causes:
                mtbf = rates[cause].mtbf_with(part.optics)
                if cause is Cause.SOFTWARE and not server_of:
                    mtbf *= _XPUS_OF_A_SERVER
                if math.isfinite(mtbf):
                    self._exposures.append(_Exposure(cause, part, mtbf, rates[cause].repair))

    def expected(self, period: int) -> float:
        """About how many there are in a period. The median is the safe side of a repair's long tail."""
        return sum(period / (each.mtbf + each.repair.median) for each in self._exposures)

    def during(self, period: int, seed: int) -> list[Outage]:
        outages = (outage for each in self._exposures for outage in _life_of(each, period, seed))
        return sorted(outages, key=lambda outage: outage.start)


def _life_of(exposure: _Exposure, period: int, seed: int) -> Iterator[Outage]:
    """A part works for an exponential time, is repaired, and is then as good as new."""
    cause, part, mtbf, repair = exposure
    name = f"{cause} {part.name}"
    repaired = 0
    failures = 0
    while (start := repaired + math.ceil(-mtbf * math.log(_uniform(seed, name, "life", failures)))) < period:
        repaired = start + repair.at(_uniform(seed, name, "repair", failures))
        failures += 1
        yield Outage(start=start, end=repaired, cause=cause, part=part)


def _uniform(*name: int | str) -> float:
    """Above 0 and below 1. Most parts need a single draw, for which a stream would take too long to seed."""
    return (stable_hash(*name) % _VALUES_OF_A_DRAW + 0.5) / _VALUES_OF_A_DRAW


class TracedOutages:
    """A trace names a server by its number, or any part by its name.

    If it has only names of its own, as host names are, those are the servers in the order of their names.
    """

    def __init__(self, topology: Topology, trace: FaultTrace) -> None:
        parts = parts_of(topology)
        self.has_servers = bool(topology.wiring.server_of)
        self.servers = [
            part for part in parts if part.kind is (PartKind.SERVER if self.has_servers else PartKind.XPU)
        ]
        by_name = {part.name.lower(): part for part in parts}
        by_name |= {_other_way_round(part.name): part for part in parts if part.kind is PartKind.CABLE}
        by_name |= {name.removesuffix(":0"): part for name, part in by_name.items()}
        written = sorted({fault.where for fault in trace.faults})
        numbers = {
            name: int(found[1]) for name in written if (found := re.fullmatch(r"(?:host)?(\d{1,9})", name))
        }
        self.has_own_names = (
            not numbers and not any(map(_is_like_ours, written)) and by_name.keys().isdisjoint(written)
        )
        if self.has_own_names:
            numbers = {name: number for number, name in enumerate(written)}
        # The servers that the whole trace needs, and its faults on those that the topology lacks.
        self.servers_needed = max(numbers.values(), default=-1) + 1
        self.left_out = 0
        self._outages = []
        for fault in trace.faults:
            if numbers.get(fault.where, -1) >= len(self.servers):
                self.left_out += 1
                continue
            part = self.servers[numbers[fault.where]] if fault.where in numbers else by_name.get(fault.where)
            if part is None:
                raise ConfigError(
                    f"{trace.path}:{fault.line}: '{fault.where:.40}' is neither a server's number nor "
                    f"a part of {topology.name}; {suggest(fault.where, by_name)}"
                )
            self._outages.append(
                Outage(start=fault.start, end=fault.end, cause=Cause(part.kind), part=part, note=fault.note)
            )
        if not self._outages:
            raise ConfigError(
                f"{trace.path}: all its faults are beyond the {len(self.servers):,} servers of "
                f"{topology.name}; number the servers from 0, or raise shape.xpus"
            )

    def expected(self, period: int) -> float:
        return len(self.during(period, seed=0))

    def during(self, period: int, seed: int) -> list[Outage]:
        """They are the same for every seed."""
        return [outage for outage in self._outages if outage.start < period]


def _other_way_round(cable: str) -> str:
    ends, colon, index = cable.lower().partition(":")
    return "-".join(reversed(ends.split("-"))) + colon + index


def _is_like_ours(name: str) -> bool:
    """A mistaken name of a part must be refused, and not be taken for a host name."""
    return bool(re.match(r"(xpu|nic|upnic|sw|upsw|tor|leaf|spine|core)\d", name))


OutageSource = DrawnOutages | TracedOutages
