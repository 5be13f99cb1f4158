"""An endpoint's scheduler for one port: a queue for each class of data, and the choice among them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from fabriclab.model.frames import CONTROL_BIT, DATA_CLASS, Frame, class_bit
from fabriclab.model.settings import TrafficClass

_DATA_BIT = class_bit(DATA_CLASS)


class FrameSource(Protocol):
    # The queues that it may use but does not stand in.
    idle_queues: deque[TxQueue]

    def can_send(self) -> bool: ...

    def next_frame(self, tx_queue: TxQueue) -> Frame: ...


class TxQueue:
    """One class at one port. Retransmissions and probes go first, then each connection's frames in turn.

    A connection stands in the queue of every port that leads to its peer, and whichever port is free takes
    its next frame. That is how it sprays over planes, in proportion to their rates.
    """

    __slots__ = ("is_link_up", "kick", "ready", "scheduler", "urgent")

    def __init__(self, scheduler: PortScheduler) -> None:
        self.scheduler = scheduler
        self.kick = scheduler.kick
        self.is_link_up = True
        self.urgent: deque[Callable[[], Frame | None]] = deque()
        self.ready: deque[FrameSource] = deque()

    def send_first(self, make_frame: Callable[[], Frame | None]) -> None:
        """The frame is made when the wire is free. If it is needless by then, `make_frame` gives None."""
        self.urgent.append(make_frame)
        self.kick()

    def pull(self) -> Frame | None:
        while self.urgent:
            make_frame = self.urgent.popleft()
            if frame := make_frame():
                return frame
        ready = self.ready
        while ready:
            source = ready.popleft()
            if source.can_send():
                frame = source.next_frame(self)
                if source.can_send():
                    ready.append(source)
                else:
                    source.idle_queues.append(self)
                return frame
            source.idle_queues.append(self)
        return None


class PortScheduler:
    """Control frames go first, then the classes by strict priority. Equal ones share the bytes by weight."""

    def __init__(self, classes: Sequence[TrafficClass], kick: Callable[[], None]) -> None:
        self.kick = kick
        self._control: deque[Frame] = deque()
        self._classes = dict(enumerate(classes, DATA_CLASS))
        self.by_class = {number: TxQueue(self) for number in self._classes}
        # Most fabrics have one class, which needs no choice.
        self._only_queue = self.by_class[DATA_CLASS] if len(classes) == 1 else None
        # Start-time fair queueing: each class's finish tag, and the virtual time at each priority.
        self._finish_tags = dict.fromkeys(self._classes, 0.0)
        self._virtual_times = {traffic_class.priority: 0.0 for traffic_class in classes}
        # The priority of the latest data frame, and the classes that flow control held back as it left.
        self._served_priority = 0
        self._held_back = 0

    def send_control(self, frame: Frame) -> None:
        self._control.append(frame)
        self.kick()

    def pending(self) -> bool:
        if self._control:
            return True
        if only := self._only_queue:
            return bool(only.ready or only.urgent)
        return any(tx_queue.ready or tx_queue.urgent for tx_queue in self.by_class.values())

    def pull(self, held_back: int = 0) -> Frame | None:
        """`held_back` has the `class_bit` of each class that flow control has stopped."""
        if self._control and not held_back & CONTROL_BIT:
            return self._control.popleft()
        if self._only_queue:
            return None if held_back & _DATA_BIT else self._only_queue.pull()
        return self._pull_in_turn(held_back)

    def _pull_in_turn(self, held_back: int) -> Frame | None:
        for number in sorted(self._classes, key=self._precedence):
            if held_back & class_bit(number):
                continue
            if frame := self._pull_class(number):
                traffic_class = self._classes[number]
                start_tag = max(self._finish_tags[number], self._virtual_times[traffic_class.priority])
                self._virtual_times[traffic_class.priority] = start_tag
                self._finish_tags[number] = start_tag + frame.size / traffic_class.weight
                self._served_priority = traffic_class.priority
                self._held_back = held_back
                return frame
        return None

    def _precedence(self, number: int) -> tuple[int, float]:
        return -self._classes[number].priority, self._finish_tags[number]

    def _pull_class(self, number: int) -> Frame | None:
        return self.by_class[number].pull()

    def starves(self, number: int) -> bool:
        """Whether this class has frames waiting only because a higher priority has the wire."""
        is_outranked = self._classes[number].priority < self._served_priority
        return is_outranked and not self._held_back & class_bit(number) and self._has_waiting(number)

    def _has_waiting(self, number: int) -> bool:
        return bool(self.by_class[number].urgent)
