"""Keeps events from devices that are paused or dead. While there are none, it is bypassed."""

from __future__ import annotations

from collections.abc import Collection
from heapq import heapify, heappop

from fabriclab.core.events import ARRIVAL, FAULT, Event, EventQueue, kind_of, sender_of
from fabriclab.core.units import NEVER


class EventFilter:
    def __init__(self, queue: EventQueue) -> None:
        # By channel: the device that receives on it.
        self.receivers: dict[int, int] = {}
        # These two replay a crash. By device: from when it does nothing.
        self.silenced: dict[int, int] = {}
        # By channel: the order of the last item that it carries.
        self.cuts: dict[int, int] = {}
        # By device: the longest that an event has waited for it.
        self._stalls: dict[int, int] = {}
        self._queue = queue
        self._paused_until: dict[int, int] = {}
        # By paused device: the events that have come due for it, oldest first.
        self._held: dict[int, list[Event]] = {}
        # How many events in the queue only end a pause.
        self._resumptions = 0

    @property
    def has_work(self) -> bool:
        """The end of a pause counts only if events wait for it, or endless pauses would hide a deadlock."""
        queue = self._queue
        return len(queue.heap) > queue.stale + self._resumptions or any(self._held.values())

    @property
    def is_needed(self) -> bool:
        return bool(self._held or self.silenced or self.cuts)

    def pause(self, device: int, until: int, order: int) -> None:
        self._held.setdefault(device, [])
        self._paused_until[device] = max(until, self._paused_until.get(device, 0))
        self._queue.push(until, order, self._resume, device)
        self._resumptions += 1

    def is_paused(self, device: int) -> bool:
        return device in self._held

    def _resume(self, device: int) -> None:
        """Does nothing if a longer pause has overlapped this one."""
        self._resumptions -= 1
        if self._paused_until.get(device) == self._queue.now:
            del self._paused_until[device]
            self._stalls[device] = self.stall_of(device, self._queue.now)
            for event in self._held.pop(device):
                self._queue.handle_late(event)

    def is_stalled(self, device: int) -> bool:
        return bool(self._held.get(device))

    def stall_of(self, device: int, now: int) -> int:
        due_times = (time for time, *_ in self._held.get(device, ()))
        ongoing = now - next(due_times, now)
        return max(self._stalls.get(device, 0), ongoing)

    def run_before(self, end: int) -> int:
        queue = self._queue
        handled = 0
        while queue.next_due < end:
            event = heappop(queue.heap)
            queue.now, order, handler, argument = event
            device = self._owner(order)
            if queue.now >= self.silenced.get(device, NEVER) or self._is_cut(order):
                self._drop(event)
            elif device in self._held and kind_of(order) != FAULT:
                queue.set_aside(event)
                self._held[device].append(event)
            else:
                handler(argument)
                handled += 1
        return handled

    def purge(self, devices: Collection[int]) -> None:
        """Drops all that is due for these devices, and what lies beyond a cut."""
        queue = self._queue
        kept = []
        for event in queue.heap:
            _, order, _, _ = event
            if self._owner(order) in devices or self._is_cut(order):
                self._drop(event)
            else:
                kept.append(event)
        heapify(kept)
        queue.heap[:] = kept
        for device in devices:
            self._paused_until.pop(device, None)
            self.silenced.pop(device, None)
            self._stalls.pop(device, None)
            for event in self._held.pop(device, ()):
                queue.discard(event)
        self.cuts = {}

    def _drop(self, event: Event) -> None:
        _, _, handler, _ = event
        if handler == self._resume:
            self._resumptions -= 1
        self._queue.set_aside(event)
        self._queue.discard(event)

    def _owner(self, order: int) -> int:
        """The device that would handle the event."""
        return self.receivers[sender_of(order)] if kind_of(order) == ARRIVAL else sender_of(order)

    def _is_cut(self, order: int) -> bool:
        return kind_of(order) == ARRIVAL and order > self.cuts.get(sender_of(order), order)
