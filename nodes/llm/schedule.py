"""The passes of each stage of a pipeline, in order. All ranks of a stage do the same.

The order is Megatron-LM's: one forward and one backward pass in turn (1F1B), after as many forward passes as
fill the pipeline. With `vp` above 1, each stage has several chunks of layers, and interleaves them.

Data parallelism adds its calls to the passes, block by block:

    ZeRO 0   an allreduce of the gradients, in the last microbatch
    ZeRO 1   a reduce_scatter in its place, and an allgather of the weights before their first use
    ZeRO 2   the same, with a reduce_scatter in every microbatch
    ZeRO 3   that too, and an allgather before every use of the weights, which is started one block ahead

The allgather of ZeRO 1 and 2 belongs to the optimiser of the step before. It is here because it overlaps this
step's first forward pass, so that one step has the time of any step in a long run.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator

from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from fabriclab.nodes.llm.blocks import Block, Blocks, call
from fabriclab.nodes.llm.layout import Layout
from fabriclab.nodes.llm.model import Model
from fabriclab.nodes.llm.operations import Compute, Operation, Parallelism, Pass, Start, Turn, Wait

_SCHEDULES_KEPT = 4


class Schedule:
    def __init__(self, model: Model, layout: Layout, tflops: float) -> None:
        self.layout = layout
        # The elements that a rank sends to the next stage after a pass.
        self.send_elements = layout.tokens_held * model.hidden
        blocks = Blocks(model, layout, tflops)
        # By chunk.
        self.blocks = [blocks.of_chunk(chunk) for chunk in range(layout.chunks)]
        # Turns that differ only in their microbatch share their operations.
        self._shared: dict[tuple[bool, int, bool], Pass] = {}
        # By stage.
        self.passes = [list(self._passes_of(stage)) for stage in range(layout.pp)]
        self.computing_by_stage = [sum(each.computing for each in passes) for passes in self.passes]

    def stage_of(self, turn: Turn) -> int:
        return turn.chunk % self.layout.pp

    def blocks_on(self, stage: int) -> list[Block]:
        return [block for chunk in self.blocks[stage :: self.layout.pp] for block in chunk]

    def _passes_of(self, stage: int) -> Iterator[Pass]:
        gathers = self._gathers(self.blocks_on(stage)) if self.layout.zero in (1, 2) else []
        yield _pass_of(gathers)
        yield from map(self._pass_for, _turns_of(stage, self.layout))
        yield _pass_of([Wait(Parallelism.DP)])

    def _pass_for(self, turn: Turn) -> Pass:
        layout = self.layout
        is_at_an_end = turn.microbatch == (layout.microbatches - 1 if turn.is_backward else 0)
        key = (turn.is_backward, turn.chunk, is_at_an_end)
        if key not in self._shared:
            if turn.is_backward:
                operations = self._backward(turn.chunk, is_last=is_at_an_end)
            else:
                operations = self._forward(turn.chunk, is_first=is_at_an_end)
            self._shared[key] = _pass_of(operations)
        step = -1 if turn.is_backward else 1
        source, target = (
            turn._replace(chunk=chunk) if 0 <= chunk < layout.chunks else None
            for chunk in (turn.chunk - step, turn.chunk + step)
        )
        return self._shared[key]._replace(turn=turn, source=source, target=target)

    def _of_weights(self, collective: Collective, blocks: Iterable[Block]) -> list[Start]:
        return [
            start
            for block in blocks
            for peers, parameters in block.parameters.items()
            for start in call(self.layout, Parallelism.DP, peers, collective, parameters)
        ]

    def _gathers(self, blocks: Iterable[Block]) -> list[Start]:
        return self._of_weights(ALLGATHER, blocks)

    def _forward(self, chunk: int, *, is_first: bool) -> Iterator[Operation]:
        layout = self.layout
        blocks = self.blocks[chunk]
        if layout.zero == 3:
            yield from self._prefetching(blocks, is_backward=False)
            return
        if layout.zero == 0 or not is_first:
            yield from (operation for block in blocks for operation in block.forward)
            return
        # The stage has started the allgathers of all its blocks, and waits for each as it gets there.
        later_chunks = self.blocks[chunk :: layout.pp]
        leaving = len(self._gathers(block for each in later_chunks for block in each))
        for block in blocks:
            leaving -= len(self._gathers([block]))
            yield Wait(Parallelism.DP, leaving)
            yield from block.forward

    def _backward(self, chunk: int, *, is_last: bool) -> Iterator[Operation]:
        zero = self.layout.zero
        blocks = self.blocks[chunk][::-1]
        if zero == 3:
            yield from self._prefetching(blocks, is_backward=True)
            return
        for block in blocks:
            yield from block.backward
            if is_last or zero == 2:
                yield from self._of_weights(REDUCE_SCATTER if zero else ALLREDUCE, [block])

    def _prefetching(self, blocks: list[Block], *, is_backward: bool) -> Iterator[Operation]:
        """As FSDP does, it asks for the next block's weights before it works on this one."""
        yield from self._gathers(blocks[:1])
        reductions: list[Start] = []
        for place, block in enumerate(blocks):
            ahead = self._gathers(blocks[place + 1 : place + 2])
            yield from ahead
            yield Wait(Parallelism.DP, leaving=len(reductions) + len(ahead))
            yield from block.backward if is_backward else block.forward
            if is_backward:
                reductions = self._of_weights(REDUCE_SCATTER, [block])
                yield from reductions

    @functools.cached_property
    def calls(self) -> Counter[Start]:
        """How often one rank of each stage makes each collective call in a step, added up over the stages."""
        passes = [each for stage in self.passes for each in stage]
        repeats = Counter(id(each.operations) for each in passes)
        calls: Counter[Start] = Counter()
        for key, operations in {id(each.operations): each.operations for each in passes}.items():
            for operation in operations:
                if isinstance(operation, Start):
                    calls[operation] += repeats[key]
        return calls

    def elements_sent(self) -> list[float]:
        """By `Parallelism`: what a rank sends in a step if its collectives are rings, on average."""
        layout = self.layout
        sent = [0.0] * len(Parallelism)
        for start, repeats in self.calls.items():
            factor = start.collective.bus_factor(layout.size_of(start.peers))
            sent[start.stream] += repeats * factor * start.elements
        sends = sum(1 for stage in self.passes for each in stage if each.target)
        sent[Parallelism.PP] = sends * self.send_elements
        return [total / layout.pp for total in sent]


