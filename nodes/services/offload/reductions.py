"""The xPU's part in a switch reduction: a stripe of the tensor for each tree."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fabriclab.core.payload import Payload, write_parts
from fabriclab.core.rng import stable_hash
from fabriclab.model.offload import Join
from fabriclab.model.trees import GroupTree
from fabriclab.nodes.hostlink import (
    Burst,
    CancelReduction,
    Operand,
    Reduced,
    StartReduction,
    frames_per_burst,
)
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.waits import Waits, resolve
from fabriclab.numerics.dtypes import Array, bytes_of, name_of


@dataclass(slots=True)
class _Reduction:
    result: Payload
    stripes_left: int
    future: asyncio.Future[None]


@dataclass(slots=True)
class _Stripe:
    reduction: _Reduction
    # Where its first byte would lie in the result.
    shift: int


def _within(stripe: Payload, offset: int) -> int:
    return min(max(offset, 0), len(stripe))


class XpuReductions:
    """There is one for each network."""

    def __init__(self, network: Attachment, waits: Waits, progress: Progress) -> None:
        self._network = network
        self._link = network.link
        self._mtu = network.transport.mtu
        self._waits = waits
        self._progress = progress
        # By the key of its `Join`.
        self._stripes: dict[int, _Stripe] = {}

    async def reduce(
        self,
        key: int,
        members: Sequence[int],
        trees: list[GroupTree],
        x: Array,
        op: str,
        wanted: range,
        coarseness: int,
    ) -> Array:
        """The `wanted` elements of the flat result. `x` must be contiguous, and never written again."""
        result = np.empty_like(x, shape=len(wanted))
        first_wanted = wanted.start * x.itemsize
        end_wanted = wanted.stop * x.itemsize
        frames_per_tree = x.nbytes * coarseness // (max(1, len(trees)) * self._mtu)
        burst = self._network.transport.bursts.of_reduction(frames_per_tree)
        # A frame holds whole elements.
        chunk_bytes = burst * (self._mtu - self._mtu % x.itemsize)
        chunks = -(-x.nbytes // chunk_bytes)
        # Small reductions start at different trees, so that many of them share the load.
        trees = [trees[(key + turn) % len(trees)] for turn in range(min(len(trees), chunks or 1))]
        reduction = _Reduction(bytes_of(result), len(trees), self._waits.new_future())
        generation = self._network.generation
        keys = [stable_hash(key, generation, tree.root) for tree in trees]
        for number, tree in enumerate(trees):
            start = chunks * number // len(trees) * chunk_bytes
            end = chunks * (number + 1) // len(trees) * chunk_bytes
            data = bytes_of(x)[start:end]
            place, above = tree.places_of(self._network.own_nic)
            terms = Join(
                key=keys[number],
                place=place,
                above=above,
                ranks=len(members),
                size=len(data),
                chunk_bytes=chunk_bytes,
                dtype=name_of(x.dtype),
                op=op,
                wants=(_within(data, first_wanted - start), _within(data, end_wanted - start)),
                burst=burst,
            )
            self._stripes[terms.key] = _Stripe(reduction, start - first_wanted)
            self._link.send_short(StartReduction(generation, terms))
            self._link.send_bursts(tree.root, self._operands(terms, data))
        try:
            with self._waits.stopwatch.in_reduction(key, members):
                await self._waits.on(reduction.future, "a switch reduction", members)
        finally:
            for unfinished in keys:
                if self._stripes.pop(unfinished, None):
                    self._link.send_short(CancelReduction(unfinished))
        self._progress.was_sent_here(bytes_of(result))
        return result

    def _operands(self, terms: Join, data: Payload) -> Iterator[Burst]:
        step = terms.chunk_bytes * max(1, frames_per_burst(self._mtu) // terms.burst)
        for at in range(0, len(data), step):
            part = data[at : at + step]
            yield Operand(terms.key, part), len(part)

    def on_reduced(self, item: Reduced) -> None:
        stripe = self._stripes.get(item.key)
        if stripe is None:
            return
        reduction = stripe.reduction
        for offset, data in item.parts.items():
            start = stripe.shift + offset
            write_parts(reduction.result, start, [data])
        if not item.last:
            # The last of the parts is enough to show that the reduction is moving.
            self._progress.was_read(data, start)
        else:
            del self._stripes[item.key]
            reduction.stripes_left -= 1
            if not reduction.stripes_left:
                resolve(reduction.future, None)
