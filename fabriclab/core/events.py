"""The queue of events in virtual time, and the order of those that tie.

An event is (time, order, handler, argument). `order` packs the event's kind, its sender and the
sender's own count, so ties break the same way whichever process an event came from, and whenever.
"""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, Protocol

from fabriclab.core.units import NEVER

FAULT, MANAGEMENT, ARRIVAL, TIMER = range(4)

_COUNT_BITS = 42
_SENDER_BITS = 20

_INCARNATION_BITS = 6

Handler = Callable[[Any], None]
Event = tuple[int, int, Handler, Any]


def first_order(kind: int, sender: int, incarnation: int = 0) -> int:
    """Where a sender's count starts: add 1 for each event that it sends."""
    # What an earlier incarnation sent may still be under way, but not through dozens of restarts.
    head_start = incarnation % (1 << _INCARNATION_BITS) << _COUNT_BITS - _INCARNATION_BITS
    return (kind << _SENDER_BITS | sender) << _COUNT_BITS | head_start


def kind_of(order: int) -> int:
    return order >> _COUNT_BITS + _SENDER_BITS


def sender_of(order: int) -> int:
    return order >> _COUNT_BITS & (1 << _SENDER_BITS) - 1


class EventQueue:
    """The events of all the devices in one process."""

    __slots__ = ("heap", "now", "spare")

    def __init__(self) -> None:
        self.now = 0
        self.heap: list[Event] = []
        # Entries that timers left behind when they were cleared or moved. They are not work.
        self.spare = 0

    def push(self, time: int, order: int, handler: Handler, argument: Any = None) -> None:
        heappush(self.heap, (time, order, handler, argument))

    def run_before(self, end: int) -> int:
        """Handles the events that are due before `end`, and says how many there were."""
        heap = self.heap
        handled = 0
        while heap and heap[0][0] < end:
            self.now, _, handler, argument = heappop(heap)
            handler(argument)
            handled += 1
        return handled

    def set_aside(self, event: Event) -> None:
        """For an event that was taken off the heap and not handled. `handle_late` or `discard` follows."""
        self.spare -= _timer_of(event) is not None

    def handle_late(self, event: Event) -> None:
        self.spare += _timer_of(event) is not None
        event[2](event[3])

    def discard(self, event: Event) -> None:
        if timer := _timer_of(event):
            timer.clear()

    @property
    def next_due(self) -> int:
        return self.heap[0][0] if self.heap else NEVER

    @property
    def has_work(self) -> bool:
        return len(self.heap) > self.spare


class Channel(Protocol):
    """One direction between two devices. The runtime decides whether a socket lies in between."""

    def post(self, time: int, item: Any) -> None: ...


class DirectChannel:
    """A channel whose receiver is in the same process."""

    __slots__ = ("_heap", "_order", "receive")
    receive: Handler

    def __init__(self, queue: EventQueue, order: int) -> None:
        self._heap = queue.heap
        self._order = order

    def post(self, time: int, item: Any) -> None:
        self._order += 1
        heappush(self._heap, (time, self._order, self.receive, item))


class Timer:
    """A deadline that is cheap to put off: it moves in the queue only when its old entry comes up."""

    __slots__ = ("_action", "_order", "_queue", "_queued", "deadline")

    def __init__(self, queue: EventQueue, order: int, action: Callable[[], None]) -> None:
        self._queue = queue
        self._order = order
        self._action = action
        self._queued = NEVER
        self.deadline = NEVER

    def set(self, deadline: int) -> None:
        if self.deadline == NEVER:
            self._queue.spare -= 1
        self.deadline = deadline
        if deadline < self._queued:
            self._queued = deadline
            self._queue.spare += 1
            self._queue.push(deadline, self._order, self._expire, deadline)

    def clear(self) -> None:
        if self.deadline != NEVER:
            self.deadline = NEVER
            self._queue.spare += 1

    def _expire(self, due: int) -> None:
        queue = self._queue
        queue.spare -= 1
        if due != self._queued:
            return
        self._queued = NEVER
        if self.deadline <= queue.now:
            self.clear()
            self._action()
        elif self.deadline != NEVER:
            self.set(self.deadline)


def _timer_of(event: Event) -> Timer | None:
    owner = getattr(event[2], "__self__", None)
    return owner if isinstance(owner, Timer) else None
