"""The receiving side of messages, which are matched by group, sender and tag, in the order sent.

As in MPI there are two queues: posted receives that wait for a message, and unexpected messages that wait for
a receive. An eager message brings its data along. The data of a rendezvous is asked for once it is matched.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from fabriclab.core.payload import Payload
from fabriclab.core.recent import RecentKeys
from fabriclab.nodes.races.checker import RankChecker
from fabriclab.nodes.services.base.descriptors import (
    ClearToSend,
    CreditReturn,
    FlaggedHeader,
    RendezvousData,
    SendHeader,
)
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Arriving, Landing, Transfers
from fabriclab.nodes.services.base.waits import Waits, resolve
from fabriclab.nodes.services.sendrecv.flags import Line, without_flags
from fabriclab.nodes.services.sendrecv.send import ALLOWANCE
from fabriclab.numerics.dtypes import Array, bytes_of, dtype_named, elements_of

_CREDIT_RETURN_BYTES = ALLOWANCE // 4

T = TypeVar("T", "_Incoming", "_PostedReceive")
# What a receive matches: the group, the tag, and the sender or None for any.
_Pattern = tuple[int, int, int | None]


@dataclass(slots=True, eq=False)
class _Incoming:
    peer: int
    header: SendHeader
    # Its place in the order of matching, which it keeps if a cancelled receive gives it back.
    serial: int = 0
    is_asked_for: bool = False
    # None until all its data has landed.
    array: Array | None = None
    posted: _PostedReceive | None = None

    @property
    def patterns(self) -> tuple[_Pattern, _Pattern]:
        """The two that match it: the one with its sender, and the wildcard."""
        header = self.header
        return (header.group, header.tag, self.peer), (header.group, header.tag, None)


@dataclass(slots=True, eq=False)
class _PostedReceive:
    serial: int
    future: asyncio.Future[None]
    message: _Incoming | None = None


class _Queues(Generic[T]):
    """A queue for each pattern, oldest first, from which any item can be taken out."""

    def __init__(self) -> None:
        self._queues: dict[_Pattern, dict[T, None]] = {}

    def add(self, pattern: _Pattern, item: T) -> None:
        queue = self._queues.setdefault(pattern, {})
        is_out_of_order = queue and next(reversed(queue)).serial > item.serial
        queue[item] = None
        if is_out_of_order:
            self._queues[pattern] = dict.fromkeys(sorted(queue, key=lambda each: each.serial))

    def drop_group(self, group: int) -> None:
        self._queues = {pattern: queue for pattern, queue in self._queues.items() if pattern[0] != group}

    def first(self, pattern: _Pattern) -> T | None:
        return next(iter(self._queues.get(pattern, ())), None)

    def discard(self, pattern: _Pattern, item: T) -> None:
        queue = self._queues.get(pattern, {})
        queue.pop(item, None)
        if not queue:
            self._queues.pop(pattern, None)


class Inbox:
    def __init__(self, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._serials = itertools.count(1)
        # By sender: the messages that have been offered for matching, and the allowance that is owed.
        self._admitted: Counter[int] = Counter()
        self._credit_owed: Counter[int] = Counter()
        # By sender and number: messages that overtook an earlier one, and those whose data is on its way.
        self._early: dict[tuple[int, int], _Incoming] = {}
        self._asked_for: dict[tuple[int, int | None], _Incoming] = {}
        self._unexpected: _Queues[_Incoming] = _Queues()
        self._posted: _Queues[_PostedReceive] = _Queues()
        self._closed = RecentKeys()
        self.races: RankChecker | None = None
        transfers.accept(SendHeader, self._open_header)
        transfers.accept(FlaggedHeader, self._open_header)
        transfers.accept(RendezvousData, self._open_rendezvous_data)

    async def receive(self, group: int, peer: int | None, tag: int) -> tuple[int, Array]:
        """The sender and its array. A wait that is cancelled or fails takes nothing."""
        pattern = (group, tag, peer)
        posted = _PostedReceive(next(self._serials), self._waits.new_future())
        if incoming := self._unexpected.first(pattern):
            for matching in incoming.patterns:
                self._unexpected.discard(matching, incoming)
            self._match(posted, incoming)
        else:
            self._posted.add(pattern, posted)
        try:
            sender = "any rank" if peer is None else f"rank {self._waits.rank_of(peer)}"
            peers = None if peer is None else (peer,)
            await self._waits.on(posted.future, f"recv from {sender} with tag {tag}", peers)
        except BaseException:
            self._posted.discard(pattern, posted)
            if posted.message:
                self._offer(posted.message)
            raise
        assert posted.message and posted.message.array is not None
        self._return_credit(posted.message)
        if self.races and posted.message.header.number is not None:
            self.races.received(posted.message.peer, posted.message.header.number)
        return posted.message.peer, posted.message.array

    def close(self, group: int) -> None:
        """Drops the multicasts to a collective that has been finished some other way."""
        self._closed.add(group)
        self._unexpected.drop_group(group)

    def _open_header(self, peer: int, header: SendHeader, arriving: Arriving) -> Landing:
        if header.number is None and header.group in self._closed:
            return Landing(None, lambda: None)
        incoming = _Incoming(peer, header)
        landing = self._landing(incoming, arriving) if header.is_eager else Landing(None, lambda: None)
        if header.number is None:
            self._offer(incoming)
            return landing
        self._early[peer, header.number] = incoming
        while in_turn := self._early.pop((peer, self._admitted[peer]), None):
            self._admitted[peer] += 1
            self._offer(in_turn)
        return landing

    def _open_rendezvous_data(self, peer: int, data: RendezvousData, arriving: Arriving) -> Landing:
        return self._landing(self._asked_for.pop((peer, data.number)), arriving)

    def _landing(self, incoming: _Incoming, arriving: Arriving) -> Landing:
        header = incoming.header
        if isinstance(header, FlaggedHeader):
            lines = arriving.new_memory()
            return Landing(lines, partial(self._lines_landed, incoming, header, lines))
        array = None if arriving.is_blank else np.empty(header.shape, dtype_named(header.dtype))
        memory = arriving.new_memory() if array is None else bytes_of(array)
        return Landing(memory, partial(self._landed, incoming, array, memory))

    def _lines_landed(self, incoming: _Incoming, header: FlaggedHeader, lines: Payload) -> None:
        size = math.prod(header.shape) * dtype_named(header.dtype).itemsize
        self._landed(incoming, None, without_flags(lines, Line(header.line_data, header.line_flag), size))

    def _landed(self, incoming: _Incoming, array: Array | None, memory: Payload) -> None:
        if array is None:
            # It is made only now, since its payload had flags among the data, or has brought labels.
            header = incoming.header
            array = elements_of(memory, dtype_named(header.dtype)).reshape(header.shape)
        incoming.array = array
        self._progress.was_sent_here(memory, incoming.peer)
        if incoming.posted:
            resolve(incoming.posted.future, None)

    def _offer(self, incoming: _Incoming) -> None:
        """Gives a message to the posted receive that has waited longest, or keeps it."""
        incoming.posted = None
        incoming.serial = incoming.serial or next(self._serials)
        waiting = []
        for pattern in incoming.patterns:
            if posted := self._first_posted(pattern):
                waiting.append((posted, pattern))
        if waiting:
            posted, pattern = min(waiting, key=lambda pair: pair[0].serial)
            self._posted.discard(pattern, posted)
            self._match(posted, incoming)
        else:
            for pattern in incoming.patterns:
                self._unexpected.add(pattern, incoming)

    def _first_posted(self, pattern: _Pattern) -> _PostedReceive | None:
        """Receives that were cancelled or have failed are dropped on the way."""
        while posted := self._posted.first(pattern):
            if not posted.future.done():
                return posted
            self._posted.discard(pattern, posted)
        return None

    def _match(self, posted: _PostedReceive, incoming: _Incoming) -> None:
        posted.message = incoming
        incoming.posted = posted
        header = incoming.header
        if incoming.array is not None:
            resolve(posted.future, None)
        elif not (header.is_eager or incoming.is_asked_for):
            assert header.number is not None
            incoming.is_asked_for = True
            if self.races:
                self.races.matched(incoming.peer, header.number)
            self._asked_for[incoming.peer, header.number] = incoming
            self._transfers.send(incoming.peer, ClearToSend(header.number))

    def _return_credit(self, incoming: _Incoming) -> None:
        # The pair point at each other, which would keep the array alive until the collector runs.
        incoming.posted = None
        self._credit_owed[incoming.peer] += incoming.header.charge
        if self._credit_owed[incoming.peer] >= _CREDIT_RETURN_BYTES:
            self._transfers.send(incoming.peer, CreditReturn(self._credit_owed.pop(incoming.peer)))
