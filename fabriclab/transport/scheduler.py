"""An endpoint's scheduler for one port: a lane for each class of data, and the choice among them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from fabriclab.model.frames import CONTROL_CLASS, DATA_CLASS, Frame
from fabriclab.model.settings import TrafficClass


class FrameSource(Protocol):
    # The lanes that it may use but is not queued on.
    parked: deque[TxQueue]

    def can_send(self) -> bool: ...

    def next_frame(self, lane: TxQueue) -> Frame: ...


class TxQueue:
    """Repairs go first, then new frames from each connection in turn.

    A connection queues on every lane that leads to its peer, and whichever port is free takes its
    next frame. That is how it sprays over planes, in proportion to their rates.
    """

    __slots__ = ("is_lit", "kick", "port", "ready", "repairs")

    def __init__(self, port: PortScheduler) -> None:
        self.port = port
        self.kick = port.kick
        self.is_lit = True
        # A repair is framed only when the wire is free; by then it may be needless, and gives None.
        self.repairs: deque[Callable[[], Frame | None]] = deque()
        self.ready: deque[FrameSource] = deque()

    def pull(self) -> Frame | None:
        while self.repairs:
            if frame := self.repairs.popleft()():
                return frame
        ready = self.ready
        while ready:
            source = ready.popleft()
            if source.can_send():
                frame = source.next_frame(self)
                if source.can_send():
                    ready.append(source)
                else:
                    source.parked.append(self)
                return frame
            source.parked.append(self)
        return None


class PortScheduler:
    """Acknowledgements go first, then the classes by priority. Equal ones share the bytes by weight."""

    def __init__(self, classes: Sequence[TrafficClass], kick: Callable[[], None]) -> None:
        self.kick = kick
        self.acks: deque[Frame] = deque()
        self.by_class = {number: TxQueue(self) for number in range(DATA_CLASS, DATA_CLASS + len(classes))}
        self._classes = dict(enumerate(classes, DATA_CLASS))
        self._only = self.by_class[DATA_CLASS] if len(classes) == 1 else None
        # Start-time fair queueing: when each class is next due, and the time so far at each priority.
        self._due = dict.fromkeys(self._classes, 0.0)
        self._times = {each.priority: 0.0 for each in classes}
        # The priority of the latest data frame, and the classes that flow control held back as it left.
        self._served_priority = 0
        self._held_back = 0

    def pending(self) -> bool:
        if lane := self._only:
            return bool(lane.ready or self.acks or lane.repairs)
        return bool(self.acks) or any(lane.ready or lane.repairs for lane in self.by_class.values())

    def pull(self, held_back: int = 0) -> Frame | None:
        if self.acks and not held_back >> CONTROL_CLASS & 1:
            return self.acks.popleft()
        if self._only:
            return None if held_back >> DATA_CLASS & 1 else self._only.pull()
        return self._pull_in_turn(held_back)

    def _pull_in_turn(self, held_back: int) -> Frame | None:
        for number in sorted(
            self._classes, key=lambda each: (-self._classes[each].priority, self._due[each])
        ):
            if not held_back >> number & 1 and (frame := self._pull_class(number)):
                kind = self._classes[number]
                self._served_priority = kind.priority
                self._held_back = held_back
                self._times[kind.priority] = start = max(self._due[number], self._times[kind.priority])
                self._due[number] = start + frame.size / kind.weight
                return frame
        return None

    def _pull_class(self, number: int) -> Frame | None:
        return self.by_class[number].pull()

    def starves(self, number: int) -> bool:
        """Whether this class has frames waiting only because a higher priority has the wire."""
        is_outranked = self._classes[number].priority < self._served_priority
        return is_outranked and not self._held_back >> number & 1 and self._has_waiting(number)

    def _has_waiting(self, number: int) -> bool:
        return bool(self.by_class[number].repairs)
