"""The xPU's part in a switch reduction: a stripe of the tensor for each engine."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fabriclab.core.dtypes import Array, bytes_of, name_of
from fabriclab.core.errors import PeerUnreachable, name_ranks
from fabriclab.core.reduction import Join
from fabriclab.core.streams import stable_hash
from fabriclab.nodes.hostlink import (
    Burst,
    CancelReduction,
    LinkToNic,
    Operand,
    Reduced,
    StartReduction,
    frames_per_burst,
)
from fabriclab.nodes.xpu.progress import Progress
from fabriclab.nodes.xpu.waits import Waits, reject, resolve


@dataclass(slots=True)
class _Reduction:
    others: list[int]
    chunk_bytes: int
    chunks_left: int
    future: asyncio.Future[None]


@dataclass(slots=True)
class _Stripe:
    reduction: _Reduction
    engine: int
    result: memoryview
    chunks_left: int


class Offload:
    def __init__(
        self, link: LinkToNic, engines: list[int], mtu: int, waits: Waits, progress: Progress
    ) -> None:
        # The addresses of the engines that every rank is cabled to.
        self.engines = engines
        self._link = link
        self._mtu = mtu
        self._waits = waits
        self._progress = progress
        self._stripes: dict[int, _Stripe] = {}

    async def allreduce(self, key: int, members: Sequence[int], position: int, x: Array, op: str) -> Array:
        """`x` must be contiguous, and nobody may write to it again."""
        result = np.empty_like(x)
        chunk_bytes = self._mtu - self._mtu % x.itemsize
        chunks = -(-x.nbytes // chunk_bytes) or 1
        others = [member for place, member in enumerate(members) if place != position]
        reduction = _Reduction(others, chunk_bytes, chunks, self._waits.new_future())
        engines = self.engines[:chunks]
        keys = [stable_hash(key, engine) for engine in engines]
        for number, engine in enumerate(engines):
            first, end = chunks * number // len(engines), chunks * (number + 1) // len(engines)
            part = slice(first * chunk_bytes, end * chunk_bytes)
            self._stripes[keys[number]] = _Stripe(reduction, engine, bytes_of(result)[part], end - first)
            terms = Join(keys[number], position, len(members), end - first, name_of(x.dtype), op)
            self._link.send_short(StartReduction(engine, terms, chunk_bytes))
            self._link.send_bursts(engine, self._operands(terms.key, bytes_of(x)[part], chunk_bytes))
        try:
            await self._waits.on(reduction.future, "a switch reduction", members)
        finally:
            for unfinished in keys:
                if self._stripes.pop(unfinished, None):
                    self._link.send_short(CancelReduction(unfinished))
        self._progress.was_sent_here(bytes_of(result))
        return result

    def _operands(self, key: int, data: memoryview, chunk_bytes: int) -> Iterator[Burst]:
        step = chunk_bytes * frames_per_burst(self._mtu)
        for at in range(0, len(data) or 1, step):
            part = data[at : at + step]
            yield Operand(key, part), len(part)

    def on_reduced(self, item: Reduced) -> None:
        stripe = self._stripes.get(item.key)
        if stripe is None:
            return
        reduction = stripe.reduction
        for chunk, data in item.chunks.items():
            at = chunk * reduction.chunk_bytes
            stripe.result[at : at + len(data)] = data
        stripe.chunks_left -= len(item.chunks)
        reduction.chunks_left -= len(item.chunks)
        if not stripe.chunks_left:
            del self._stripes[item.key]
        if not reduction.chunks_left:
            resolve(reduction.future, None)

    def on_unreachable(self, engine: int) -> None:
        for stripe in self._stripes.values():
            if stripe.engine == engine:
                others = stripe.reduction.others
                message = "the reducing switch did not answer within transport.give_up"
                if others:
                    message += f", so {name_ranks(others)} cannot be reached"
                reject(stripe.reduction.future, PeerUnreachable(message, others))
