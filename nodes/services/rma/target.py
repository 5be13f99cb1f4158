"""Serves puts, gets and atomics on this xPU's windows, without its program taking part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fabriclab.core.errors import AccessError, ConfigError
from fabriclab.core.payload import Payload, real_bytes, write_parts
from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.races.remote import RemoteAccesses
from fabriclab.nodes.services.base.descriptors import CompareSwap, FetchAdd, Get, Put, Reply, Request
from fabriclab.nodes.services.base.memory import Memory
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Arriving, Landing, Transfers
from fabriclab.nodes.services.rma import tensors
from fabriclab.nodes.services.rma.sequencer import Sequencer
from fabriclab.numerics.dtypes import Array, bytes_of, snapshot


@dataclass(slots=True)
class _GroupPuts:
    """One peer's puts to a group's address. Each may come twice: through the engines, and directly."""

    # Every put with a lower number is over, and so is each of `acted`.
    oldest: int = 0
    acted: set[int] = field(default_factory=set)


class RmaTarget:
    def __init__(
        self, memory: Memory, transfers: Transfers, sequencer: Sequencer, progress: Progress
    ) -> None:
        self._memory = memory
        self._transfers = transfers
        self._sequencer = sequencer
        self._progress = progress
        # By peer: why a posted access was refused. Its next flush hears of it.
        self.refusals: dict[int, str] = {}
        self.races: RemoteAccesses | None = None
        self._group_puts: defaultdict[int, _GroupPuts] = defaultdict(_GroupPuts)
        transfers.accept(Put, self._open_put)
        transfers.accept(Get, partial(self._stage, self._get))
        transfers.accept(FetchAdd, partial(self._stage, self._atomic))
        transfers.accept(CompareSwap, partial(self._stage, self._atomic))

    def _open_put(self, peer: int, put: Put, arriving: Arriving) -> Landing:
        """A plain put whose turn has come lands straight in the window. Any other is staged."""
        if put.oldest is not None and self._has_acted(peer, put.number, put.oldest):
            return Landing(None, lambda: None)
        is_plain = len(put.spans) == 1 and not put.fp8 and not put.posted
        if not is_plain or not self._sequencer.has_done(peer, put.after):
            return self._stage(self._put, peer, put, arriving)
        try:
            (target,), flag = self._targets(put)
        except AccessError as refusal:
            return Landing(None, partial(self._transfers.send, peer, Reply(put.number, str(refusal))))

        def landed() -> None:
            self._complete(put, flag, bytes_of(target))
            if self.races:
                self.races.acted(peer, put.number, is_posted=False)
            if put.oldest is not None:
                self._group_puts[peer].acted.add(put.number)
            self._transfers.send(peer, Reply(put.number))

        return Landing(bytes_of(target), landed)

    def _has_acted(self, peer: int, number: int, oldest: int) -> bool:
        puts = self._group_puts[peer]
        if oldest > puts.oldest:
            puts.oldest = oldest
            puts.acted = {acted for acted in puts.acted if acted >= oldest}
        return number < puts.oldest or number in puts.acted

    def _stage(self, act: Callable[..., Payload], peer: int, request: Request, arriving: Arriving) -> Landing:
        """Holds the payload until it is whole and its turn has come."""
        payload = arriving.new_memory()
        posted = isinstance(request, Put) and request.posted

        def serve() -> None:
            reply = Reply(request.number)
            data: Payload = NO_BYTES
            try:
                data = act(request, payload)
            except (AccessError, ConfigError) as refusal:
                reply.refusal = str(refusal)
            if self.races and not reply.refusal:
                has_swapped = isinstance(request, CompareSwap) and data == payload[: len(data)]
                number = request.after if posted else request.number
                self.races.acted(peer, number, is_posted=posted, has_swapped=has_swapped)
            if not posted:
                self._transfers.send(peer, reply, data)
            elif reply.refusal:
                self.refusals[peer] = reply.refusal

        schedule = self._sequencer.in_turn if posted else self._sequencer.after
        return Landing(payload, partial(schedule, peer, request.after, serve))

    def _targets(self, put: Put) -> tuple[list[Array], Array | None]:
        """The put's ranges, and its signal's element. All are checked before the first byte is written."""
        targets = [self._memory.span(put.window, *span, write=True) for span in put.spans]
        if put.signal is None:
            return targets, None
        return targets, self._memory.span(put.signal.window, put.signal.index, 1, write=True)

    def _put(self, put: Put, payload: Payload) -> Payload:
        targets, flag = self._targets(put)
        if targets:
            counts = [count for _, count in put.spans]
            arrived = tensors.unpack(payload, counts, targets[0].dtype, put.fp8)
            for target, tensor in zip(targets, arrived, strict=True):
                target[:] = tensor
        self._complete(put, flag, payload)
        return NO_BYTES

    def _complete(self, put: Put, flag: Array | None, data: Payload) -> None:
        if put.signal and flag is not None:
            _add(flag, put.signal.addend)
        first_index = [index for index, _ in put.spans[:1]]
        self._progress.was_sent_here(data, put.window, *first_index)

    def _get(self, get: Get, _: Payload) -> Payload:
        sources = [self._memory.span(get.window, *span, write=False) for span in get.spans]
        return tensors.pack(sources, get.fp8)

    def _atomic(self, atomic: FetchAdd | CompareSwap, operands: Payload) -> Payload:
        cell = self._memory.span(atomic.window, *atomic.spans[0], write=True)
        old = snapshot(cell)
        if isinstance(atomic, FetchAdd):
            _add(cell, real_bytes(operands))
        else:
            expected = operands[: len(old)]
            if old == expected:
                write_parts(bytes_of(cell), 0, [operands[len(old) :]])
        return old


def _add(cell: Array, addend: bytes | memoryview) -> None:
    with np.errstate(all="ignore"):
        cell += np.frombuffer(addend, cell.dtype)
