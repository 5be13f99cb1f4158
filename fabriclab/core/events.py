"""The queue of events in virtual time, and the order of those that tie.

An event is (time, order, handler, argument), and a heap runs them by time and then by order. Time is a whole
number of picoseconds, so ties are common: senders that start together stay in step for the whole run. Which
of two frames enters a queue first then decides everything that follows.

The usual tie-break, the order of insertion, would make a run depend on how devices are spread over processes,
since an arrival from another process is inserted whenever its batch happens to come. So `order` is made only
of things that are the same in every placement. From its highest bits down:

    kind      faults, then management, then arrivals, then timers
    sender    the channel for an arrival, and otherwise the device
    count     the sender's own: the item's place on its channel, or the timer's place on its device

So a fault acts before a frame that arrives in the same instant, and an acknowledgement that arrives at the
very deadline beats the timeout. A device's timers tie in the order in which they were made. To make them in
another order therefore changes runs, and their digests.

A heap cannot move or remove an entry cheaply, and a retransmission timer is put off on every acknowledgement.
So a `Timer` leaves its old entry where it is, and deals with it when it comes up. The queue counts such
entries, so that it can still tell when no real work is left.
"""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, Protocol

from fabriclab.core.units import NEVER

# The kinds of event, in the order in which they run when they tie.
FAULT = 0
MANAGEMENT = 1
ARRIVAL = 2
TIMER = 3

_COUNT_BITS = 42
_SENDER_BITS = 20
_SENDER_MASK = (1 << _SENDER_BITS) - 1
# The highest bits of the count tell a restarted sender from its former self.
_INCARNATION_BITS = 6

Handler = Callable[[Any], None]
Event = tuple[int, int, Handler, Any]


def first_order(kind: int, sender: int, incarnation: int = 0) -> int:
    """Where a sender's count starts: add 1 for each event that it sends."""
    # What an earlier incarnation sent may still be under way, but not through dozens of restarts.
    first_count = (incarnation % (1 << _INCARNATION_BITS)) << (_COUNT_BITS - _INCARNATION_BITS)
    return (kind << (_SENDER_BITS + _COUNT_BITS)) | (sender << _COUNT_BITS) | first_count


def kind_of(order: int) -> int:
    return order >> (_SENDER_BITS + _COUNT_BITS)


def sender_of(order: int) -> int:
    return (order >> _COUNT_BITS) & _SENDER_MASK


class EventQueue:
    """The events of all the devices in one process."""

    __slots__ = ("heap", "now", "stale")

    def __init__(self) -> None:
        self.now = 0
        self.heap: list[Event] = []
        # The timers' entries in the heap, less the timers that are set. That many entries are not work.
        self.stale = 0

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
        """Notes that an event was taken off the heap and not handled. `handle_late` or `discard` follows."""
        if _timer_of(event):
            self.stale -= 1

    def handle_late(self, event: Event) -> None:
        if _timer_of(event):
            # The timer will count its entry off, as if that had just come from the heap.
            self.stale += 1
        _, _, handler, argument = event
        handler(argument)

    def discard(self, event: Event) -> None:
        if timer := _timer_of(event):
            timer.clear()

    @property
    def next_due(self) -> int:
        return self.heap[0][0] if self.heap else NEVER

    @property
    def has_work(self) -> bool:
        return len(self.heap) > self.stale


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

    __slots__ = ("_action", "_entry_at", "_order", "_queue", "deadline")

    def __init__(self, queue: EventQueue, order: int, action: Callable[[], None]) -> None:
        self._queue = queue
        self._order = order
        self._action = action
        # The time of the heap's entry that stands for this timer. It is never after the deadline.
        self._entry_at = NEVER
        self.deadline = NEVER

    def set(self, deadline: int) -> None:
        if self.deadline == NEVER:
            self._queue.stale -= 1
        self.deadline = deadline
        if deadline < self._entry_at:
            self._entry_at = deadline
            self._queue.stale += 1
            heappush(self._queue.heap, (deadline, self._order, self._expire, deadline))

    def clear(self) -> None:
        if self.deadline != NEVER:
            self.deadline = NEVER
            self._queue.stale += 1

    def _expire(self, due: int) -> None:
        queue = self._queue
        queue.stale -= 1
        if due != self._entry_at:
            # The timer has since been set to an earlier time, which has an entry of its own.
            return
        self._entry_at = NEVER
        if self.deadline <= queue.now:
            self.clear()
            self._action()
        elif self.deadline != NEVER:
            self.set(self.deadline)


class IdleTimer(Timer):
    """It fires if the clock gets that far, but is no work, so it keeps no run going."""

    __slots__ = ()

    def ring_by(self, due: int) -> None:
        if due < self._entry_at:
            self._entry_at = due
            self._queue.stale += 1
            heappush(self._queue.heap, (due, self._order, self._expire, due))

    def _expire(self, due: int) -> None:
        self._queue.stale -= 1
        if due == self._entry_at:
            self._entry_at = NEVER
            self._action()


def _timer_of(event: Event) -> Timer | None:
    _, _, handler, _ = event
    owner = getattr(handler, "__self__", None)
    return owner if isinstance(owner, Timer) else None
