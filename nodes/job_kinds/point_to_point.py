"""The benchmark of one operation from rank 0 to the last rank, measured as perftest does.

It first times operations one by one for their latency, and then a stream of them for the bandwidth. Every
byte is checked.
"""

from __future__ import annotations

import asyncio
import enum
import math
from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np

from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.all_ranks.pair import Pair
from fabriclab.nodes.checking.data import MovedData
from fabriclab.nodes.job_kinds.base import Main, Program
from fabriclab.nodes.job_kinds.memory import COPIES_OF_TENSORS, MemoryNeeds
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder
from fabriclab.nodes.program.group import Group
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.services.sendrecv.send import EAGER_BYTES
from fabriclab.numerics.blank_array import BlankArray
from fabriclab.numerics.dtypes import Array

# A stream keeps this many operations in flight, as perftest's default `--tx-depth` does.
TX_DEPTH = 128
_PUSH_BATCH = 8
_WORD_BYTES = 8


class Operation(enum.StrEnum):
    PUT = "put"
    GET = "get"
    LOAD = "load"
    ATOMIC = "atomic"
    SEND = "send"
    PUSH = "push"

    @property
    def moves_one_word(self) -> bool:
        """Whether it moves one 8-byte element, whatever sizes are asked for."""
        return self in (Operation.LOAD, Operation.ATOMIC)

    @property
    def is_round_trip(self) -> bool:
        return self in (Operation.GET, Operation.LOAD, Operation.ATOMIC)


OPERATIONS = tuple(each.value for each in Operation)


@dataclass
class PairMeasurement:
    """What the two ranks return. Times are in picoseconds."""

    latencies: list[int]
    # When each operation of the stream ended, counted from the stream's start.
    stream_ends: list[int]
    wrong: int


class PairProgram(Program, frozen=True):
    operation: Operation
    size: int
    iters: int
    warmup: int

    @property
    def runs_user_code(self) -> bool:
        return False

    @property
    def uses_load_store(self) -> bool:
        return True

    def options(self) -> dict[str, Any]:
        """No option makes this job. Only `bench` does, and that keeps a table and no run folder."""
        return {}

    def describe(self) -> str:
        return "a program"

    def proof(self) -> str:
        return "every rank returned"

    def payload_per_rank(self, ranks: int) -> None:
        return None

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        return MemoryNeeds(tensors=COPIES_OF_TENSORS * self.size * min(self.iters, TX_DEPTH))

    def load_main(self, modules: Modules) -> Main:
        return self.main

    async def main(self, xpu: Xpu) -> PairMeasurement | None:
        is_in_pair = xpu.rank in (0, xpu.size - 1)
        pair = await xpu.split(0 if is_in_pair else None)
        if pair is None:
            return None
        test = _Test(self, xpu, pair)
        await test.open_windows()
        latencies = await test.latencies()
        await pair.barrier()
        stream_ends = await test.stream()
        return PairMeasurement(latencies[self.warmup :], stream_ends, test.wrong)

    async def flow_main(self, ranks: AllRanks) -> list[PairMeasurement | None]:
        test = _FlowTest(self, ranks)
        latencies = await test.latencies()
        measurement = PairMeasurement(latencies[self.warmup :], await test.stream(), wrong=0)
        return [measurement if rank in (0, ranks.size - 1) else None for rank in range(ranks.size)]


