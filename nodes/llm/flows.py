"""A schedule at `--fidelity flow`.

The ranks of a stage move in step. All its groups make each call side by side, and the stage goes on when the
slowest has ended. Stages keep their own times, so one stage's calls overlap those of the others.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.all_ranks.subgroups import Groups
from fabriclab.nodes.llm.fast_forward import FastForward
from fabriclab.nodes.llm.layout import Peers
from fabriclab.nodes.llm.operations import Compute, Parallelism, Pass, PassTimes, Start, Turn
from fabriclab.nodes.llm.rehearsal import Call
from fabriclab.nodes.llm.schedule import Schedule
from fabriclab.numerics.dtypes import item_size


class _Stream:
    """Runs calls one after the other."""

    def __init__(self, clock: FastForward) -> None:
        # The first is under way. Each has what to do once it has ended.
        self.calls: deque[tuple[Call, Callable[[], None]]] = deque()
        self._clock = clock

    def start(self, call: Call, on_end: Callable[[], None]) -> None:
        self.calls.append((call, on_end))
        if len(self.calls) == 1:
            self._clock.start(call, self._on_end)

    def _on_end(self) -> None:
        _, on_end = self.calls.popleft()
        if self.calls:
            self._clock.start(self.calls[0][0], self._on_end)
        on_end()


class _Calls:
    """The different calls of one stage."""

    def __init__(self, schedule: Schedule, stage: int, *, dtype: str, algo: str | None) -> None:
        self._schedule = schedule
        self._stage = stage
        self._dtype = dtype
        self._algo = algo
        self._groups: WeakKeyDictionary[AllRanks, dict[Peers, Groups]] = WeakKeyDictionary()
        self._collectives: dict[Start, Call] = {}
        self._sends: dict[int, Call] = {}

    def collective(self, start: Start) -> Call:
        if start not in self._collectives:
            self._collectives[start] = partial(self._run_collective, start)
        return self._collectives[start]

    def send_to(self, stage: int) -> Call:
        if stage not in self._sends:
            self._sends[stage] = partial(self._run_sends, stage)
        return self._sends[stage]

    async def _run_collective(self, start: Start, ranks: AllRanks, share: float) -> None:
        layout = self._schedule.layout
        groups = self._groups.setdefault(ranks, {})
        if start.peers not in groups:
            groups[start.peers] = ranks.groups(layout.groups(self._stage, start.peers))
        size = start.elements * item_size(self._dtype)
        await groups[start.peers].collective(
            start.collective, size, self._algo, starts=ranks.now, dtype=self._dtype, share=share
        )

    async def _run_sends(self, stage: int, ranks: AllRanks, share: float) -> None:
        layout = self._schedule.layout
        size = math.ceil(share * self._schedule.send_elements * item_size(self._dtype))
        starts = np.full(layout.stage_ranks, ranks.now)
        await ranks.sends(layout.ranks_of(self._stage), layout.ranks_of(stage), size, starts)


class _Stage:
    """One stage in one step. Its work is a generator, which stops wherever its ranks compute or wait."""

    def __init__(self, step: _Step, number: int, calls: _Calls) -> None:
        self.times: list[PassTimes] = []
        self._step = step
        self._clock = step.clock
        self._calls = calls
        self._xpus = step.xpus_by_stage[number]
        self._streams = [_Stream(step.clock) for _ in Parallelism]
        self._sends = {is_backward: _Stream(step.clock) for is_backward in (False, True)}
        self._inputs: set[Turn] = set()
        self._is_computing = False
        self._work = self._run(step.schedule.passes[number])

    def go_on(self) -> None:
        if not self._is_computing:
            next(self._work, None)

    def _end_computing(self) -> None:
        self._is_computing = False
        self.go_on()

    def take_input(self, source: Turn) -> None:
        self._inputs.add(source)
        self.go_on()

    def _run(self, passes: list[Pass]) -> Generator[None]:
        for each in passes:
            while each.source and each.source not in self._inputs:
                yield
            yield from self._run_pass(each)
            if each.turn and each.target:
                number = self._step.schedule.stage_of(each.target)
                deliver = partial(self._step.stages[number].take_input, each.turn)
                self._sends[each.turn.is_backward].start(self._calls.send_to(number), deliver)

    def _run_pass(self, own: Pass) -> Generator[None]:
        clock = self._clock
        start = clock.now
        waits = [0] * len(Parallelism)
        for operation in own.operations:
            if isinstance(operation, Compute):
                self._is_computing = True
                clock.compute(self._xpus, operation.duration, self._end_computing)
                yield
            elif isinstance(operation, Start):
                self._streams[operation.stream].start(self._calls.collective(operation), self.go_on)
            else:
                before = clock.now
                while len(self._streams[operation.stream].calls) > operation.leaving:
                    yield
                waits[operation.stream] += clock.now - before
        self.times.append(PassTimes(start, clock.now, waits))


class _Step:
    def __init__(
        self, schedule: Schedule, clock: FastForward, calls: list[_Calls], xpus_by_stage: list[frozenset[int]]
    ) -> None:
        self.xpus_by_stage = xpus_by_stage
        self.schedule = schedule
        self.clock = clock
        self.stages = [_Stage(self, number, own) for number, own in enumerate(calls)]

    def begin(self) -> None:
        for stage in self.stages:
            stage.go_on()


class RanksAsFlows:
    def __init__(self, ranks: AllRanks, schedule: Schedule, *, dtype: str, algo: str | None) -> None:
        self._ranks = ranks
        self._schedule = schedule
        self._clock = FastForward(ranks)
        self._calls = [_Calls(schedule, stage, dtype=dtype, algo=algo) for stage in range(schedule.layout.pp)]
        self._xpus_by_stage = [
            frozenset(each) for each in ranks.xpus.reshape(schedule.layout.pp, -1).tolist()
        ]

    async def run_step(self) -> list[list[PassTimes]]:
        """Gives the times of each stage's passes."""
        step = _Step(self._schedule, self._clock, self._calls, self._xpus_by_stage)
        await self._clock.run(step.begin)
        times = [stage.times for stage in step.stages]
        assert list(map(len, times)) == list(map(len, self._schedule.passes))
        await self._ranks.wait_until(max(each[-1].end for each in times))
        return times
