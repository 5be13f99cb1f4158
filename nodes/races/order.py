"""What is known to come before what.

Each access has a bit, and knowledge is an integer: the bits of the accesses that are known to be complete.
Vector clocks would need a component for each access in flight, since a put ends apart from its rank.

The run is recorded as a graph of points, each of which knows all that its inputs know. The graph is worked
out later and in batches, because a wait on a counter depends on additions that are made after it. A wait
first counts only the additions that it saw. Each further pass lets it count more, and so know less, until
nothing changes. Stopping early can therefore hide a race, but never invent one.

Only the latest points are kept in the graph. Older ones are settled, and drop their inputs. The bits of
accesses that have been forgotten are then cleared everywhere and used again, which keeps the integers short.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabriclab.nodes.races.counters import implied

NO_BIT = -1
# What a point that has not been worked out knows. As an addition it so comes after every wait.
_EVERYTHING = -1
_MAX_PASSES = 8


class Point:
    __slots__ = ("__weakref__", "bit", "inputs", "known")

    def __init__(self, inputs: Sequence[Point], bit: int = NO_BIT) -> None:
        self.inputs = inputs
        self.bit = bit
        self.known = _EVERYTHING

    def knowledge(self) -> int:
        known = 0 if self.bit == NO_BIT else 1 << self.bit
        for each in self.inputs:
            known |= each.known
        return known

    def settle(self) -> None:
        self.inputs = ()

    def keep_only(self, bits: int) -> bool:
        """Says whether it still knows anything."""
        self.known &= bits
        return bool(self.known)


START = Point(())
START.known = 0


@dataclass(slots=True)
class Addition:
    # What it comes after, itself included.
    point: Point
    amount: int
    # The one that landed after it.
    next: Addition | None = None


class Counter:
    """An element that has been added to since its last plain write."""

    def __init__(self, written: Point) -> None:
        self.written = written
        # The additions that have landed since the last wait, and the last of all.
        self.unseen: list[Addition] = []
        self.last = Addition(START, 0)
        self.last_wait: CounterWait | None = None
        # The extremes of the amounts. Fractions would round, so sums prove nothing once there has been one.
        self.least = float("inf")
        self.most = float("-inf")
        self.has_fractions = False

    def add(self, point: Point, amount: int, order: Order) -> None:
        self.last.next = Addition(point, amount)
        self.last = self.last.next
        self.least = min(self.least, amount)
        self.most = max(self.most, amount)
        self.unseen.append(self.last)
        if len(self.unseen) > order.additions_kept:
            half = len(self.unseen) // 2
            self.unseen[:half] = [
                Addition(order.point([each.point for each in alike]), sum(each.amount for each in alike))
                for sign in (1, -1)
                if (alike := [each for each in self.unseen[:half] if each.amount * sign > 0])
            ]


class CounterWait(Point):
    __slots__ = ("_earlier", "_kept", "_last", "_sign", "_spare", "_unknown", "_unseen")

    def __init__(self, waiter: Point, counter: Counter, order: Order, *, sign: int, spare: int) -> None:
        super().__init__((waiter, counter.written), order.new_bit())
        self._sign = sign
        self._spare = spare
        self._kept = order.additions_kept
        self._earlier = counter.last_wait
        self._unseen = counter.unseen
        self._last: Addition | None = counter.last
        # Of each addition that had landed, and that the waiter did not know of: its knowledge and amount.
        self._unknown: list[tuple[int, int]] = []
        counter.last_wait = self
        counter.unseen = []

    def knowledge(self) -> int:
        known = super().knowledge()
        landed = [(each.point.known, each.amount) for each in self._unseen]
        if self._earlier:
            landed[:0] = self._earlier._unknown
        self._unknown = [each for each in landed if each[0] | known != known]
        useful = [(before, abs(amount)) for before, amount in self._unknown if amount * self._sign > 0]
        if len(self._unknown) > self._kept:
            self._merge_oldest()
        # The additions that the waiter knows of count in any case, so only the others are in question.
        needed = sum(amount for _, amount in useful) - self._spare
        if needed <= 0:
            return known
        candidates = 0
        for before, _ in useful:
            candidates |= before
        return known | implied([*useful, *self._later()], among=candidates & ~known, needed=needed)

    def _later(self) -> Iterator[tuple[int, int]]:
        """The additions that landed after the wait, but might have landed before it."""
        addition = self._last
        own_bit = 1 << self.bit
        for _ in range(self._kept):
            addition = addition and addition.next
            if addition is None:
                return
            if addition.point.known & own_bit:
                continue
            # What follows a step back may only be making up for it.
            if addition.amount * self._sign < 0:
                return
            yield addition.point.known, abs(addition.amount)

    def _merge_oldest(self) -> None:
        """One addition that comes after all that they do stands for many, which can only hide a race."""
        half = len(self._unknown) // 2
        merged = {True: (0, 0), False: (0, 0)}
        for known, amount in self._unknown[:half]:
            all_known, total = merged[amount > 0]
            merged[amount > 0] = (all_known | known, total + amount)
        self._unknown[:half] = merged.values()

    def settle(self) -> None:
        super().settle()
        self._earlier = None
        self._unseen = []
        self._last = None

    def keep_only(self, bits: int) -> bool:
        self._unknown = [(known & bits, amount) for known, amount in self._unknown]
        return super().keep_only(bits) or any(known for known, _ in self._unknown)


class Order:
    def __init__(self, additions_kept: int) -> None:
        """A wait tells so many additions apart, before it and after it."""
        self.additions_kept = additions_kept
        # The points that are not settled, oldest first, and how many of them have been worked out.
        self.points: list[Point] = []
        self._worked_out = 0
        # The settled points that know something and are still in use.
        self._settled: list[weakref.ref[Point]] = []
        self._width = 0
        self._free_bits: list[int] = []

    def new_bit(self) -> int:
        if self._free_bits:
            return self._free_bits.pop()
        self._width += 1
        return self._width - 1

    def point(self, inputs: Sequence[Point], bit: int = NO_BIT) -> Point:
        point = Point(inputs, bit)
        self.points.append(point)
        return point

    def work_out(self) -> None:
        points = self.points
        for point in points[self._worked_out :]:
            point.known = point.knowledge()
        self._worked_out = len(points)
        for _ in range(_MAX_PASSES):
            has_changed = False
            for point in points:
                if has_changed or type(point) is CounterWait:
                    known = point.knowledge()
                    has_changed = has_changed or known != point.known
                    point.known = known
            if not has_changed:
                return

    def settle(self, count: int, bits_in_use: set[int]) -> None:
        """Settles the oldest points, all of which are worked out, and frees every bit that is not in use."""
        for point in self.points[:count]:
            point.settle()
        self._settled += map(weakref.ref, self.points[:count])
        del self.points[:count]
        self._worked_out -= count
        in_use = bits_in_use.union(point.bit for point in self.points)
        self._width = max(in_use, default=NO_BIT) + 1
        highest_first = range(self._width - 1, -1, -1)
        self._free_bits = [bit for bit in highest_first if bit not in in_use]
        mask = int("0" + "".join("1" if bit in in_use else "0" for bit in highest_first), 2)
        for point in self.points:
            point.keep_only(mask)
        self._settled = [each for each in self._settled if (alive := each()) and alive.keep_only(mask)]
