"""Holds the calls of a script that met faults to those of the same script without them.

A script returns nothing, so its calls stand for its results. If all ranks of a group gave a collective what
they gave it without the faults, each must get the same as then; and a recv must get something that was sent.
Anything else is the fabric's fault. Whether the ranks *give* the same is the script's affair: it may well
share its clock's readings.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from fabriclab.nodes.script.checksums import MOST_CALLS, CallChecksums
from fabriclab.nodes.script.messages import POINT_TO_POINT
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.run.outcome import Outcome

# The calls of each rank of one job.
_Calls = list[list[CallChecksums]]
# After these the ranks may resume from a checkpoint, on other xPUs, which can add in another order.
_REGROUPINGS = (EventKind.RESTARTED, EventKind.SHRUNK, EventKind.REPLACED)

# Other collectives may carry padding that was never written, as those of Python objects do.
_REDUCTIONS = "allreduce", "reduce", "reduce_scatter"


@dataclass
class CallComparison:
    # The calls, counted on each rank, whose results were held to something.
    compared: int = 0
    # The first result that is wrong, and the first reduction or send to which the script gave other data.
    wrong: str | None = None
    different: str | None = None


def compare_calls(faulty: Outcome, clean: Outcome) -> CallComparison:
    """It compares the scripts whose ranks all ended well in both runs, and at their first attempt."""
    comparison = CallComparison()
    if any(each.event in _REGROUPINGS for each in faulty.result.timeline):
        return comparison
    for job, calls in faulty.script_calls.items():
        if expected := clean.script_calls.get(job):
            _compare_collectives(calls, expected, comparison)
            _compare_messages(calls, expected, comparison)
    return comparison


def _collectives(calls: _Calls) -> dict[tuple[str, int], dict[int, CallChecksums]]:
    """By its group and its number in that, each rank's part in a collective."""
    parts: dict[tuple[str, int], dict[int, CallChecksums]] = defaultdict(dict)
    for rank, own in enumerate(calls):
        so_far = Counter[str]()
        for call in own:
            if call.name not in POINT_TO_POINT:
                so_far[call.among] += 1
                parts[call.among, so_far[call.among]][rank] = call
    return parts


def _compare_collectives(calls: _Calls, clean: _Calls, comparison: CallComparison) -> None:
    expected_parts = _collectives(clean)
    for (group, number), parts in _collectives(calls).items():
        expected = expected_parts.get((group, number), {})
        members = group.rpartition(" of ")[2]
        # A call that failed on some rank is not listed there, and nor is one after the most that are kept.
        if not len(parts) == len(expected) == members.count(",") + 1:
            continue
        name = next(iter(parts.values())).name
        what = f"call {number:,} of ranks {members} ({name})"
        changed = [rank for rank, call in parts.items() if not _gave_the_same(call, expected[rank])]
        if changed:
            if name in _REDUCTIONS:
                problem = f"rank {changed[0]} gave other data to {what} than without faults"
                comparison.different = comparison.different or problem
            continue
        comparison.compared += len(parts)
        for rank, call in parts.items():
            if call.got != expected[rank].got:
                problem = f"rank {rank} got another result from {what} than without faults, on equal inputs"
                comparison.wrong = comparison.wrong or problem


def _gave_the_same(call: CallChecksums, expected: CallChecksums) -> bool:
    return (call.name, call.given) == (expected.name, expected.given)


def _sent(calls: _Calls) -> Counter[tuple[str, int]]:
    return Counter((call.among, call.given) for own in calls for call in own if call.name == "send")


def _compare_messages(calls: _Calls, clean: _Calls, comparison: CallComparison) -> None:
    # The send of a message that is listed may be among the calls that are not.
    if any(len(own) >= MOST_CALLS for own in (*calls, *clean)):
        return
    received = Counter((call.among, call.got) for own in calls for call in own if call.name == "recv")
    comparison.compared += received.total()
    for ranks, _ in received - _sent(calls):
        comparison.wrong = comparison.wrong or f"a message from rank {ranks} arrived that was not sent so"
    for ranks, _ in _sent(calls) - _sent(clean):
        problem = f"a message from rank {ranks} had other data than without faults"
        comparison.different = comparison.different or problem
