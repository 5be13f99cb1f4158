"""What must hold of any run under any faults. It goes by the faults as written, not by any device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fabriclab.core.errors import Aborted, PeerUnreachable
from fabriclab.core.units import NEVER, US
from fabriclab.model.reach import Reach
from fabriclab.model.settings import LinkSettings
from fabriclab.numerics import values
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.faults.entries import Fault
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, amended, harm
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint

# A connection that gets nothing through gives up after one, so several in a row are a livelock.
_LONGEST_STANDSTILL = 3


class Broken(NamedTuple):
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class _Outage(NamedTuple):
    start: int
    end: int
    channels: list[int]


def broken_invariant(run: Run, outcome: Outcome) -> Broken | None:
    has_background = any(tenant.background for tenant in run.job.tenants)
    if outcome.standstill > _LONGEST_STANDSTILL and not has_background:
        length = f"{outcome.standstill:.1f} times transport.give_up"
        return Broken("Livelock", f"for {length}, connections neither moved data nor gave up")
    for rank, failure in sorted(outcome.failures.items()):
        if not failure.is_a(PeerUnreachable, Aborted):
            return Broken(failure.kind, f"rank {rank}: {failure.message}")
    if (first := outcome.first_failure()) and must_succeed(run, outcome):
        return Broken(first.kind, f"{first.message}, though a path was left or healed in time")
    return Broken("Leak", "; ".join(outcome.leaks)) if outcome.leaks else None


def changed_results(faulty: Outcome, clean: Outcome) -> Broken | None:
    """Compares what the ranks returned, where all of them did."""
    records = zip(faulty.result.ranks, clean.result.ranks, strict=True)
    for got, expected in records if all(rank.ok for rank in faulty.result.ranks + clean.result.ranks) else ():
        if values.pack(got.result) != values.pack(expected.result):
            return Broken(
                "WrongResult",
                f"rank {got.rank} returned {got.result!r:.80}, but {expected.result!r:.80} without faults",
            )
    return None


def must_succeed(run: Run, outcome: Outcome) -> bool:
    """True if no rank was killed, and the ranks were apart for under half of `transport.give_up` in all."""
    topology = run.topology
    groups = [each.members for each in run.job.tenants]
    nodes = {device for xpus in groups for xpu in xpus for device in topology.wiring.devices_at(xpu)}
    fired = [
        (fault, round(record.fired_us * US))
        for fault, record in zip(topology.faults, outcome.result.faults, strict=False)
        if record.fired_us is not None
    ]
    if outcome.deaths or any(
        fault.kind in ("kill", "restart", "fail") and not nodes.isdisjoint(fault.devices)
        for fault, _ in fired
    ):
        return False
    outages = [
        _Outage(0, NEVER, [c for c, link in enumerate(topology.links) if _is_unusable(topology, link)])
    ]
    outages.append(_Outage(0, NEVER, topology.survey.shut_channels))
    outages += [outage for fault, start in fired for outage in _outages(topology, fault, start)]
    apart = 0
    for start, end in itertools.pairwise(sorted({time for outage in outages for time in outage[:2]})):
        reach = Reach(
            topology.wiring, [c for each in outages if each.start <= start < each.end for c in each.channels]
        )
        pairs = (pair for xpus in groups for pair in itertools.combinations(xpus, 2))
        apart += (end - start) * (not all(reach.joins(*pair) for pair in pairs))
    return 2 * apart < Blueprint(topology, 0, run.job).fabric.transport.give_up


def _outages(topology: Topology, fault: Fault, start: int) -> Iterator[_Outage]:
    """Never shorter than the truth."""
    entry = fault.entry
    wiring = topology.wiring
    is_bad = any(
        _is_unusable(topology, amended(topology.links[each], fault.changes)) for each in fault.channels
    )
    if fault.kind in ("up", "drop", "miscompute") or (fault.kind == "degrade" and not is_bad):
        return
    stopped = [device - wiring.xpus for device in fault.devices if device >= wiring.xpus]
    channels = fault.channels + [channel for address in stopped for channel in wiring.channels_from(address)]
    length = 0 if fault.kind == "restart" else NEVER if fault.kind == "fail" else entry.duration or NEVER
    length += (entry.every or 0) * ((entry.times or NEVER) - 1)
    retrain = max((topology.links[channel].retrain for channel in channels), default=0)
    yield _Outage(start, min(start + length + retrain, NEVER), channels)


def _is_unusable(topology: Topology, link: LinkSettings) -> bool:
    return link.storm or harm(link, topology.keys.transport.full_frame) > WORST_USABLE_LOSS
