"""What a sender keeps of a message, and of each of its frames."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from fabriclab.transport.scheduler import TxQueue


class Message(msgspec.Struct, gc=False):
    number: int
    descriptor: bytes
    payload: memoryview
    # It is cut into this many pieces of `step` bytes: a frame each, or a burst.
    pieces: int
    step: int
    flags: int
    on_delivered: Callable[[], None] | None
    unacked: int
    cut: int = 0


class Segment(msgspec.Struct, gc=False):
    """A frame's or a burst's share of a message, from its first transmission until it is acknowledged."""

    psn: int
    message: Message
    index: int
    lane: TxQueue
    payload: memoryview
    frames: int
    # On the wire.
    size: int
    sent: int = 0
    # None once it has timed out: its arrival then says nothing good about its path.
    entropy: int | None = 0
    resent: bool = False
