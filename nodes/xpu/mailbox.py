"""Send and receive: letters are matched by group, sender and tag, in the order they were sent."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from fabriclab.core.dtypes import Array, bytes_of, dtype_named, name_of, snapshot
from fabriclab.nodes.xpu.descriptors import Letter
from fabriclab.nodes.xpu.progress import Progress
from fabriclab.nodes.xpu.transfers import Landing, Transfers
from fabriclab.nodes.xpu.waits import Waits, reject, resolve, silent_peer

# Group, sender, tag.
_Box = tuple[int, int, int]


@dataclass(slots=True, eq=False)
class _Incoming:
    box: _Box
    array: Array
    whole: bool = False


class Mailbox:
    def __init__(self, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._sent: Counter[int] = Counter()
        self._admitted: Counter[int] = Counter()
        # Letters that overtook an earlier one from the same sender, by sender and number.
        self._early: dict[tuple[int, int], _Incoming] = {}
        self._letters: dict[_Box, list[_Incoming]] = {}
        self._readers: dict[_Box, list[asyncio.Future[_Incoming]]] = {}
        transfers.accept(Letter, self._open)

    def post(self, group: int, peer: int, tag: int, array: Array) -> asyncio.Future[None]:
        """Sends a copy of `array`. The future ends when the peer's NIC has it."""
        letter = Letter(self._sent[peer], group, tag, name_of(array.dtype), array.shape)
        self._sent[peer] += 1
        future = self._waits.new_future()

        def settled(delivered: bool) -> None:
            if delivered:
                resolve(future, None)
            else:
                reject(future, silent_peer(peer))

        self._transfers.send(peer, letter, snapshot(array), settled)
        return future

    async def receive(self, group: int, peer: int, tag: int) -> Array:
        box = (group, peer, tag)
        future: asyncio.Future[_Incoming] = self._waits.new_future()
        self._readers.setdefault(box, []).append(future)
        self._match(box)
        try:
            return (await self._waits.on(future, f"recv from rank {peer} with tag {tag}", (peer,))).array
        except asyncio.CancelledError:
            # A cancelled recv takes nothing, even if its letter came in the same instant.
            if not future.cancelled() and not future.exception():
                self._letters.setdefault(box, []).insert(0, future.result())
            raise
        finally:
            self._match(box)

    def _open(self, peer: int, letter: Letter, _size: int) -> Landing:
        array = np.empty(letter.shape, dtype_named(letter.dtype))
        incoming = self._early[peer, letter.number] = _Incoming((letter.group, peer, letter.tag), array)
        while in_turn := self._early.pop((peer, self._admitted[peer]), None):
            self._admitted[peer] += 1
            self._letters.setdefault(in_turn.box, []).append(in_turn)
            self._match(in_turn.box)
        return Landing(bytes_of(array), partial(self._landed, incoming))

    def _landed(self, incoming: _Incoming) -> None:
        incoming.whole = True
        self._progress.was_sent_here(bytes_of(incoming.array), incoming.box[1])
        self._match(incoming.box)

    def _match(self, box: _Box) -> None:
        readers, letters = self._readers.pop(box, []), self._letters.pop(box, [])
        while readers and (readers[0].done() or (letters and letters[0].whole)):
            reader = readers.pop(0)
            if not reader.done():
                reader.set_result(letters.pop(0))
        if readers:
            self._readers[box] = readers
        if letters:
            self._letters[box] = letters