@functools.lru_cache(maxsize=_SCHEDULES_KEPT)
def schedule_for(model: Model, layout: Layout, tflops: float) -> Schedule:
    """The ranks of one process share it."""
    return Schedule(model, layout, tflops)


def _pass_of(operations: Iterable[Operation]) -> Pass:
    operations = tuple(operations)
    computing = sum(each.duration for each in operations if isinstance(each, Compute))
    return Pass(None, operations, computing)


def _turns_of(stage: int, layout: Layout) -> Iterator[Turn]:
    pp = layout.pp
    vp = layout.vp
    total = layout.microbatches * vp

    def turn(number: int, *, is_backward: bool) -> Turn:
        # A round takes `pp` microbatches through each of the stage's chunks.
        lap, place = divmod(number, pp * vp)
        own_chunk = vp - 1 - place // pp if is_backward else place // pp
        return Turn(is_backward, chunk=own_chunk * pp + stage, microbatch=lap * pp + place % pp)

    later_stages = pp - 1 - stage
    warm_up = min(total, later_stages if vp == 1 else 2 * later_stages + (vp - 1) * pp)
    for number in range(total + warm_up):
        if number < total:
            yield turn(number, is_backward=False)
        if number >= warm_up:
            yield turn(number - warm_up, is_backward=True)
