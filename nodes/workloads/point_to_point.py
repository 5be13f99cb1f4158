"""Latency and bandwidth from rank 0 to the last rank, measured as perftest does, with every byte checked."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np

from fabriclab.model.job import PairMeasurement, PairProgram
from fabriclab.nodes.program.group import Group
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.workloads.checked_data import MovedData
from fabriclab.numerics.dtypes import Array

OPERATIONS = ("put", "get", "load", "atomic", "send", "push")
# These move one 8-byte element, whatever sizes are asked for.
WORD_OPERATIONS = ("load", "atomic")
OUTSTANDING = 128
_PUSH_BATCH = 8


async def main(job: PairProgram, xpu: Xpu) -> PairMeasurement | None:
    pair = await xpu.split(0 if xpu.rank in (0, xpu.size - 1) else None)
    if pair is None:
        return None
    test = _Test(job, xpu, pair)
    await test.open()
    latencies = await test.latencies()
    await pair.barrier()
    return PairMeasurement(latencies[job.warmup :], await test.stream(), test.wrong)


class _Test:
    """Operation number i moves piece i of the data, through slot i of a ring of them in the window."""

    _window: Window
    _flags: Window

    def __init__(self, job: PairProgram, xpu: Xpu, pair: Group) -> None:
        self.wrong = 0
        self._job = job
        self._xpu = xpu
        self._pair = pair
        self._peer = 1 - pair.rank
        self._leads = pair.rank == 0
        self._clock = xpu._services.context.queue
        dtype, self._count = ("int64", 1) if job.operation in WORD_OPERATIONS else ("int8", job.size)
        self._data = MovedData(xpu._seed, 0, self._count, dtype, job.warmup + job.iters)
        self._slots = min(job.iters, OUTSTANDING)
        self._memory = self._data.pieces(range(self._slots))
        if job.operation not in ("get", "load"):
            self._memory[:] = 0

    async def open(self) -> None:
        self._window = await self._pair.window(self._memory)
        self._flags = await self._pair.window(np.zeros(1, np.int64))

    def _compare(self, got: Array | int, expected: Array | int) -> None:
        self.wrong += int(np.count_nonzero(np.asarray(got) != expected))

    async def latencies(self) -> list[int]:
        """A read or an atomic takes its round trip, and a write or a send half of a ping-pong."""
        times = []
        is_read = self._job.operation in ("get", *WORD_OPERATIONS)
        for number in range(self._job.warmup + self._job.iters if self._leads or not is_read else 0):
            start = self._clock.now
            await (self._read(number) if is_read else self._ping_pong(number))
            times.append((self._clock.now - start) // (1 if is_read else 2))
            self._xpu.step()
        return times

    async def _read(self, number: int) -> None:
        slot = number % self._slots
        operation = self._job.operation
        if operation == "atomic":
            self._compare(await self._window.fetch_add(self._peer, 0, 1), number)
        elif operation == "load":
            self._compare(await self._window.load(self._peer, slot), self._data.piece(slot))
        else:
            self._compare(
                await self._window.get(self._peer, slot * self._count, self._count), self._data.piece(slot)
            )

    async def _ping_pong(self, number: int) -> None:
        piece = self._data.piece(number)
        operation = self._job.operation
        for is_my_turn in (self._leads, not self._leads):
            if is_my_turn and operation == "send":
                self._pair.start_send(self._peer, piece)
            elif is_my_turn:
                ack = "implicit" if operation == "push" else "explicit"
                self._window.push(self._peer, [(0, piece)], signal=(self._flags, 0, 1), ack=ack)
            elif operation == "send":
                self._compare(await self._pair.recv(self._peer), piece)
            else:
                await self._flags.wait_until(0, ">", number)
                self._compare(self._memory[0], piece)

    async def stream(self) -> list[int]:
        """When each operation of a stream ended, counted from its start."""
        job = self._job
        start = self._clock.now
        ends = []
        olds: list[int] = []

        async def add(_: int) -> None:
            olds.append(await self._window.fetch_add(self._peer, 0, 1))

        operation: Callable[[int], Awaitable[None]] = {
            "put": self._write,
            "push": self._write,
            "send": self._message,
            "atomic": add,
        }.get(job.operation, self._read)
        batch = _PUSH_BATCH if job.operation == "push" else 1
        numbers = iter(range(0, job.iters, batch))

        async def keep_one_going() -> None:
            for number in numbers:
                await operation(number)
                ends.extend([self._clock.now - start] * min(batch, job.iters - number))
                self._xpu.step()

        if self._leads or job.operation == "send":
            await asyncio.gather(*(keep_one_going() for _ in range(OUTSTANDING // batch)))
        await self._pair.barrier()
        self._compare(np.sort(olds), np.arange(len(olds)) + job.warmup + job.iters)
        if job.operation in ("put", "push") and not self._leads:
            self._compare(self._memory, self._data.pieces(range(self._slots, 0, -1)))
        return ends

    async def _write(self, number: int) -> None:
        # Other pieces than the ping-pong left, so that a write which never landed shows.
        batch = (
            range(number, min(number + _PUSH_BATCH, self._job.iters))
            if self._job.operation == "push"
            else [number]
        )
        slots = [each % self._slots for each in batch]
        await self._window.push(
            self._peer, [(slot * self._count, self._data.piece(self._slots - slot)) for slot in slots]
        )

    async def _message(self, number: int) -> None:
        if self._leads:
            await self._pair.send(self._peer, self._data.piece(number), tag=number)
        else:
            self._compare(await self._pair.recv(self._peer, tag=number), self._data.piece(number))
