"""The accesses to one array's memory that may still race with a later one."""

from __future__ import annotations

import bisect
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fabriclab.nodes.races.order import NO_BIT, Counter, Point
from fabriclab.nodes.races.regions import Region
from fabriclab.nodes.races.sites import Site
from fabriclab.numerics.dtypes import DType

# Of the unordered accesses that one line of one rank makes to the same bytes, only the latest are kept.
_ALIKE_KEPT = 8


class Kind(enum.IntEnum):
    READ = enum.auto()
    FLAG_READ = enum.auto()
    # Of several elements.
    WRITE = enum.auto()
    # Of one element, by a put or by the program itself.
    WRITE_ONE = enum.auto()
    STORE = enum.auto()
    # A signal or a `fetch_add`.
    ADD = enum.auto()
    SWAP = enum.auto()
    # What a real library would still be reading, until its call has ended.
    SOURCE = enum.auto()


_PLAIN_WRITES = frozenset((Kind.WRITE, Kind.WRITE_ONE))
_UPDATES = _PLAIN_WRITES | {Kind.STORE, Kind.ADD, Kind.SWAP}
# The kinds of earlier access that each kind must be ordered after.
_CONFLICTS = {
    Kind.READ: _UPDATES,
    Kind.FLAG_READ: frozenset((Kind.WRITE,)),
    Kind.WRITE: frozenset(Kind),
    Kind.WRITE_ONE: _UPDATES | {Kind.READ, Kind.SOURCE},
    Kind.STORE: _PLAIN_WRITES | {Kind.READ, Kind.STORE, Kind.ADD},
    Kind.ADD: _PLAIN_WRITES | {Kind.READ, Kind.STORE},
    Kind.SWAP: _PLAIN_WRITES | {Kind.READ},
    Kind.SOURCE: frozenset[Kind](),
}


@dataclass(eq=False, slots=True)
class Actor:
    """One life of an xPU, as the maker of accesses and the owner of memory."""

    rank: int
    # The latest of its own points that is settled. All its accesses that are yet to be judged know as much.
    settled: Point
    has_ended: bool = False
    is_dead: bool = False


@dataclass(eq=False, slots=True)
class Exposure:
    """One rank's part of a window. A built-in job may start a put before its target has filled this in."""

    memory: Memory | None = None
    address: int = 0
    size: int = 0
    dtype: DType | None = None
    itemsize: int = 0
    is_writable: bool = False
    site: Site | None = None


@dataclass(eq=False, slots=True)
class Access:
    actor: Actor
    site: Site
    # As the report calls it.
    name: str
    kind: Kind
    # Whoever knows this bit knows that the access is complete.
    bit: int
    # A remote access has a window, and a region that counts elements until it is judged.
    region: Region
    memory: Memory | None = None
    window: Exposure | None = None
    # The rest is for remote accesses. This bit says that it has started, which only the report needs.
    started: int = NO_BIT
    is_posted: bool = False
    signal: Access | None = None
    # What a flag read or a `compare_swap` has seen, and so comes after.
    saw: Point | None = None
    # Its place in the order of judging.
    serial: int = 0


class _Shelf:
    """The accesses of one kind that are up to so many bytes long, in the order of their first bytes."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._lows: list[int] = []
        self._groups: list[list[Access]] = []

    def add(self, low: int, group: list[Access]) -> None:
        place = bisect.bisect_right(self._lows, low)
        self._lows.insert(place, low)
        self._groups.insert(place, group)

    def near(self, region: Region) -> list[list[Access]]:
        first = bisect.bisect_right(self._lows, region.low - self._longest)
        return self._groups[first : bisect.bisect_left(self._lows, region.high)]


class Memory:
    """The memory that an array shares with its views."""

    def __init__(self, owner: Actor) -> None:
        self.owner = owner
        # Those that are open on it. With none, it is only the source of a call.
        self.windows: list[Exposure] = []
        # Accesses are judged late, when the last window may have been freed.
        self.has_had_a_window = False
        # For a source: whether the program has ever written to it, and whether its array has been freed.
        self.was_written = False
        self.is_freed = False
        # By an element's address: what a flag read sees there now, and its additions if it is a counter.
        self.flags: dict[int, Point] = {}
        self.counters: dict[int, Counter] = {}
        # By a counter's address: the line that last waited on it.
        self.waited_at: dict[int, Site] = {}
        self._groups: dict[tuple[object, ...], list[Access]] = {}
        self._shelves: dict[tuple[Kind, int], _Shelf] = {}

    @property
    def is_over(self) -> bool:
        """Whether no access to it is worth judging any more."""
        return self.owner.is_dead or (self.is_freed and not self.was_written)

    def set_flag(self, address: int, written: Point) -> None:
        self.flags[address] = written
        self.counters.pop(address, None)

    def unordered(self, access: Access, known: int) -> Iterator[Access]:
        """The earlier accesses near this one that conflict with it, and that are not among the `known`."""
        conflicts = _CONFLICTS[access.kind]
        region = access.region
        for (kind, _), shelf in self._shelves.items():
            if kind in conflicts:
                for group in shelf.near(region):
                    for earlier in group:
                        if earlier.region.high > region.low and not known >> earlier.bit & 1:
                            yield earlier

    def remember(self, access: Access, known: int) -> None:
        """Whatever races with a like access that this one comes after would race with this one too."""
        region = access.region
        key = (access.actor, access.site, access.kind, region)
        if group := self._groups.get(key):
            group[:] = [each for each in group[1 - _ALIKE_KEPT :] if not known >> each.bit & 1]
            group.append(access)
            return
        self._groups[key] = [access]
        self._shelve(self._groups[key])

    def _shelve(self, group: list[Access]) -> None:
        region = group[0].region
        # Lengths within a factor of four share a shelf.
        longest = 4 ** (((region.high - region.low - 1).bit_length() + 1) // 2)
        key = (group[0].kind, longest)
        if key not in self._shelves:
            self._shelves[key] = _Shelf(longest)
        self._shelves[key].add(region.low, group)

    def keep_only(self, matters: Callable[[Access], bool]) -> list[Access]:
        """Gives those that are left."""
        count = len(self._groups)
        for group in self._groups.values():
            group[:] = filter(matters, group)
        self._groups = {key: group for key, group in self._groups.items() if group}
        if len(self._groups) < count:
            self._shelves = {}
            for group in self._groups.values():
                self._shelve(group)
        return [access for group in self._groups.values() for access in group]
