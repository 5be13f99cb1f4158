"""Loads, stores and fences: small commands that skip the DMA engine, and that the NIC packs into frames."""

from __future__ import annotations

import asyncio
import struct
from collections import Counter
from functools import partial

from fabriclab.core.errors import AccessError
from fabriclab.model.device import Context
from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.hostlink import Commands, LinkToNic
from fabriclab.nodes.services.base.memory import Memory, foreign_key
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.rma.initiator import Accesses
from fabriclab.nodes.services.rma.sequencer import Sequencer
from fabriclab.numerics.dtypes import bytes_of

# kind, length of the data behind it, number in the sender's order, request to answer, window, index.
_COMMAND = struct.Struct("<BHIIQQ")
_STORE, _LOAD, _FENCE, _ANSWER, _REFUSAL = range(5)

MAX_ELEMENT_BYTES = 256


class LoadStore:
    def __init__(
        self,
        context: Context,
        link: LinkToNic,
        memory: Memory,
        accesses: Accesses,
        sequencer: Sequencer,
        refusals: dict[int, str],
        progress: Progress,
    ) -> None:
        # Per peer: the posted accesses made, and how many of them the latest fence covers.
        self.posted: Counter[int] = Counter()
        self.fenced: Counter[int] = Counter()
        self._confirmed: Counter[int] = Counter()
        self._context = context
        self._link = link
        self._memory = memory
        self._accesses = accesses
        self._sequencer = sequencer
        self._refusals = refusals
        self._progress = progress

    def next_turn(self, peer: int) -> int:
        self.posted[peer] += 1
        return self.posted[peer] - 1

    def store(self, peer: int, window: int, index: int, data: bytes) -> None:
        self._send(peer, _STORE, self.next_turn(peer), 0, window, index, data)

    def load(self, peer: int, window: int, index: int) -> asyncio.Future[memoryview]:
        request, future = self._accesses.expect([peer], window, index)
        self._send(peer, _LOAD, self.posted[peer], request, window, index)
        return future

    def fence(self, peer: int) -> asyncio.Future[memoryview]:
        """Ends once everything posted to `peer` so far has acted."""
        request, future = self._accesses.expect([peer], 0, 0)
        self.fenced[peer] = self.posted[peer]
        self._send(peer, _FENCE, self.posted[peer], request, 0, 0)
        return future

    def unconfirmed(self) -> list[int]:
        """The peers at which something posted may not have acted yet."""
        return [peer for peer, count in self.posted.items() if count > self._confirmed[peer]]

    def _send(
        self, peer: int, kind: int, turn: int, request: int, window: int, index: int, data: bytes = b""
    ) -> None:
        command = _COMMAND.pack(kind, len(data), turn, request, window, index) + data
        self._link.send_commands(Commands(peer, memoryview(command)))

    def on_commands(self, item: Commands) -> None:
        peer = item.peer
        at = 0
        is_admitted = self._context.fabric.tenancy.admits(peer, self._context.address)
        while at < len(item.commands):
            kind, size, turn, request, window, index = _COMMAND.unpack_from(item.commands, at)
            at += _COMMAND.size + size
            data = item.commands[at - size : at]
            if not is_admitted and kind != _REFUSAL:
                self._context.counters.partition_refusals += 1
                if kind in (_LOAD, _FENCE):
                    self._send(peer, _REFUSAL, 0, request, 0, 0, foreign_key(self._context, peer).encode())
            elif kind == _STORE:
                self._sequencer.in_turn(peer, turn, partial(self._apply_store, peer, window, index, data))
            elif kind in (_LOAD, _FENCE):
                self._sequencer.after(
                    peer, turn, partial(self._answer, peer, kind, turn, request, window, index)
                )
            elif kind == _ANSWER:
                self._confirmed[peer] = max(self._confirmed[peer], turn)
                self._accesses.answer(peer, request, data)
            else:
                self._accesses.answer(peer, request, NO_BYTES, bytes(data).decode())

    def _apply_store(self, peer: int, window: int, index: int, data: memoryview) -> None:
        try:
            bytes_of(self._memory.span(window, index, 1, write=True))[:] = data
            self._progress.was_sent_here(data, window, index)
        except AccessError as refusal:
            self._refusals[peer] = str(refusal)

    def _answer(self, peer: int, kind: int, turn: int, request: int, window: int, index: int) -> None:
        try:
            if kind == _FENCE and peer in self._refusals:
                raise AccessError(self._refusals.pop(peer))
            value = self._memory.span(window, index, 1, write=False).tobytes() if kind == _LOAD else b""
            self._send(peer, _ANSWER, turn, request, 0, 0, value)
        except AccessError as refusal:
            self._send(peer, _REFUSAL, 0, request, 0, 0, str(refusal).encode())
