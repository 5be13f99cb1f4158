"""The queues in front of one switch port."""

from __future__ import annotations

from collections import deque

from fabriclab.core.frames import CONTROL_CLASS, DATA_CLASS, Frame
from fabriclab.transport.lane import Lane


class Egress:
    """A queue per class, in strict priority. Forwarded data takes turns with the engine's results."""

    def __init__(self, buffer: int, held_by_ingress: list[int], engine_lane: Lane) -> None:
        self._buffer = buffer
        self._held_by_ingress = held_by_ingress
        self._engine_lane = engine_lane
        self._queues: tuple[deque[tuple[Frame, int]], ...] = (deque(), deque())
        self._queued_bytes = [0, 0]
        self._engines_turn = False

    def admit(self, frame: Frame, ingress: int) -> bool:
        """Queues the frame if it fits, and charges it to its ingress port until it leaves."""
        queued = self._queued_bytes[frame.traffic_class] + frame.size
        if queued > self._buffer:
            return False
        self._queued_bytes[frame.traffic_class] = queued
        self._held_by_ingress[ingress] += frame.size
        self._queues[frame.traffic_class].append((frame, ingress))
        return True

    def pending(self) -> bool:
        return bool(self._queues[DATA_CLASS] or self._queues[CONTROL_CLASS]) or self._engine_lane.pending()

    def pull(self) -> Frame | None:
        queue = self._queues[CONTROL_CLASS]
        if not queue:
            queue = self._queues[DATA_CLASS]
            if not queue:
                return self._engine_lane.pull()
            self._engines_turn = not self._engines_turn
            if self._engines_turn and (own := self._engine_lane.pull()):
                return own
        frame, ingress = queue.popleft()
        self._queued_bytes[frame.traffic_class] -= frame.size
        self._held_by_ingress[ingress] -= frame.size
        return frame
