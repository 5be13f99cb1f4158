"""An endpoint's scheduler for one port."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Protocol

from fabriclab.core.frames import Frame


class Source(Protocol):
    # The lanes that it may use but is not queued on.
    parked: deque[Lane]

    def can_send(self) -> bool: ...

    def next_frame(self, lane: Lane) -> Frame: ...


class Lane:
    """Acknowledgements go first, then repairs, then new frames from each connection in turn.

    A connection queues on every lane that leads to its peer, and whichever port is free takes its
    next frame. That is how it sprays over planes, in proportion to their rates.
    """

    __slots__ = ("acks", "is_lit", "kick", "ready", "repairs")

    def __init__(self, kick: Callable[[], None]) -> None:
        self.kick = kick
        self.is_lit = True
        self.acks: deque[Frame] = deque()
        # A repair is framed only when the wire is free; by then it may be needless, and gives None.
        self.repairs: deque[Callable[[], Frame | None]] = deque()
        self.ready: deque[Source] = deque()

    def pending(self) -> bool:
        return bool(self.ready or self.acks or self.repairs)

    def pull(self) -> Frame | None:
        if self.acks:
            return self.acks.popleft()
        frame = None
        while self.repairs and frame is None:
            frame = self.repairs.popleft()()
        ready = self.ready
        while ready and frame is None:
            source = ready.popleft()
            if source.can_send():
                frame = source.next_frame(self)
            if source.can_send():
                ready.append(source)
            else:
                source.parked.append(self)
        return frame
