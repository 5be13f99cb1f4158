"""Runs one graph of a trace, and starts each operation once all that it waits for have ended.

The xPU computes one thing at a time, and so does its host. Of the operations that are ready for either, the
one that stands first in the graph goes next. Communication occupies neither, so it overlaps whatever does not
depend on it.
"""

from __future__ import annotations

import asyncio
import heapq
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fabriclab.model.trace import Op, OpKind, Trace, followers_of, waits_of
from fabriclab.nodes.traces.account import Account, Time

_PROCESSORS = (OpKind.HOST, OpKind.COMPUTE)


class Performer(Protocol):
    """Does the operations, at one fidelity. Each call returns when its operation has ended, and says when."""

    async def pass_time(self, duration: Time, start: Time) -> Time: ...

    async def compute(self, work: int, start: Time) -> Time:
        """`work` is the time that it takes an xPU at full speed."""

    async def communicate(self, op: Op, start: Time, *, is_alone: bool) -> Time:
        """If `is_alone`, nothing else of the graph is under way, or can start before this ends."""


class Graph:
    """A graph with its edges in both directions, which all who run it share."""

    def __init__(self, trace: Trace, ops: Sequence[Op]) -> None:
        self.trace = trace
        self.ops = ops
        waits = waits_of(ops)
        self.wait_counts = [len(own) for own in waits]
        self.followers = followers_of(waits)
        self.measured = {op.measured for op in ops if op.kind is OpKind.BUBBLE}


class Pass:
    def __init__(self, graph: Graph, performer: Performer, account: Account, start: Time) -> None:
        self._graph = graph
        self._performer = performer
        self._account = account
        self._start = start
        self._end = start
        self._unmet = graph.wait_counts.copy()
        # For each operation that has not started: the latest end of those that it waits for.
        self._ready_at: dict[int, Time] = {}
        # The ends of the operations that a bubble measures.
        self._measured_ends: dict[int, Time] = {}
        self._ready = deque(index for index, count in enumerate(self._unmet) if not count)
        # By processor: a heap of the operations that wait for it, and when it is free. None means in use.
        self._queues: dict[OpKind, list[int]] = {kind: [] for kind in _PROCESSORS}
        self._free_at: dict[OpKind, Time | None] = dict.fromkeys(_PROCESSORS, start)
        self._running: dict[asyncio.Future[Time], int] = {}
        self._ended: asyncio.Queue[asyncio.Future[Time]] = asyncio.Queue()

    async def run(self) -> Time:
        """Gives when its last operation ended."""
        try:
            self._start_what_may()
            while self._running:
                self._collect(await self._ended.get())
                while not self._ended.empty():
                    self._collect(self._ended.get_nowait())
                self._start_what_may()
        finally:
            for task in self._running:
                task.cancel()
        assert not any(self._unmet)
        self._account.passes += 1
        return self._end

    def _collect(self, task: asyncio.Future[Time]) -> None:
        self._finish(self._running.pop(task), task.result())

    def _start_what_may(self) -> None:
        while self._ready or self._take_from_a_queue():
            while self._ready:
                index = self._ready.popleft()
                kind = self._graph.ops[index].kind
                if kind in _PROCESSORS:
                    heapq.heappush(self._queues[kind], index)
                else:
                    self._begin(index, self._ready_at.pop(index, self._start))

    def _take_from_a_queue(self) -> bool:
        for kind, queue in self._queues.items():
            free_at = self._free_at[kind]
            if queue and free_at is not None:
                index = heapq.heappop(queue)
                self._free_at[kind] = None
                self._begin(index, np.maximum(free_at, self._ready_at.pop(index, self._start)))
                return True
        return False

    def _begin(self, index: int, start: Time) -> None:
        op = self._graph.ops[index]
        self._account.start(op, start)
        if self._graph.trace.crosses_the_fabric(op):
            task = asyncio.ensure_future(self._communicate(op, start))
        elif op.kind is OpKind.BUBBLE:
            duration = np.round(op.share * (self._measured_ends[op.measured] - self._start))
            task = asyncio.ensure_future(self._performer.pass_time(duration, start))
        elif op.duration and op.kind is OpKind.COMPUTE:
            task = asyncio.ensure_future(self._performer.compute(op.duration, start))
        elif op.duration:
            task = asyncio.ensure_future(self._performer.pass_time(op.duration, start))
        else:
            self._finish(index, start)
            return
        self._running[task] = index
        task.add_done_callback(self._ended.put_nowait)

    async def _communicate(self, op: Op, start: Time) -> Time:
        # A task runs only once all that start in the same instant have been made.
        return await self._performer.communicate(op, start, is_alone=len(self._running) == 1)

    def _finish(self, index: int, end: Time) -> None:
        op = self._graph.ops[index]
        self._account.end(op, end)
        if op.kind in _PROCESSORS:
            self._free_at[op.kind] = end
        if index in self._graph.measured:
            self._measured_ends[index] = end
        followers = self._graph.followers[index]
        if not followers:
            self._end = np.maximum(self._end, end)
        for follower in followers:
            earlier = self._ready_at.get(follower)
            self._ready_at[follower] = end if earlier is None else np.maximum(earlier, end)
            self._unmet[follower] -= 1
            if not self._unmet[follower]:
                self._ready.append(follower)


def dtype_of(op: Op, ranks: int) -> str:
    """A trace has no data types. The usual sizes are whole floats on each rank, and any is whole bytes."""
    return "fp32" if op.buffer % (4 * ranks) == 0 else "int8"
