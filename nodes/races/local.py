"""What one rank knows, and what its program does to its own memory."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from fabriclab.nodes.races.counters import margin
from fabriclab.nodes.races.history import Access, Actor, Exposure, Kind, Memory
from fabriclab.nodes.races.judge import Judge
from fabriclab.nodes.races.order import START, CounterWait, Point
from fabriclab.nodes.races.regions import Region, address_of, owner_of, region_of
from fabriclab.nodes.races.sites import Site, Sites
from fabriclab.numerics.dtypes import Array


class LocalAccesses:
    """The accesses between two of a rank's calls are a stretch. They share one point, and so one bit."""

    def __init__(self, judge: Judge, sites: Sites, rank: int) -> None:
        self.actor = Actor(rank, settled=START)
        self.sites = sites
        # Once the program has ended, what its `finally` blocks do as they are cancelled is not judged.
        self.is_over = False
        self._judge = judge
        self._order = judge.order
        self._now = START
        # By the id of the object that owns it: the memory of each window, and of each source.
        self._memories: dict[int, Memory] = {}
        # By the same id: that object for a window, and for a source a weak reference to it.
        self._holders: dict[int, object] = {}
        # The judge's batch in which the current stretch was opened. None if there is no such stretch.
        self._stretch_batch: int | None = None
        # Of that stretch: the latest access of each line and kind, and the others that it has had.
        self._latest: dict[tuple[Site, Kind, Memory], Access] = {}
        self._earlier: set[tuple[Site, Kind, Region]] = set()
        # The line that has set a flag in it. Whoever sees the flag learns of the whole stretch.
        self._flag_site: Site | None = None
        self._last_seen = START
        # The arrays that were passed to the call that is starting.
        self._sources: list[Array] = []
        judge.actors.append(self.actor)

    def publish(self) -> Point:
        """All that the rank has done and knows, for another to learn."""
        self._stretch_batch = None
        return self._now

    def learn(self, *points: Point) -> None:
        self._move_to(self._order.point((self._now, *points)))

    def mark(self) -> Point:
        """Goes on to a point with a bit of its own."""
        self._move_to(self._order.point((self._now,), self._order.new_bit()))
        return self._now

    def _move_to(self, point: Point) -> None:
        self._now = point
        self._stretch_batch = None
        self._judge.note_actor(point, self.actor)

    def memory_of(self, array: Any) -> Memory | None:
        """None unless the array shares its memory with a window or a source."""
        return self._memories.get(id(owner_of(array)))

    def open(self, window: Exposure, array: Array) -> None:
        owner = owner_of(array)
        memory = self._memories.setdefault(id(owner), Memory(self.actor))
        self._holders[id(owner)] = owner
        memory.windows.append(window)
        memory.has_had_a_window = True
        window.memory = memory
        window.address = address_of(array)
        window.size = array.size
        window.dtype = array.dtype
        window.itemsize = array.itemsize
        window.is_writable = array.flags.writeable
        window.site = self.sites.here()

    def close(self, window: Exposure) -> None:
        memory = window.memory
        assert memory
        memory.windows.remove(window)
        if not memory.windows:
            self._drop(next(key for key, each in self._memories.items() if each is memory))

    def _drop(self, key: int) -> None:
        self._memories.pop(key, None)
        self._holders.pop(key, None)

    def touch(
        self, memory: Memory, region: Region, itemsize: int, *, writes: bool, site: Site | None = None
    ) -> None:
        """The program has read or written these bytes, through a view whose elements have this size."""
        if not (writes or memory.windows):
            return
        self._judge.keep_up()
        site = site or self.sites.here()
        is_one = region.high - region.low == itemsize and bool(memory.windows)
        if writes:
            memory.was_written = True
            kind = Kind.WRITE_ONE if is_one else Kind.WRITE
        elif is_one and self.sites.is_polling(site):
            kind = Kind.FLAG_READ
            self._see(memory.flags.get(region.low))
        else:
            kind = Kind.READ
        if self._stretch_batch != self._judge.batch or self._flag_site not in (None, site):
            self._open_stretch()
        if kind is Kind.WRITE_ONE:
            memory.set_flag(region.low, self._now)
            self._flag_site = site
        self._add(memory, region, site, kind)

    def _see(self, flag: Point | None) -> None:
        if flag and flag is not self._last_seen and flag is not self._now:
            self._last_seen = flag
            self.learn(flag)

    def _open_stretch(self) -> None:
        self.mark()
        self._stretch_batch = self._judge.batch
        self._flag_site = None
        self._latest = {}
        self._earlier = set()

    def _add(self, memory: Memory, region: Region, site: Site, kind: Kind) -> None:
        """A loop over neighbouring elements makes one access of them all."""
        if latest := self._latest.get((site, kind, memory)):
            before = latest.region
            if not (before.run or region.run) and region.low <= before.high and before.low <= region.high:
                latest.region = Region(min(before.low, region.low), max(before.high, region.high))
                return
            self._earlier.add((site, kind, before))
            if (site, kind, region) in self._earlier:
                return
        name = "read" if kind in (Kind.READ, Kind.FLAG_READ) else "write"
        access = Access(self.actor, site, name, kind, self._now.bit, region, memory)
        self._latest[site, kind, memory] = access
        self._judge.record(self._now, access)

    def waited(self, window: Exposure, index: int, value: Any, comparison: str, goal: Any) -> None:
        """A `wait_until` returns, and finds this value."""
        self._judge.keep_up()
        memory = window.memory
        assert memory
        site = self.sites.here()
        address = window.address + index * window.itemsize
        counter = memory.counters.get(address)
        counted = None
        if counter and not counter.has_fractions:
            counted = margin(value.item(), comparison, goal, least=counter.least, most=counter.most)
        if counter and counted:
            sign, spare = counted
            point: Point = CounterWait(self._now, counter, self._order, sign=sign, spare=spare)
            self._order.points.append(point)
            memory.waited_at[address] = site
        else:
            point = self._order.point((self._now, memory.flags.get(address, START)), self._order.new_bit())
        self._move_to(point)
        region = Region(address, address + window.itemsize)
        self._judge.record(
            point, Access(self.actor, site, "wait_until", Kind.FLAG_READ, point.bit, region, memory)
        )

    def lend(self, array: Array) -> None:
        """The array is passed to a call, which a real library would go on reading."""
        self._sources.append(array)

    def drop_sources(self) -> None:
        self._sources.clear()

    def take_sources(self, call: tuple[Site, str] | None = None) -> list[Point]:
        """For each array that the starting call was passed, the point at which it may be changed again."""
        arrays, self._sources = self._sources, []
        if not arrays:
            return []
        site, name = call or self.sites.call()
        point = self._order.point((self.publish(),), self._order.new_bit())
        for array in arrays:
            if memory := self.memory_of(array) or self._watch(owner_of(array)):
                access = Access(self.actor, site, name, Kind.SOURCE, point.bit, region_of(array), memory)
                self._judge.record(point, access)
        return [point]

    def _watch(self, owner: object) -> Memory | None:
        if not isinstance(owner, np.ndarray):
            return None
        key = id(owner)
        memory = self._memories[key] = Memory(self.actor)
        self._holders[key] = weakref.ref(owner, lambda _: self.unwatch(key))
        return memory

    def unwatch(self, key: int) -> None:
        """The source with this id gives up its memory, so another array may get its id or its address."""
        memory = self._memories.get(key)
        if memory and not memory.windows:
            memory.is_freed = True
            self._drop(key)
