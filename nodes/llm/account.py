"""Where the time of a step went. The parts add up to the step.

Three parts follow from the schedule alone, and are all that a step would take if the network cost nothing:
the mean rank's computing, what the busiest stage computes beyond that, and the pipeline's bubble. The rest is
exposed communication. It is shared among the kinds of parallelism by the time that the step's critical path
spent waiting for each. That path is found backwards from the last rank to end: wherever a pass had to wait
for its input, the path came from the rank that sent it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fabriclab.nodes.llm.operations import Parallelism, PassTimes, Turn
from fabriclab.nodes.llm.schedule import Schedule


class Account(NamedTuple):
    computing: float
    imbalance: float
    bubble: float
    # By `Parallelism`.
    exposed: list[float]
    # The computing that was held up, because a fault had paused or slowed an xPU.
    paused: float


def account_of(
    schedule: Schedule, step_time: float, steps: Sequence[Mapping[int, Sequence[PassTimes]]]
) -> Account:
    """`step_time` is the mean of these steps. Each has the times of the ranks that kept any."""
    by_stage = schedule.computing_by_stage
    mean = sum(by_stage) / len(by_stage)
    with_free_network = _time_with_free_network(schedule)
    waits = [sum(column) for column in zip(*(_critical_waits(schedule, step) for step in steps), strict=True)]
    scale = max(0, step_time - with_free_network) / max(1, sum(waits))
    *exposed, paused = (scale * wait for wait in waits)
    return Account(
        computing=mean,
        imbalance=max(by_stage) - mean,
        bubble=with_free_network - max(by_stage),
        exposed=exposed,
        paused=paused,
    )


def _time_with_free_network(schedule: Schedule) -> int:
    stages = schedule.passes
    ends: dict[Turn | None, int] = {}
    times = [0] * len(stages)
    places = [0] * len(stages)
    # The stages that may be able to go on.
    ready = list(range(len(stages)))
    while ready:
        stage = ready.pop()
        while places[stage] < len(stages[stage]):
            own = stages[stage][places[stage]]
            if own.source and own.source not in ends:
                break
            times[stage] = max(times[stage], ends[own.source] if own.source else 0) + own.computing
            ends[own.turn] = times[stage]
            places[stage] += 1
            if own.target:
                ready.append(schedule.stage_of(own.target))
    return max(times)


def _critical_waits(schedule: Schedule, times: Mapping[int, Sequence[PassTimes]]) -> list[int]:
    """By `Parallelism`, and then the time for which computing was held up."""
    stage_ranks = schedule.layout.stage_ranks
    place_of = {own.turn: place for passes in schedule.passes for place, own in enumerate(passes)}
    waits = [0] * len(Parallelism)
    paused = 0
    rank = max(times, key=lambda each: times[each][-1].end)
    place = len(times[rank]) - 1
    while place >= 0:
        own = schedule.passes[rank // stage_ranks][place]
        start, end, own_waits = times[rank][place]
        waits = [total + wait for total, wait in zip(waits, own_waits, strict=True)]
        paused += max(0, end - start - sum(own_waits) - own.computing)
        if own.source and start > times[rank][place - 1].end:
            rank = schedule.stage_of(own.source) * stage_ranks + rank % stage_ranks
            place = place_of[own.source]
            waits[Parallelism.PP] += start - times[rank][place].end
        else:
            place -= 1
    return [*waits, paused]
