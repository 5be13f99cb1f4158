"""The receiving side of messages: letters are matched by group, sender and tag, in the order sent."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from fabriclab.core.recent import RecentKeys
from fabriclab.nodes.services.base.descriptors import ClearToSend, CreditReturn, RendezvousData, SendHeader
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Landing, Transfers
from fabriclab.nodes.services.base.waits import Waits, resolve
from fabriclab.nodes.services.sendrecv.send import ALLOWANCE
from fabriclab.numerics.dtypes import Array, bytes_of, dtype_named

T = TypeVar("T", "_Incoming", "_Reader")
# Group, tag, and the sender or None for any.
_Box = tuple[int, int, int | None]


@dataclass(slots=True, eq=False)
class _Incoming:
    peer: int
    letter: SendHeader
    # Its place in the order of matching, which it keeps if a reader gives it back.
    serial: int = 0
    # None until its data is asked for.
    array: Array | None = None
    whole: bool = False
    reader: _Reader | None = None

    @property
    def boxes(self) -> tuple[_Box, _Box]:
        return (self.letter.group, self.letter.tag, self.peer), (self.letter.group, self.letter.tag, None)


@dataclass(slots=True, eq=False)
class _Reader:
    serial: int
    future: asyncio.Future[None]
    claim: _Incoming | None = None


class _Queues(Generic[T]):
    """A queue per box, oldest first, from which any item can be taken out."""

    def __init__(self) -> None:
        self._queues: dict[_Box, dict[T, None]] = {}

    def add(self, box: _Box, item: T) -> None:
        queue = self._queues.setdefault(box, {})
        overdue = queue and next(reversed(queue)).serial > item.serial
        queue[item] = None
        if overdue:
            self._queues[box] = dict.fromkeys(sorted(queue, key=lambda each: each.serial))

    def drop_group(self, group: int) -> None:
        self._queues = {box: queue for box, queue in self._queues.items() if box[0] != group}

    def first(self, box: _Box) -> T | None:
        return next(iter(self._queues.get(box, ())), None)

    def discard(self, box: _Box, item: T) -> None:
        queue = self._queues.get(box, {})
        queue.pop(item, None)
        if not queue:
            self._queues.pop(box, None)


class Inbox:
    def __init__(self, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._serials = itertools.count(1)
        self._admitted: Counter[int] = Counter()
        self._refunds: Counter[int] = Counter()
        # By sender and number: letters that overtook an earlier one, and those whose data is on its way.
        self._early: dict[tuple[int, int], _Incoming] = {}
        self._asked_for: dict[tuple[int, int | None], _Incoming] = {}
        self._letters: _Queues[_Incoming] = _Queues()
        self._readers: _Queues[_Reader] = _Queues()
        self._closed = RecentKeys()
        transfers.accept(SendHeader, self._open_letter)
        transfers.accept(RendezvousData, self._open_enclosure)

    async def receive(self, group: int, peer: int | None, tag: int) -> tuple[int, Array]:
        """The sender and its array. A wait that is cancelled or fails takes nothing."""
        box = (group, tag, peer)
        reader = _Reader(next(self._serials), self._waits.new_future())
        if incoming := self._letters.first(box):
            for each in incoming.boxes:
                self._letters.discard(each, incoming)
            self._pair(reader, incoming)
        else:
            self._readers.add(box, reader)
        try:
            sender = "any rank" if peer is None else f"rank {self._waits.rank_of(peer)}"
            await self._waits.on(
                reader.future, f"recv from {sender} with tag {tag}", None if peer is None else (peer,)
            )
        except BaseException:
            self._readers.discard(box, reader)
            if reader.claim:
                self._offer(reader.claim)
            raise
        assert reader.claim and reader.claim.array is not None
        self._refund(reader.claim)
        return reader.claim.peer, reader.claim.array

    def close(self, group: int) -> None:
        """Drops the multicasts to a collective that has been finished some other way."""
        self._closed.add(group)
        self._letters.drop_group(group)

    def _open_letter(self, peer: int, letter: SendHeader, _size: int) -> Landing:
        if letter.number is None and letter.group in self._closed:
            return Landing(None, lambda: None)
        incoming = _Incoming(peer, letter)
        landing = self._landing(incoming) if letter.enclosed else Landing(None, lambda: None)
        if letter.number is None:
            self._offer(incoming)
            return landing
        self._early[peer, letter.number] = incoming
        while in_turn := self._early.pop((peer, self._admitted[peer]), None):
            self._admitted[peer] += 1
            self._offer(in_turn)
        return landing

    def _open_enclosure(self, peer: int, enclosure: RendezvousData, _size: int) -> Landing:
        return self._landing(self._asked_for.pop((peer, enclosure.letter)))

    def _landing(self, incoming: _Incoming) -> Landing:
        if incoming.array is None:
            incoming.array = np.empty(incoming.letter.shape, dtype_named(incoming.letter.dtype))
        memory = bytes_of(incoming.array)
        return Landing(memory, partial(self._landed, incoming, memory))

    def _landed(self, incoming: _Incoming, memory: memoryview) -> None:
        incoming.whole = True
        self._progress.was_sent_here(memory, incoming.peer)
        if incoming.reader:
            resolve(incoming.reader.future, None)

    def _offer(self, incoming: _Incoming) -> None:
        """Gives a letter to the reader that has waited longest, or keeps it."""
        incoming.reader = None
        incoming.serial = incoming.serial or next(self._serials)
        waiting = [(reader, box) for box in incoming.boxes if (reader := self._first_reader(box))]
        if waiting:
            reader, box = min(waiting, key=lambda pair: pair[0].serial)
            self._readers.discard(box, reader)
            self._pair(reader, incoming)
        else:
            for box in incoming.boxes:
                self._letters.add(box, incoming)

    def _first_reader(self, box: _Box) -> _Reader | None:
        while (reader := self._readers.first(box)) and reader.future.done():
            self._readers.discard(box, reader)
        return reader

    def _pair(self, reader: _Reader, incoming: _Incoming) -> None:
        reader.claim = incoming
        incoming.reader = reader
        letter = incoming.letter
        if incoming.whole:
            resolve(reader.future, None)
        elif incoming.array is None:
            assert letter.number is not None
            incoming.array = np.empty(letter.shape, dtype_named(letter.dtype))
            self._asked_for[incoming.peer, letter.number] = incoming
            self._transfers.send(incoming.peer, ClearToSend(letter.number))

    def _refund(self, incoming: _Incoming) -> None:
        # The pair point at each other, which would keep the array alive until the collector runs.
        incoming.reader = None
        self._refunds[incoming.peer] += incoming.letter.charge
        if self._refunds[incoming.peer] >= ALLOWANCE // 4:
            self._transfers.send(incoming.peer, CreditReturn(self._refunds.pop(incoming.peer)))
