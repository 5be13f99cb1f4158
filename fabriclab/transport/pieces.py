"""What a sender keeps of a message, and of each of its frames."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.transport.lane import Lane


class Message:
    __slots__ = ("cut", "descriptor", "flags", "frames", "number", "on_delivered", "payload", "unacked")

    def __init__(
        self,
        number: int,
        descriptor: bytes,
        payload: memoryview,
        frames: int,
        flags: int,
        on_delivered: Callable[[], None] | None,
    ) -> None:
        self.number = number
        self.descriptor = descriptor
        self.payload = payload
        self.frames = self.unacked = frames
        self.flags = flags
        self.on_delivered = on_delivered
        self.cut = 0


class Piece:
    """One frame's share of a message, from its first transmission until it is acknowledged."""

    __slots__ = ("entropy", "index", "lane", "message", "psn", "resent", "sent", "size")

    sent: int
    size: int
    # None once it has timed out: its arrival then says nothing good about its path.
    entropy: int | None

    def __init__(self, psn: int, message: Message, index: int, lane: Lane) -> None:
        self.psn = psn
        self.message = message
        self.index = index
        self.lane = lane
        self.resent = False
