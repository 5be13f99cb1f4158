"""What must hold of any run under any faults.

The judge goes by the faults as they were written, and never by what a device or the manager made of them,
since those are what it is there to check.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.core.errors import Aborted, PeerUnreachable
from fabriclab.core.units import NEVER, US
from fabriclab.model.reach import Reach
from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import Wiring
from fabriclab.numerics import values
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, amended, harm
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint

# In multiples of `transport.give_up`. A connection that gets nothing through gives up after one, so a
# standstill of several is a livelock.
_LONGEST_STANDSTILL = 3


class Violation(NamedTuple):
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class _Outage(NamedTuple):
    start: int
    end: int
    channels: list[int]


def violated_invariant(run: Run, outcome: Outcome) -> Violation | None:
    has_background = any(job.background for job in run.job_set.jobs)
    if outcome.standstill > _LONGEST_STANDSTILL and not has_background:
        length = f"{outcome.standstill:.1f} times transport.give_up"
        return Violation("Livelock", f"for {length}, connections neither moved data nor gave up")
    for rank, failure in sorted(outcome.failures.items()):
        if not failure.is_a(PeerUnreachable, Aborted):
            return Violation(failure.kind, f"rank {rank}: {failure.message}")
    first = outcome.first_failure()
    if first and must_succeed(run, outcome):
        return Violation(first.kind, f"{first.message}, though a path was left or healed in time")
    return Violation("Leak", "; ".join(outcome.leaks)) if outcome.leaks else None


def changed_results(faulty: Outcome, clean: Outcome) -> Violation | None:
    """Compares what the ranks returned, where all of them did."""
    if not all(rank.ok for rank in faulty.result.ranks + clean.result.ranks):
        return None
    for got, expected in zip(faulty.result.ranks, clean.result.ranks, strict=True):
        if values.pack(got.result) != values.pack(expected.result):
            return Violation(
                "WrongResult",
                f"rank {got.rank} returned {got.result!r:.80}, but {expected.result!r:.80} without faults",
            )
    return None


def must_succeed(run: Run, outcome: Outcome) -> bool:
    """True if no rank was killed, and the ranks were apart for under half of `transport.give_up` in all."""
    topology = run.topology
    groups = [job.members for job in run.job_set.jobs]
    fired = [
        (fault, round(record.fired_us * US))
        for fault, record in zip(topology.faults, outcome.result.faults, strict=False)
        if record.fired_us is not None
    ]
    nodes = topology.wiring.with_partners(xpu for members in groups for xpu in members)
    may_have_killed_a_rank = any(
        fault.kills_devices and nodes.intersection(fault.devices) for fault, _ in fired
    )
    if outcome.deaths or may_have_killed_a_rank:
        return False
    unusable = [channel for channel, link in enumerate(topology.links) if _is_unusable(topology, link)]
    outages = [_Outage(start=0, end=NEVER, channels=unusable + topology.survey.shut_channels)]
    for fault, fired_at in fired:
        if outage := _outage_of(fault, fired_at, topology):
            outages.append(outage)
    give_up = Blueprint(topology, seed=0, job_set=run.job_set).fabric.give_up
    return 2 * _time_apart(groups, outages, topology.wiring) < give_up


def _outage_of(fault: Fault, fired_at: int, topology: Topology) -> _Outage | None:
    """The channels that the fault may have put out of use, for no shorter a time than it really did."""
    wiring = topology.wiring
    length = fault.longest_outage()
    if length is None:
        return None
    if fault.changes:
        changed_links = (amended(topology.links[channel], fault.changes) for channel in fault.channels)
        if not any(_is_unusable(topology, link) for link in changed_links):
            return None
    channels = list(fault.channels)
    for device in fault.devices:
        if not wiring.is_xpu(device):
            channels += wiring.channels_from(wiring.address_of(device))
    retrain = max((topology.links[channel].retrain for channel in channels), default=0)
    return _Outage(start=fired_at, end=min(fired_at + length + retrain, NEVER), channels=channels)


def _time_apart(groups: Sequence[Sequence[int]], outages: list[_Outage], wiring: Wiring) -> int:
    """For how long in all some two xPUs of one group had no path."""
    pairs = [pair for members in groups for pair in itertools.combinations(members, 2)]
    changes = sorted({time for outage in outages for time in (outage.start, outage.end)})
    total = 0
    for start, end in itertools.pairwise(changes):
        ongoing = [outage for outage in outages if outage.start <= start < outage.end]
        reach = Reach(wiring, [channel for outage in ongoing for channel in outage.channels])
        if not all(reach.joins(*pair) for pair in pairs):
            total += end - start
    return total


def _is_unusable(topology: Topology, link: LinkSettings) -> bool:
    return link.storm or harm(link, topology.keys.transport.full_frame) > WORST_USABLE_LOSS
