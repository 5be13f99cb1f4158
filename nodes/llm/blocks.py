"""What one rank does for one microbatch in each part of a model, apart from data parallelism."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, ALLTOALL, REDUCE_SCATTER
from fabriclab.nodes.llm.layout import Layout, Peers, Recompute
from fabriclab.nodes.llm.model import Model
from fabriclab.nodes.llm.operations import Compute, Operation, Parallelism, Start, Wait

# A backward pass works out the gradients of both the inputs and the weights.
_BACKWARD_FACTOR = 2
# A weight takes a multiplication and an addition for each token.
_FLOPS_PER_WEIGHT = 2


class Block(NamedTuple):
    """A layer, the embedding or the output layer. Each is one bucket of gradients, and one unit of ZeRO."""

    forward: tuple[Operation, ...]
    backward: tuple[Operation, ...]
    # The parameters that one rank works with, by the group that has copies of them.
    parameters: dict[Peers, int]
    # The elements that a microbatch leaves on one rank between its two passes.
    activations: float = 0


def call(
    layout: Layout, stream: Parallelism, peers: Peers, collective: Collective, elements: float
) -> list[Start]:
    """A rank that is alone makes none. The buffer is padded to equal chunks, as frameworks do."""
    size = layout.size_of(peers)
    if size == 1 or not elements:
        return []
    return [Start(stream, peers, collective, math.ceil(elements / size) * size)]


class Blocks:
    def __init__(self, model: Model, layout: Layout, tflops: float) -> None:
        self._model = model
        self._layout = layout
        # A TFLOPS is one operation in each picosecond.
        self._time_per_flop = layout.tokens / layout.tp / tflops
        self._layers: dict[bool, Block] = {}

    def of_chunk(self, chunk: int) -> list[Block]:
        layout = self._layout
        blocks = [self._layer(layer) for layer in layout.layers_of(chunk, self._model)]
        if chunk == 0:
            blocks.insert(0, Block((), (), self._split(self._model.embedding_weights)))
        if chunk == layout.chunks - 1:
            blocks.append(self._output())
        return blocks

    def _split(self, common: int, routed: int = 0) -> dict[Peers, int]:
        layout = self._layout
        return {
            Peers.DATA: math.ceil(common / layout.tp),
            Peers.EXPERT_DATA: math.ceil(routed / (layout.tp * layout.ep)),
        }

    def _compute(self, flops_per_token: float) -> Compute:
        """It takes some time however small it is, so that an endless job of one rank moves the clock."""
        return Compute(max(1, round(flops_per_token * self._time_per_flop)))

    def _output(self) -> Block:
        model = self._model
        flops = _FLOPS_PER_WEIGHT * model.embedding_weights
        # A pipeline's last stage has its own copy of tied weights.
        has_weights = not model.tied or self._layout.pp > 1
        return Block(
            forward=(self._compute(flops),),
            backward=(self._compute(_BACKWARD_FACTOR * flops),),
            parameters=self._split(model.hidden + (model.embedding_weights if has_weights else 0)),
        )

    def _layer(self, layer: int) -> Block:
        model = self._model
        is_sparse = model.is_sparse(layer)
        if is_sparse not in self._layers:
            forward = (*self._attention(is_backward=False), *self._ffn(layer, factor=1))
            backward = (*self._ffn(layer, _BACKWARD_FACTOR), *self._attention(is_backward=True))
            is_redone = self._layout.recompute is Recompute.FULL
            self._layers[is_sparse] = Block(
                forward=forward,
                backward=forward + backward if is_redone else backward,
                parameters=self._split(model.common_parameters(layer), model.routed_parameters(layer)),
                activations=self._activations(layer),
            )
        return self._layers[is_sparse]

    def _activations(self, layer: int) -> float:
        """The inputs of its norms and matrices. Attention is fused, and so keeps no scores."""
        model = self._model
        layout = self._layout
        if layout.recompute is Recompute.FULL:
            return layout.tokens_held * model.hidden
        ffn = model.top_k * model.expert_ffn + model.shared_ffn if model.is_sparse(layer) else model.ffn
        inside = model.query_width + model.kv_width + model.ffn_matrices * ffn
        return 4 * layout.tokens_held * model.hidden + layout.tokens * inside / layout.tp

    def _blocking(
        self, stream: Parallelism, peers: Peers, collective: Collective, elements: int
    ) -> Iterator[Operation]:
        for start in call(self._layout, stream, peers, collective, elements):
            yield start
            yield Wait(stream)

    def _in_tensor_group(self, work: list[Operation], tokens: int) -> Iterator[Operation]:
        """Each rank works on all these tokens with its part of the weights, and the results are added up."""
        elements = tokens * self._model.hidden
        is_split = self._layout.sequence_parallel
        if is_split:
            yield from self._blocking(Parallelism.TP, Peers.TENSOR, ALLGATHER, elements)
        yield from work
        yield from self._blocking(
            Parallelism.TP, Peers.TENSOR, REDUCE_SCATTER if is_split else ALLREDUCE, elements
        )

    def _attention(self, *, is_backward: bool) -> Iterator[Operation]:
        model = self._model
        layout = self._layout
        factor = _BACKWARD_FACTOR if is_backward else 1
        scores = factor * model.score_flops(layout.seq)
        if is_backward and layout.recompute is Recompute.SELECTIVE:
            scores += model.score_flops(layout.seq)
        work: list[Operation] = [self._compute(factor * _FLOPS_PER_WEIGHT * model.attention_weights)]
        # Ranks that share a key and value head each need all of it.
        keys_and_values = layout.cp * layout.tokens * model.kv_width / min(layout.tp, model.kv_heads)
        for collective in (ALLGATHER, REDUCE_SCATTER) if is_backward else (ALLGATHER,):
            work += call(layout, Parallelism.CP, Peers.CONTEXT, collective, keys_and_values)
        if layout.cp > 1:
            # As in ring attention, the keys of each rank move while those of the one before are worked on.
            work += [self._compute(scores * (layout.cp - 1) / layout.cp), Wait(Parallelism.CP)]
        work.append(self._compute(scores / layout.cp))
        return self._in_tensor_group(work, layout.tokens)

    def _ffn(self, layer: int, factor: int) -> Iterator[Operation]:
        model = self._model
        layout = self._layout
        is_sparse = model.is_sparse(layer)
        weights = model.ffn_weights(layer) + (model.top_k * model.expert_weights if is_sparse else 0)
        work: list[Operation] = [self._compute(factor * _FLOPS_PER_WEIGHT * weights)]
        if not is_sparse or layout.ep == 1:
            yield from self._in_tensor_group(work, layout.tokens)
            return
        copies = model.top_k * layout.tokens_held * model.hidden
        exchange = list(self._blocking(Parallelism.EP, Peers.EXPERT, ALLTOALL, copies))
        if layout.sequence_parallel:
            # Each rank routes only its own tokens, and the tensor group then shares all that have arrived.
            yield from (*exchange, *self._in_tensor_group(work, model.top_k * layout.tokens), *exchange)
        else:
            yield from self._in_tensor_group([*exchange, *work, *exchange], layout.tokens)
