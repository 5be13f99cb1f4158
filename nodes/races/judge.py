"""Compares each access with the earlier ones, and forgets those that can no longer race.

An access is judged only once a good many later events have been recorded, since those can still weaken a wait
that it relies on. An access is forgotten when every rank is known to be past it, or when a later one from the
same line stands for it. So memory does not grow with the length of the run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from fabriclab.model.races import Findings
from fabriclab.nodes.races.explaining import changed_source, explain
from fabriclab.nodes.races.history import Access, Actor, Kind, Memory
from fabriclab.nodes.races.order import Order, Point
from fabriclab.nodes.races.regions import Region, overlap
from fabriclab.nodes.races.sites import Site

# The events that are recorded ahead of those that are judged. A step among n ranks can have several times n².
LOOKAHEAD = 2048
_LOOKAHEAD_PER_PAIR = 8
_MAX_LOOKAHEAD = 16384
# The most accesses that are remembered, which is twice as many in a job that has the longest lookahead.
REMEMBERED = 16384
# A wait tells so many additions apart, and some more for each rank.
_ADDITIONS = 32
_ADDITIONS_PER_RANK = 4


class Judge:
    def __init__(self, ranks: int, findings: Findings) -> None:
        self.order = Order(additions_kept=_ADDITIONS + _ADDITIONS_PER_RANK * ranks)
        self.actors: list[Actor] = []
        self._findings = findings
        self._lookahead = min(max(LOOKAHEAD, _LOOKAHEAD_PER_PAIR * ranks**2), _MAX_LOOKAHEAD)
        self._remembered = 2 * REMEMBERED if self._lookahead == _MAX_LOOKAHEAD else REMEMBERED
        self._batch_size = self._lookahead
        # These three are by the point at which they happen, until that is settled.
        self._accesses: dict[Point, list[Access]] = {}
        self._actor_at: dict[Point, Actor] = {}
        self._actions: dict[Point, Callable[[], None]] = {}
        # The accesses that share their point with another.
        self._extra = 0
        self._memories: dict[Memory, None] = {}
        self._serials = itertools.count()
        self._reported: set[tuple[Site, Site, bool]] = set()
        # It rises with each batch, after which no access can be added to an earlier point.
        self.batch = 0

    def record(self, point: Point, access: Access) -> None:
        if point in self._accesses:
            self._accesses[point].append(access)
            self._extra += 1
        else:
            self._accesses[point] = [access]

    def note_actor(self, point: Point, actor: Actor) -> None:
        self._actor_at[point] = actor

    def in_turn(self, action: Callable[[], None]) -> None:
        """Runs the action once all that has been recorded so far is judged."""
        self._actions[self.order.point(())] = action

    def keep_up(self) -> None:
        """It must not be called while the points of one event are being recorded."""
        if len(self.order.points) + self._extra >= self._lookahead + self._batch_size:
            self._judge_oldest(keeping=self._lookahead)

    def finish(self) -> None:
        self._judge_oldest(keeping=0)

    def _judge_oldest(self, keeping: int) -> None:
        self.batch += 1
        points = self.order.points
        self.order.work_out()
        count = 0
        while count < len(points) and len(points) - count + self._extra > keeping:
            point = points[count]
            count += 1
            if accesses := self._accesses.pop(point, None):
                self._extra -= len(accesses) - 1
                for access in accesses:
                    self._judge(access, point.known)
            if actor := self._actor_at.pop(point, None):
                actor.settled = point
            if action := self._actions.pop(point, None):
                action()
        remembered = self._forget()
        # Forgetting goes through all that is remembered, so with much of that it is done less often.
        self._batch_size = max(self._lookahead, len(remembered) // 2)
        # An access can have the bits of earlier points, which are settled before its own is.
        in_use = [*remembered, *itertools.chain.from_iterable(self._accesses.values())]
        self.order.settle(count, {each.bit for each in in_use} | {each.started for each in in_use})

    def _judge(self, access: Access, known: int) -> None:
        if access.window:
            self._findings.remote_accesses += 1
        memory = access.memory or _place(access)
        if memory is None or memory.is_over or access.site.is_intended:
            return
        # A flag read or a swap may have seen an update that was started after it.
        seen = known | access.saw.known if access.saw else known
        for earlier in memory.unordered(access, seen):
            if earlier.saw and earlier.saw.known >> access.bit & 1:
                continue
            key = (earlier.site, access.site, earlier.kind is Kind.SOURCE)
            if key in self._reported or earlier.actor.is_dead or not overlap(earlier.region, access.region):
                continue
            if earlier.kind is not Kind.SOURCE:
                self._findings.add(explain(earlier, access, memory, known))
            elif access.window is None:
                self._findings.warn(changed_source(earlier, access))
            else:
                continue
            self._reported.add(key)
        if memory.has_had_a_window or access.kind is Kind.SOURCE:
            access.serial = next(self._serials)
            memory.remember(access, known)
            self._memories[memory] = None

    def _forget(self) -> list[Access]:
        """Gives the accesses that are left."""
        self.actors = [actor for actor in self.actors if not actor.has_ended]
        known_to_all = -1
        for actor in self.actors:
            known_to_all &= actor.settled.known

        def matters(access: Access) -> bool:
            if access.kind is Kind.SOURCE:
                return not (access.actor.has_ended or access.actor.settled.known >> access.bit & 1)
            return not (access.actor.is_dead or known_to_all >> access.bit & 1)

        left = self._keep_only(matters)
        if len(left) <= self._remembered:
            return left
        self._findings.warn(
            f"over {self._remembered:,} accesses were not known to all ranks at once, so races with "
            "the oldest of them were not looked for; check a smaller job"
        )
        oldest = sorted(access.serial for access in left)[-self._remembered]
        return self._keep_only(lambda access: access.serial >= oldest)

    def _keep_only(self, matters: Callable[[Access], bool]) -> list[Access]:
        left = {memory: memory.keep_only(matters) for memory in self._memories}
        self._memories = {memory: None for memory, accesses in left.items() if accesses}
        return list(itertools.chain.from_iterable(left.values()))


def _place(access: Access) -> Memory | None:
    """Turns a remote access's elements into addresses. None if its target refuses it."""
    window = access.window
    assert window
    first, end = access.region[:2]
    if end > window.size or not (window.is_writable or access.kind in (Kind.READ, Kind.FLAG_READ)):
        return None
    access.region = Region(window.address + first * window.itemsize, window.address + end * window.itemsize)
    access.memory = window.memory
    return window.memory
