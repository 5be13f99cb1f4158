"""What must hold of any run under any faults.

The judge goes by the faults as they were written, and never by what a device or the manager made of them,
since those are what it is there to check.
"""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.core.errors import Aborted, DataRace, PeerUnreachable, WrongResult
from fabriclab.core.failure import Failure
from fabriclab.core.units import US
from fabriclab.numerics import values
from fabriclab.orchestrator.experiments.drill.outages import leave_a_way
from fabriclab.orchestrator.experiments.drill.script_results import compare_calls
from fabriclab.orchestrator.results.races import headline
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.faults.fault import Fault

# In multiples of `transport.give_up`. A connection that gets nothing through gives up after one, so a
# standstill of several is a livelock.
_LONGEST_STANDSTILL = 3


class Violation(NamedTuple):
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def violated_invariant(run: Run, outcome: Outcome) -> Violation | None:
    if races := outcome.result.races:
        return Violation(DataRace.__name__, headline(races[0]))
    has_background = any(job.background for job in run.job_set.jobs)
    if outcome.standstill > _LONGEST_STANDSTILL and not has_background:
        length = f"{outcome.standstill:.1f} times transport.give_up"
        return Violation("Livelock", f"for {length}, connections neither moved data nor gave up")
    has_miscomputed = _has_an_xpu_miscomputed(run, outcome)
    allowed = (PeerUnreachable, Aborted, WrongResult) if has_miscomputed else (PeerUnreachable, Aborted)
    for rank, failure in sorted(outcome.failures.items()):
        if not (failure.is_a(*allowed) or _came_through_a_future(run, failure)):
            return Violation(failure.kind, f"rank {rank}: {failure.message}")
    if has_miscomputed and any(failure.is_a(WrongResult) for failure in outcome.failures.values()):
        return None
    if has_miscomputed and outcome.result.ok:
        return Violation("Unnoticed", "an xPU got an addition wrong, and the job still succeeded")
    first = outcome.first_failure()
    # A job that shrinks succeeds without the ranks that it has left out, and those need an excuse too.
    errors = [(first.kind, first.message)] if first else []
    errors += [(rank.error.type, rank.error.message) for rank in outcome.result.ranks if rank.error]
    if errors and must_succeed(run, outcome):
        kind, message = errors[0]
        return Violation(kind, f"{message}, though a path was left or healed in time")
    # Only the manager clears away the reductions that an outage has broken.
    if not outcome.leaks or (_is_manager_lost(run, outcome) and not must_succeed(run, outcome)):
        return None
    return Violation("Leak", "; ".join(outcome.leaks))


def _is_manager_lost(run: Run, outcome: Outcome) -> bool:
    return any(fault.hits_manager and fault.lasts_for_good for fault, _ in _fired(run, outcome))


def _has_an_xpu_miscomputed(run: Run, outcome: Outcome) -> bool:
    is_xpu = run.topology.wiring.is_xpu
    return any(fault.spoils_results and any(map(is_xpu, fault.devices)) for fault, _ in _fired(run, outcome))


def _fired(run: Run, outcome: Outcome) -> list[tuple[Fault, int]]:
    """Each fault that fired, with when it first did."""
    return [
        (fault, round(record.fired_us * US))
        for fault, record in zip(run.topology.faults, outcome.result.faults, strict=False)
        if record.fired_us is not None
    ]


def _came_through_a_future(run: Run, failure: Failure) -> bool:
    """PyTorch's futures, and so DDP, pass a call's error on as the text of a plain RuntimeError."""
    is_plain = failure.kind == RuntimeError.__name__
    return run.job_set.runs_scripts and is_plain and f"{PeerUnreachable.__name__}: " in failure.message


def wrong_call(faulty: Outcome, clean: Outcome) -> Violation | None:
    """A call of a script whose result the faults have changed, though its inputs were the same."""
    wrong = compare_calls(faulty, clean).wrong
    return Violation(WrongResult.__name__, wrong) if wrong else None


def changed_results(faulty: Outcome, clean: Outcome) -> Violation | None:
    """Compares what the ranks returned, where all of them did."""
    if not all(rank.ok for rank in faulty.result.ranks + clean.result.ranks):
        return None
    if different := compare_calls(faulty, clean).different:
        return Violation(WrongResult.__name__, different)
    for got, expected in zip(faulty.result.ranks, clean.result.ranks, strict=True):
        if values.pack(got.result) != values.pack(expected.result):
            return Violation(
                "WrongResult",
                f"rank {got.rank} returned {got.result!r:.80}, but {expected.result!r:.80} without faults",
            )
    return None


def _may_shrink(run: Run) -> bool:
    files = (job.program.source_file for job in run.job_set.jobs)
    return any(file and "shrink(" in file.source for file in files)


def must_succeed(run: Run, outcome: Outcome) -> bool:
    """True if no rank was killed, and the faults left the ranks a way to each other."""
    topology = run.topology
    fired = _fired(run, outcome)
    struck = [device for fault, _ in fired if fault.kills_devices for device in fault.devices]
    members = [xpu for job in run.job_set.jobs for xpu in job.members]
    if outcome.deaths or not topology.wiring.with_partners(struck).isdisjoint(members):
        return False
    # A shrink needs the manager even if nothing else has failed.
    if _is_manager_lost(run, outcome) and _may_shrink(run):
        return False
    return leave_a_way(topology, run.job_set, fired)
