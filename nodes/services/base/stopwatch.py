"""Times a rank's collectives, and the time for which it waits on nothing in the fabric."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from fabriclab.core.errors import CallTimeout, CollectiveMismatch, Deadlock
from fabriclab.core.events import EventQueue
from fabriclab.core.units import US
from fabriclab.model.readings import LATENCY_BUCKETS, Latencies, RankReading, ReductionWait

_CALLS_KEPT = 200


def _bucket_of(latency: int) -> int:
    """The first that ends at or after this latency. Bucket i ends at 2**i us."""
    whole_us = max(0, latency - 1) // US
    return min(whole_us.bit_length(), LATENCY_BUCKETS - 1)


class Stopwatch:
    def __init__(self, clock: EventQueue) -> None:
        self._clock = clock
        self._calls: list[tuple[str, int, int | None]] = []
        self._latencies: dict[str, Latencies] = {}
        # By key: the members and the start of each switch reduction that is under way.
        self._open_reductions: dict[int, tuple[Sequence[int], int]] = {}
        self._failed_reduction: ReductionWait | None = None
        self._open_waits = 0
        self._computing = 0
        self._free_since: int | None = None

    def start_call(self, name: str) -> tuple[str, int, int]:
        """Gives what `end_call` takes."""
        place = len(self._calls)
        now = self._clock.now
        if place < _CALLS_KEPT:
            self._calls.append((name, now, None))
        return name, now, place

    def end_call(self, name: str, start: int, place: int) -> None:
        now = self._clock.now
        if place < _CALLS_KEPT:
            self._calls[place] = name, start, now
        if name not in self._latencies:
            self._latencies[name] = Latencies(0, [0] * LATENCY_BUCKETS)
        latencies = self._latencies[name]
        latencies.total += now - start
        latencies.buckets[_bucket_of(now - start)] += 1

    @contextlib.contextmanager
    def in_reduction(self, key: int, members: Sequence[int]) -> Iterator[None]:
        """Notes a switch reduction while it lasts. The first that fails for want of a member is kept."""
        since = self._clock.now
        self._open_reductions[key] = members, since
        try:
            yield
        except (CallTimeout, CollectiveMismatch, Deadlock):
            if self._failed_reduction is None:
                self._failed_reduction = ReductionWait(key, list(members), since, has_failed=True)
            raise
        finally:
            self._open_reductions.pop(key, None)

    def start_program(self) -> None:
        self._free_since = self._clock.now

    def start_wait(self) -> None:
        if not self._open_waits and self._free_since is not None:
            self._computing += self._clock.now - self._free_since
        self._open_waits += 1

    def end_wait(self) -> None:
        self._open_waits -= 1
        self._free_since = self._clock.now

    def read(self) -> RankReading:
        latencies = {
            name: Latencies(each.total, each.buckets.copy()) for name, each in self._latencies.items()
        }
        reductions = [self._failed_reduction] if self._failed_reduction else []
        for key, (members, since) in self._open_reductions.items():
            reductions.append(ReductionWait(key, list(members), since))
        return RankReading(self._calls.copy(), latencies, self._computing, reductions)
