"""A rank's accesses to windows: their start, the moment at which they act, and their completion.

An access has a point of its own, off its rank's line, which stands for its being complete. Whoever learns
that point comes after the access: its rank, by awaiting it or by a flush; or any rank, through a flag.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fabriclab.core.errors import FabricError
from fabriclab.nodes.races.history import Access, Exposure, Kind
from fabriclab.nodes.races.judge import Judge
from fabriclab.nodes.races.local import LocalAccesses
from fabriclab.nodes.races.order import START, Counter, Point
from fabriclab.nodes.races.regions import Region
from fabriclab.nodes.races.sites import Site

Span = tuple[int, int]
# The window, the index and the addend's bytes.
Signal = tuple[int, int, bytes]


@dataclass(slots=True)
class _Update:
    """What an access does with one element, which may be a flag."""

    access: Access
    index: int
    # What a rank that sees the update learns.
    point: Point
    addend: bytes = b""
    is_swap: bool = False
    # Whether it brings the element's value back, so that its rank learns what that came after.
    returns: bool = False


@dataclass(slots=True)
class Started:
    """A call that is under way."""

    site: Site
    name: str
    # The rank's point at its start.
    start: Point
    # What the rank learns once the call has ended.
    ends: list[Point] = field(default_factory=list)


class Windows:
    """What the ranks of a job share."""

    def __init__(self) -> None:
        # By xPU and window.
        self.exposures: defaultdict[tuple[int, int], Exposure] = defaultdict(Exposure)
        # By sender, target, whether it is posted, and its turn or number: the updates that are on their way.
        self.arriving: dict[tuple[int, int, bool, int], tuple[Started, list[_Update]]] = {}


class RemoteAccesses:
    def __init__(self, judge: Judge, local: LocalAccesses, windows: Windows, address: int) -> None:
        self._judge = judge
        self._order = judge.order
        self._local = local
        self._windows = windows
        self._address = address
        # By peer: the end of the latest posted access, and that of all accesses since the last flush.
        self._posted: dict[int, Point] = {}
        self._unflushed: dict[int, Point] = {}
        self._ends: weakref.WeakKeyDictionary[asyncio.Future[Any], list[Point]] = weakref.WeakKeyDictionary()

    def ends_with(self, future: asyncio.Future[Any], points: list[Point]) -> None:
        self._ends[future] = points

    def on_end(self, future: asyncio.Future[Any]) -> None:
        """The program has stopped waiting for the future, or has asked whether it is done."""
        if future.done() and not future.cancelled() and (points := self._ends.pop(future, None)):
            self._local.learn(*points)

    def put(
        self,
        peers: Sequence[int],
        window: int,
        spans: Sequence[Span],
        signal: Signal | None,
        *,
        number: int,
        is_posted: bool,
        done: asyncio.Future[Any],
    ) -> None:
        """`number` is a posted put's turn. A put to a group follows what was posted to any member."""
        call = self._start()
        sources = self._local.take_sources((call.site, call.name))
        before = [call.start, *sources, *self._posted_to(peers)]
        call.ends += sources
        for peer in peers:
            end, updates = self._write(call, peer, window, spans, signal, before=before, is_posted=is_posted)
            self._sent(peer, end, is_posted=is_posted)
            self._expect(call, peer, updates, number=number, is_posted=is_posted)
            if not is_posted:
                call.ends.append(end)
        self.ends_with(done, call.ends)

    def _write(
        self,
        call: Started,
        peer: int,
        window: int,
        spans: Sequence[Span],
        signal: Signal | None,
        *,
        before: list[Point],
        is_posted: bool,
    ) -> tuple[Point, list[_Update]]:
        order = self._order
        # A flag among the tensors may land before the others and the signal, so it gets a point of its own.
        is_alone = len(spans) == 1 and signal is None
        own_points = {
            index: order.point(before, order.new_bit())
            for index, count in spans
            if count == 1 and not is_alone
        }
        end = order.point([*before, *own_points.values()], order.new_bit())
        updates = []
        added = None
        if signal:
            added = self._access(call, Kind.ADD, peer, signal[0], (signal[1], 1), end.bit, name="signal")
            added.is_posted = is_posted
            self._record(end, added)
        for index, count in spans:
            if not count:
                continue
            point = own_points.get(index, end) if count == 1 else end
            kind = Kind.WRITE_ONE if count == 1 else Kind.WRITE
            access = self._access(call, kind, peer, window, (index, count), point.bit)
            access.is_posted = is_posted
            access.signal = added
            self._record(end, access)
            if count == 1:
                updates.append(_Update(access, index, point))
        if signal and added:
            updates.append(_Update(added, signal[1], end, addend=signal[2]))
        return end, updates

    def store(self, peer: int, window: int, index: int, turn: int) -> None:
        self._local.drop_sources()
        call = self._start()
        end = self._end(call, [peer])
        access = self._access(call, Kind.STORE, peer, window, (index, 1), end.bit)
        access.is_posted = True
        self._record(end, access)
        self._sent(peer, end, is_posted=True)
        self._expect(call, peer, [_Update(access, index, end)], number=turn, is_posted=True)

    def get(
        self, peer: int, window: int, spans: Sequence[Span], number: int, done: asyncio.Future[Any]
    ) -> None:
        call, accesses = self._read([peer], window, spans)
        if accesses and accesses[0].kind is Kind.FLAG_READ:
            update = _Update(accesses[0], accesses[0].region.low, call.ends[0], returns=True)
            self._expect(call, peer, [update], number=number, is_posted=False)
        self.ends_with(done, call.ends)

    @contextlib.contextmanager
    def getting_from_all(self, peers: Sequence[int], window: int, span: Span) -> Iterator[None]:
        """The members are read at instants that are not reported, so a flag is taken as it is at the end."""
        call, accesses = self._read(peers, window, [span])
        try:
            yield
        except FabricError:
            self._local.learn(*call.ends)
            raise
        for access in accesses:
            if access.kind is Kind.FLAG_READ:
                self._act(call, _Update(access, span[0], call.ends[0], returns=True), has_swapped=False)
        self._local.learn(*call.ends)

    def _read(self, peers: Sequence[int], window: int, spans: Sequence[Span]) -> tuple[Started, list[Access]]:
        call = self._start()
        end = self._end(call, peers)
        call.ends.append(end)
        is_one = len(spans) == 1 and spans[0][1] == 1
        kind = Kind.FLAG_READ if is_one and self._local.sites.is_polling(call.site) else Kind.READ
        accesses = []
        for peer in peers:
            accesses += [self._access(call, kind, peer, window, span, end.bit) for span in spans if span[1]]
            self._sent(peer, end, is_posted=False)
        for access in accesses:
            self._record(end, access)
        return call, accesses

    def atomic(
        self,
        peer: int,
        window: int,
        index: int,
        addend: bytes | None,
        *,
        number: int,
        done: asyncio.Future[Any],
    ) -> None:
        """With no addend it is a `compare_swap`, which is a flag read until it is known to have swapped."""
        self._local.drop_sources()
        call = self._start()
        end = self._end(call, [peer])
        call.ends.append(end)
        kind = Kind.ADD if addend and any(addend) else Kind.FLAG_READ
        access = self._access(call, kind, peer, window, (index, 1), end.bit)
        self._record(end, access)
        self._sent(peer, end, is_posted=False)
        update = _Update(access, index, end, addend=addend or b"", is_swap=addend is None, returns=True)
        self._expect(call, peer, [update], number=number, is_posted=False)
        self.ends_with(done, call.ends)

    def unflushed(self, peers: Iterable[int]) -> dict[int, Point]:
        """What a flush that starts now waits for."""
        members = set(peers)
        return {peer: end for peer, end in self._unflushed.items() if peer in members}

    def flushed(self, ends: dict[int, Point]) -> None:
        self._judge.keep_up()
        for peer, end in ends.items():
            if self._unflushed.get(peer) is end:
                del self._unflushed[peer]
        if ends:
            self._local.learn(*ends.values())

    def acted(self, sender: int, number: int, *, is_posted: bool, has_swapped: bool = False) -> None:
        """An access has just acted on this xPU's memory."""
        if arrived := self._windows.arriving.pop((sender, self._address, is_posted, number), None):
            call, updates = arrived
            for update in updates:
                self._act(call, update, has_swapped=has_swapped)

    def _act(self, call: Started, update: _Update, *, has_swapped: bool) -> None:
        access = update.access
        window = access.window
        if not (window and window.memory and update.index < window.size):
            return
        memory = window.memory
        address = window.address + update.index * window.itemsize
        seen = memory.flags.get(address, START)
        if update.returns:
            call.ends.append(seen)
            # A `fetch_add` that happens to follow a plain write could as well have gone before it.
            if access.kind is not Kind.ADD:
                access.saw = seen
        if update.is_swap and has_swapped:
            # One that has been judged already stays the flag read that it was taken for.
            if access.memory is None:
                access.kind = Kind.SWAP
            memory.set_flag(address, self._order.point((seen, update.point)))
        elif access.kind is Kind.ADD:
            memory.flags[address] = self._order.point((seen, update.point))
            if address not in memory.counters:
                memory.counters[address] = Counter(written=seen)
            amount = _amount(update.addend, window)
            if amount is None:
                memory.counters[address].has_fractions = True
            elif amount:
                memory.counters[address].add(update.point, amount, self._order)
        elif not update.returns:
            memory.set_flag(address, update.point)

    def _start(self) -> Started:
        self._judge.keep_up()
        site, name = self._local.sites.call()
        # A row of a flow file is put by a private call.
        return Started(site, "put" if name.startswith("_") else name, self._local.mark())

    def _posted_to(self, peers: Iterable[int]) -> list[Point]:
        return [self._posted[peer] for peer in peers if peer in self._posted]

    def _end(self, call: Started, peers: Iterable[int]) -> Point:
        return self._order.point((call.start, *self._posted_to(peers)), self._order.new_bit())

    def _access(
        self, call: Started, kind: Kind, peer: int, window: int, span: Span, bit: int, name: str = ""
    ) -> Access:
        index, count = span
        return Access(
            self._local.actor,
            call.site,
            name or call.name,
            kind,
            bit,
            Region(index, index + count),
            window=self._windows.exposures[peer, window],
            started=call.start.bit,
        )

    def _record(self, point: Point, access: Access) -> None:
        if not self._local.is_over:
            self._judge.record(point, access)

    def _sent(self, peer: int, end: Point, *, is_posted: bool) -> None:
        earlier = self._unflushed.get(peer)
        is_covered = earlier is None or earlier is self._posted.get(peer)
        self._unflushed[peer] = end if is_covered or not earlier else self._order.point((earlier, end))
        if is_posted:
            self._posted[peer] = end

    def _expect(
        self, call: Started, peer: int, updates: list[_Update], *, number: int, is_posted: bool
    ) -> None:
        if updates:
            self._windows.arriving[self._address, peer, is_posted, number] = (call, updates)


def _amount(addend: bytes, window: Exposure) -> int | None:
    """None unless it is a whole number. On an unsigned type, a large one wraps, and so subtracts."""
    assert window.dtype is not None
    dtype = window.dtype
    amount = np.frombuffer(addend, dtype.str.replace("u", "i") if dtype.kind == "u" else dtype).item()
    if isinstance(amount, float) and amount.is_integer():
        return int(amount)
    return amount if type(amount) is int else None
