"""One rank's part in a schedule, with frames. Each call has seeded data, and its result is checked."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from fabriclab.core.rng import stable_hash
from fabriclab.nodes.checking.compare import require_equal
from fabriclab.nodes.checking.data import random_bytes
from fabriclab.nodes.collectives.collective import CallSpec
from fabriclab.nodes.job_kinds.sends import send_between_ranks
from fabriclab.nodes.llm.layout import Peers
from fabriclab.nodes.llm.operations import Compute, Parallelism, Pass, PassTimes, Start, Turn
from fabriclab.nodes.llm.schedule import Schedule
from fabriclab.nodes.program.group import Group
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.numerics.dtypes import Array, item_size


class _Stream:
    """Runs calls one after the other. A call that fails ends the rank's step through `tasks`."""

    def __init__(self, tasks: _Tasks) -> None:
        self._tasks = tasks
        self._open: deque[asyncio.Task[None]] = deque()

    def start(self, call: Callable[[], Awaitable[None]]) -> None:
        before = self._open[-1] if self._open else None

        async def run() -> None:
            if before:
                await before
            await call()

        self._open.append(self._tasks.start(run))

    async def wait(self, leaving: int = 0) -> None:
        while len(self._open) > leaving:
            await self._open.popleft()


class _Tasks:
    """Like a task group, but it raises the first error itself, so that the result names its type."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[None], None] = {}
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def run() -> None:
            await work()

        task = asyncio.ensure_future(run())
        self._running[task] = None
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        error = None if task.cancelled() else task.exception()
        if self._outcome.done():
            return
        if error:
            self._outcome.set_exception(error)
        elif not self._running:
            self._outcome.set_result(None)

    async def finish(self) -> None:
        try:
            await self._outcome
        finally:
            for task in list(self._running):
                task.cancel()


class RankInFrames:
    def __init__(self, xpu: Xpu, schedule: Schedule, *, dtype: str, algo: str | None) -> None:
        self._xpu = xpu
        self._schedule = schedule
        self._dtype = dtype
        self._algo = algo
        self._stage, self._place = divmod(xpu.rank, schedule.layout.stage_ranks)
        self._groups = {peers: self._group_of(peers) for peers in Peers}
        # They number each group's calls, so that every call has other data.
        self._numbers = {peers: itertools.count() for peers in Peers}

    def _group_of(self, peers: Peers) -> Group:
        """A framework makes its groups before the first step, so making them takes no time here."""
        xpu = self._xpu
        groups = self._schedule.layout.groups(self._stage, peers)
        (ranks,) = groups[(groups == xpu.rank).any(axis=1)].tolist()
        key = stable_hash(xpu._key, peers.name, ranks[0])
        return Group(xpu._services, xpu._modules, key, tuple(xpu._members[rank] for rank in ranks))

    @property
    def _now(self) -> int:
        return self._xpu._services.context.queue.now

    async def run_step(self, step: int) -> list[PassTimes]:
        tasks = _Tasks()
        times: list[PassTimes] = []
        tasks.start(partial(self._run_passes, step, tasks, times))
        await tasks.finish()
        return times

    async def _run_passes(self, step: int, tasks: _Tasks, times: list[PassTimes]) -> None:
        passes = self._schedule.passes[self._stage]
        streams = [_Stream(tasks) for _ in Parallelism]
        sends = {is_backward: _Stream(tasks) for is_backward in (False, True)}
        # Every receive is posted at once, so that no sender waits for its peer's computing.
        inputs = {
            each.source: tasks.start(partial(self._receive, step, each.source))
            for each in passes
            if each.source
        }
        for each in passes:
            if each.source:
                await inputs.pop(each.source)
            times.append(await self._run_pass(each, streams))
            if each.turn and each.target:
                sends[each.turn.is_backward].start(partial(self._send, step, each.turn, each.target))

    async def _run_pass(self, own: Pass, streams: list[_Stream]) -> PassTimes:
        start = self._now
        waits = [0] * len(Parallelism)
        for operation in own.operations:
            if isinstance(operation, Compute):
                await self._xpu._services.processor.compute(operation.duration)
            elif isinstance(operation, Start):
                number = next(self._numbers[operation.peers])
                streams[operation.stream].start(partial(self._collective, operation, number))
            else:
                before = self._now
                await streams[operation.stream].wait(operation.leaving)
                waits[operation.stream] += self._now - before
        return PassTimes(start, self._now, waits)

    async def _collective(self, start: Start, number: int) -> None:
        group = self._groups[start.peers]
        spec = CallSpec(
            group=group,
            seed=stable_hash(self._xpu._seed, start.peers.name, group._members[0]),
            step=number,
            count=start.elements,
            dtype=self._dtype,
            op="sum",
            root=0,
            algo=self._algo,
        )
        call = await start.collective.checked_call(spec)
        got = await call.start()
        expected = call.expected()
        assert expected is not None
        subject = f"rank {self._xpu.rank}'s {start.collective.name} for {start.stream.key} (call {number})"
        require_equal(got, expected, subject, call.normalise)

    def _rank_of(self, turn: Turn) -> int:
        """The rank that has this one's place in the stage of that turn."""
        return self._schedule.stage_of(turn) * self._schedule.layout.stage_ranks + self._place

    def _tag_of(self, turn: Turn) -> int:
        chunk = turn.microbatch * self._schedule.layout.chunks + turn.chunk
        return 2 * chunk + (1 if turn.is_backward else 0)

    def _output_of(self, step: int, turn: Turn) -> Array:
        xpu = self._xpu
        size = self._schedule.send_elements * item_size(self._dtype)
        name = ("output", step, self._tag_of(turn), self._place)
        return random_bytes(size, xpu._seed, *name, is_blank=xpu._is_blank)

    async def _send(self, step: int, turn: Turn, target: Turn) -> None:
        output = self._output_of(step, turn)
        await send_between_ranks(self._xpu, self._rank_of(target), output, self._tag_of(turn))

    async def _receive(self, step: int, source: Turn) -> None:
        sender = self._rank_of(source)
        got = await self._xpu.recv(sender, self._tag_of(source))
        subject = f"microbatch {source.microbatch} from rank {sender} to {self._xpu.rank} in step {step}"
        require_equal(got, self._output_of(step, source), subject)
