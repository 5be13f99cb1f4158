"""Loads, stores and fences: small commands that skip the DMA engine, and that the NIC packs into frames.

A store is posted, as on PCIe: it gets no answer. So each posted access to a peer has a turn, and the target's
`Sequencer` applies them in that order. A load or a fence says how many must have acted before it does.
"""

from __future__ import annotations

import asyncio
import struct
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from typing import assert_never

from fabriclab.core.errors import AccessError
from fabriclab.core.payload import Payload, real_bytes, write_parts
from fabriclab.model.device import Context
from fabriclab.nodes.hostlink import Commands
from fabriclab.nodes.races.remote import RemoteAccesses
from fabriclab.nodes.services.base.memory import Memory, foreign_key
from fabriclab.nodes.services.base.networks import Networks
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.rma.initiator import Accesses
from fabriclab.nodes.services.rma.sequencer import Sequencer
from fabriclab.numerics.dtypes import bytes_of

# The kind, the length of the data behind it, the turn, the request's number, the window and the index.
_COMMAND = struct.Struct("<BHIIQQ")

MAX_ELEMENT_BYTES = 256


class CommandKind(IntEnum):
    STORE = 0
    LOAD = 1
    FENCE = 2
    ANSWER = 3
    # Its data is the reason, as text.
    REFUSAL = 4


def single_commands(item: Commands) -> Iterator[tuple[CommandKind, Commands]]:
    """Takes apart the commands that a NIC has packed into one frame."""
    commands = real_bytes(item.commands)
    start = 0
    while start < len(commands):
        kind, size, *_ = _COMMAND.unpack_from(commands, start)
        end = start + _COMMAND.size + size
        yield CommandKind(kind), Commands(item.peer, commands[start:end])
        start = end


class LoadStore:
    def __init__(
        self,
        context: Context,
        networks: Networks,
        *,
        memory: Memory,
        accesses: Accesses,
        sequencer: Sequencer,
        refusals: dict[int, str],
        progress: Progress,
    ) -> None:
        # By peer: the posted accesses made, those that the latest fence covers, and those known to have
        # acted.
        self.posted: Counter[int] = Counter()
        self.fenced: Counter[int] = Counter()
        self._confirmed: Counter[int] = Counter()
        self._context = context
        self._networks = networks
        self._memory = memory
        self._accesses = accesses
        self._sequencer = sequencer
        self._refusals = refusals
        self._progress = progress
        self.races: RemoteAccesses | None = None

    def next_turn(self, peer: int) -> int:
        turn = self.posted[peer]
        self.posted[peer] = turn + 1
        return turn

    def store(self, peer: int, window: int, index: int, data: bytes) -> None:
        turn = self.next_turn(peer)
        if self.races:
            self.races.store(peer, window, index, turn)
        self._send(peer, CommandKind.STORE, turn=turn, window=window, index=index, data=data)

    def load(self, peer: int, window: int, index: int) -> asyncio.Future[Payload]:
        request, future = self._accesses.expect([peer], window, index)
        if self.races:
            self.races.get(peer, window, [(index, 1)], request, future)
        self._send(
            peer, CommandKind.LOAD, turn=self.posted[peer], request=request, window=window, index=index
        )
        return future

    def fence(self, peer: int) -> asyncio.Future[Payload]:
        """The future ends once everything posted to `peer` so far has acted."""
        request, future = self._accesses.expect([peer], window=0, index=0)
        self.fenced[peer] = self.posted[peer]
        self._send(peer, CommandKind.FENCE, turn=self.posted[peer], request=request)
        return future

    def unconfirmed(self) -> list[int]:
        """The peers at which something posted may not have acted yet."""
        return [peer for peer, count in self.posted.items() if count > self._confirmed[peer]]

    def _send(
        self,
        peer: int,
        kind: CommandKind,
        *,
        turn: int = 0,
        request: int = 0,
        window: int = 0,
        index: int = 0,
        data: bytes = b"",
    ) -> None:
        command = _COMMAND.pack(kind, len(data), turn, request, window, index) + data
        self._networks.send_commands(Commands(peer, memoryview(command)))

    def on_commands(self, item: Commands) -> None:
        peer = item.peer
        is_admitted = self._context.fabric.tenancy.admits(peer, self._context.address)
        kind: CommandKind
        commands = real_bytes(item.commands)
        at = 0
        while at < len(commands):
            kind, size, turn, request, window, index = _COMMAND.unpack_from(commands, at)
            at += _COMMAND.size
            data = commands[at : at + size]
            at += size
            if not is_admitted and kind != CommandKind.REFUSAL:
                self._refuse_another_job(peer, kind, request)
                continue
            match kind:
                case CommandKind.STORE:
                    serve = partial(self._serve_store, peer, turn, window=window, index=index, data=data)
                    self._sequencer.in_turn(peer, turn, serve)
                case CommandKind.LOAD:
                    serve = partial(self._serve_load, peer, turn, request, window=window, index=index)
                    self._sequencer.after(peer, turn, serve)
                case CommandKind.FENCE:
                    self._sequencer.after(peer, turn, partial(self._serve_fence, peer, turn, request))
                case CommandKind.ANSWER:
                    self._confirmed[peer] = max(self._confirmed[peer], turn)
                    self._accesses.answer(peer, request, data)
                case CommandKind.REFUSAL:
                    self._accesses.answer(peer, request, refusal=bytes(data).decode())
                case _:
                    assert_never(kind)

    def _refuse_another_job(self, peer: int, kind: CommandKind, request: int) -> None:
        self._context.counters.partition_refusals += 1
        if kind in (CommandKind.LOAD, CommandKind.FENCE):
            self._refuse(peer, request, foreign_key(self._context, peer))

    def _refuse(self, peer: int, request: int, reason: str) -> None:
        self._send(peer, CommandKind.REFUSAL, request=request, data=reason.encode())

    def _serve_store(self, peer: int, turn: int, *, window: int, index: int, data: Payload) -> None:
        try:
            write_parts(bytes_of(self._memory.span(window, index, 1, write=True)), 0, [data])
            self._progress.was_sent_here(data, window, index)
        except AccessError as refusal:
            self._refusals[peer] = str(refusal)
        if self.races:
            self.races.acted(peer, turn, is_posted=True)

    def _serve_load(self, peer: int, turn: int, request: int, *, window: int, index: int) -> None:
        try:
            value = self._memory.span(window, index, 1, write=False).tobytes()
        except AccessError as refusal:
            self._refuse(peer, request, str(refusal))
        else:
            if self.races:
                self.races.acted(peer, request, is_posted=False)
            self._send(peer, CommandKind.ANSWER, turn=turn, request=request, data=value)

    def _serve_fence(self, peer: int, turn: int, request: int) -> None:
        """A fence is how the initiator learns that one of its posted accesses was refused."""
        if peer in self._refusals:
            self._refuse(peer, request, self._refusals.pop(peer))
        else:
            self._send(peer, CommandKind.ANSWER, turn=turn, request=request)
