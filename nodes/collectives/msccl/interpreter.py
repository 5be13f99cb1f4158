"""Runs one rank's thread blocks side by side, as MSCCL's kernel does.

The rank's memory is an array with a row for each chunk. A chunk that is larger than a connection's slot is
cut into slices, and each thread block goes through all its steps once for each slice. That is a loop.
"""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.core.errors import WrongResult
from fabriclab.model.nccl import Protocol
from fabriclab.nodes.collectives.msccl.checked import MscclFile
from fabriclab.nodes.collectives.msccl.costs import LibraryCosts
from fabriclab.nodes.collectives.msccl.schedule import OUTPUT, Step, ThreadBlock
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# The most data in one message, with MSCCL's default buffers.
_MESSAGE_BYTES = {Protocol.LL: 32 * 2**10, Protocol.LL128: 576_000, Protocol.SIMPLE: 2 * 2**20}


class Kernel:
    """One call on one rank."""

    def __init__(self, group: Group, file: MscclFile, op: str) -> None:
        self._file = file
        self._op = op
        self._rank = group.rank
        self._memory = file.memories[group.rank]
        has_library = group._services.context.fabric.nccl is not None
        self._protocol = file.schedule.protocol if has_library else Protocol.SIMPLE
        self._costs = LibraryCosts(group, self._protocol) if has_library else None
        self._scope = self._costs.scope if self._costs else group
        self._delay_of_block = group._services.waits.delay_of_block
        self._written = set(self._memory.input)
        # By thread block and step: the loops in which it has ended, and the event of the next.
        self._ended: dict[tuple[int, int], int] = defaultdict(int)
        self._announcements: dict[tuple[int, int], asyncio.Event] = defaultdict(asyncio.Event)

    async def run(self, parts: Array, *, has_result: bool) -> Array:
        """The input and the output each have a row for each of their parts."""
        schedule = self._file.schedule
        memory = self._memory
        length = parts.shape[1]
        width = math.ceil(length / schedule.chunks_of_a_part)
        padded_length = width * schedule.chunks_of_a_part
        chunks = np.zeros_like(parts, shape=(memory.length, width))
        inputs = chunks[memory.input.start : memory.input.stop]
        inputs.reshape(len(parts), padded_length)[:, :length] = parts
        if self._costs:
            await self._costs.start()
        tasks = [
            asyncio.ensure_future(self._run_block(block, chunks)) for block in schedule.blocks[self._rank]
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            # After a failure, the others would wait for ever.
            for task in tasks:
                task.cancel()
        if has_result:
            self._require_right_result()
        outputs = chunks[memory.output.start : memory.output.stop]
        rows = len(memory.output) // schedule.chunks_of_a_part
        return np.copy(outputs.reshape(rows, padded_length)[:, :length])

    def _require_right_result(self) -> None:
        schedule = self._file.schedule
        if problem := self._file.problems.get(self._rank):
            raise WrongResult(problem)
        if not self._written.issuperset(self._memory.output):
            where = f"{schedule.path}:{schedule.line}"
            chunks = schedule.chunks_in(OUTPUT)
            raise WrongResult(f"{where}: not all {chunks} chunks of rank {self._rank}'s output are written")

    async def _run_block(self, block: ThreadBlock, chunks: Array) -> None:
        width = chunks.shape[1]
        most_elements = _MESSAGE_BYTES[self._protocol] // chunks.itemsize
        # Small chunks that lie side by side travel in one message.
        together = max(1, most_elements // max(1, width))
        for loop, start in enumerate(range(0, max(1, width), most_elements)):
            slices = chunks[:, start : start + most_elements]
            for step in block.steps:
                while step.dependency and self._ended[step.dependency] <= loop:
                    await self._announcements[step.dependency].wait()
                if self._delay_of_block:
                    await pass_time(self._delay_of_block(block.number))
                for first in range(0, step.count, together):
                    await self._move(block, step, slices, slice(first, first + together))
                if step.is_announced:
                    self._announce(step)

    def _announce(self, step: Step) -> None:
        key = (step.block, step.number)
        self._ended[key] += 1
        if event := self._announcements.pop(key, None):
            event.set()

    async def _move(self, block: ThreadBlock, step: Step, slices: Array, which: slice) -> None:
        """Does the step for some of its chunks."""
        operands = []
        if step.type.receives:
            assert block.receives_from is not None
            operands.append(await self._scope.recv(block.receives_from, block.channel))
        for chunks in self._memory.read_by(step):
            self._require_written(step, chunks[which])
            operands.append(slices[chunks[which].start : chunks[which].stop])
        if not operands:
            return
        result = fold(self._op, operands) if len(operands) > 1 else operands[0]
        if written := self._memory.written_by(step)[which]:
            slices[written.start : written.stop] = result
            self._written.update(written)
        if step.type.sends:
            assert block.sends_to is not None
            await self._send(block.sends_to, result, block.channel)
        elif self._costs:
            await self._costs.move(result)

    async def _send(self, peer: int, data: Array, channel: int) -> None:
        if self._costs:
            await self._costs.send(peer, data, channel)
        else:
            self._scope.start_send(peer, data, channel)

    def _require_written(self, step: Step, chunks: range) -> None:
        """A file without races has been judged already, by whether such a read reaches an output."""
        if self._file.races and not self._written.issuperset(chunks):
            places = " and ".join(place.describe(step.count) for place in step.reads)
            raise WrongResult(
                self._file.schedule.about(step, f"read {places} before all of that was written")
            )