class _FlowTest:
    """The same operations at `--fidelity flow`."""

    def __init__(self, program: PairProgram, ranks: AllRanks) -> None:
        operation = program.operation
        self._program = program
        self._ranks = ranks
        self._pair = Pair(ranks, skips_dma=operation is Operation.LOAD)
        self._size = _WORD_BYTES if operation.moves_one_word else program.size
        self._is_rendezvous = operation is Operation.SEND and program.size > EAGER_BYTES

    async def latencies(self) -> list[int]:
        ranks = self._ranks
        times = []
        for _ in range(self._program.warmup + self._program.iters):
            start = ranks.now
            await ranks.repeatable("there and back", self._there_and_back)
            elapsed = ranks.now - start
            times.append(elapsed if self._program.operation.is_round_trip else elapsed // 2)
            ranks.step()
        return times

    async def _there_and_back(self) -> None:
        is_read = self._program.operation in (Operation.GET, Operation.LOAD)
        await self._one_way(0 if is_read else self._size, is_back=False)
        await self._one_way(self._size, is_back=True)

    async def _one_way(self, size: int, *, is_back: bool) -> None:
        if self._is_rendezvous:
            await self._pair.send(0, is_back=is_back)
            await self._pair.send(0, is_back=not is_back)
        await self._pair.send(size, is_back=is_back)

    async def stream(self) -> list[int]:
        program = self._program
        batch_size = _PUSH_BATCH if program.operation is Operation.PUSH else 1
        batches = math.ceil(program.iters / batch_size)
        start = self._ranks.now
        batch_ends = await self._pair.stream(
            self._size * program.iters / batches,
            batches,
            depth=TX_DEPTH // batch_size,
            is_back=program.operation in (Operation.GET, Operation.LOAD),
            round_trips=2 if self._is_rendezvous else 1,
        )
        self._ranks.step()
        return [math.ceil(end) - start for end in np.repeat(batch_ends, batch_size)[: program.iters].tolist()]


class _Test:
    """One rank's side. Operation number i moves chunk i of the data, through a ring of slots in a window."""

    _window: Window
    _flags: Window

    def __init__(self, program: PairProgram, xpu: Xpu, pair: Group) -> None:
        self.wrong = 0
        self._operation = program.operation
        self._iters = program.iters
        self._latency_iters = program.warmup + program.iters
        self._xpu = xpu
        self._pair = pair
        self._peer = 1 - pair.rank
        self._is_initiator = pair.rank == 0
        self._clock = xpu._services.context.queue
        self._count = 1 if self._operation.moves_one_word else program.size
        dtype = "int64" if self._operation.moves_one_word else "int8"
        # A word keeps its value at every fidelity, as a flag does.
        self._is_blank = xpu._is_blank and not self._operation.moves_one_word
        self._data = MovedData(
            seed=xpu._seed,
            step=0,
            count=self._count,
            dtype=dtype,
            chunks=self._latency_iters,
            is_blank=self._is_blank,
        )
        self._slots = min(program.iters, TX_DEPTH)
        self._memory = self._data.chunks(range(self._slots))
        if self._operation not in (Operation.GET, Operation.LOAD):
            self._memory = np.zeros_like(self._memory)
        # What the stream's atomics found in the counter.
        self._old_values: list[int] = []

    async def open_windows(self) -> None:
        self._window = await self._pair.window(self._memory)
        self._flags = await self._pair.window(np.zeros(1, np.int64))

    def _compare(self, got: Array | int, expected: Array | int) -> None:
        if isinstance(expected, BlankArray):
            if not isinstance(got, BlankArray) or got.shape != expected.shape:
                self.wrong += expected.size
            return
        self.wrong += int(np.count_nonzero(np.asarray(got) != expected))

    async def latencies(self) -> list[int]:
        """A read or an atomic takes its round trip, and a write or a send half of a ping-pong."""
        is_round_trip = self._operation.is_round_trip
        if is_round_trip and not self._is_initiator:
            return []
        times = []
        for number in range(self._latency_iters):
            start = self._clock.now
            await self._latency_operation(number)
            elapsed = self._clock.now - start
            times.append(elapsed if is_round_trip else elapsed // 2)
            self._xpu.step()
        return times

    async def _latency_operation(self, number: int) -> None:
        match self._operation:
            case Operation.GET:
                await self._get(number)
            case Operation.LOAD:
                await self._load(number)
            case Operation.ATOMIC:
                self._compare(await self._window.fetch_add(self._peer, 0, 1), number)
            case Operation.PUT | Operation.PUSH | Operation.SEND:
                await self._ping_pong(number)
            case _:
                assert_never(self._operation)

    async def _get(self, number: int) -> None:
        slot = number % self._slots
        got = await self._window.get(self._peer, slot * self._count, self._count)
        self._compare(got, self._data.chunk(slot))

    async def _load(self, number: int) -> None:
        slot = number % self._slots
        self._compare(await self._window.load(self._peer, slot), self._data.chunk(slot))

    async def _ping_pong(self, number: int) -> None:
        chunk = self._data.chunk(number)
        if self._is_initiator:
            self._ping(chunk)
        if self._operation is Operation.SEND:
            self._compare(await self._pair.recv(self._peer), chunk)
        else:
            await self._flags.wait_until(0, ">", number)
            self._compare(self._memory[0], chunk)
        if not self._is_initiator:
            self._ping(chunk)

    def _ping(self, chunk: Array) -> None:
        if self._operation is Operation.SEND:
            self._pair.start_send(self._peer, chunk)
            return
        ack = "implicit" if self._operation is Operation.PUSH else "explicit"
        self._window.push(self._peer, [(0, chunk)], signal=(self._flags, 0, 1), ack=ack)

    async def stream(self) -> list[int]:
        """When each operation of a stream ended, counted from its start."""
        start = self._clock.now
        ends: list[int] = []
        batch_size = _PUSH_BATCH if self._operation is Operation.PUSH else 1
        # The tasks share this iterator, so each takes the next batch when its own has ended.
        first_numbers = iter(range(0, self._iters, batch_size))

        async def keep_one_in_flight() -> None:
            for first in first_numbers:
                batch = range(first, min(first + batch_size, self._iters))
                await self._stream_operation(batch)
                ends.extend([self._clock.now - start] * len(batch))
                self._xpu.step()

        if self._is_initiator or self._operation is Operation.SEND:
            await asyncio.gather(*(keep_one_in_flight() for _ in range(TX_DEPTH // batch_size)))
        await self._pair.barrier()
        self._compare(np.sort(self._old_values), np.arange(len(self._old_values)) + self._latency_iters)
        if self._operation in (Operation.PUT, Operation.PUSH) and not self._is_initiator:
            self._compare(self._memory, self._data.chunks(range(self._slots, 0, -1)))
        return ends

    async def _stream_operation(self, batch: range) -> None:
        match self._operation:
            case Operation.GET:
                await self._get(batch.start)
            case Operation.LOAD:
                await self._load(batch.start)
            case Operation.ATOMIC:
                self._old_values.append(await self._window.fetch_add(self._peer, 0, 1))
            case Operation.PUT | Operation.PUSH:
                await self._write(batch)
            case Operation.SEND:
                await self._send_or_receive(batch.start)
            case _:
                assert_never(self._operation)

    async def _write(self, batch: range) -> None:
        # These are other chunks than the ping-pong left there, so that a write which never landed shows.
        slots = [number % self._slots for number in batch]
        writes = [(slot * self._count, self._data.chunk(self._slots - slot)) for slot in slots]
        await self._window.push(self._peer, writes)

    async def _send_or_receive(self, number: int) -> None:
        if self._is_initiator:
            await self._pair.send(self._peer, self._data.chunk(number), tag=number)
        else:
            self._compare(await self._pair.recv(self._peer, tag=number), self._data.chunk(number))
