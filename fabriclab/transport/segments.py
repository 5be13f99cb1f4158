"""What a sender keeps of a message, and of each segment that it cuts from one."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from fabriclab.core.payload import Payload
from fabriclab.transport.scheduler import TxQueue


class Callbacks(list[Callable[[], None]]):
    """The `on_delivered` of a packed message: that of each of its parts."""

    def __call__(self) -> None:
        for callback in self:
            callback()


class Message(msgspec.Struct, gc=False):
    number: int
    descriptor: bytes
    payload: Payload
    # It is cut into this many segments, with `segment_bytes` of payload in each but the last.
    segments: int
    segment_bytes: int
    flags: int
    on_delivered: Callable[[], None] | None
    # How many of its segments have not been acknowledged.
    unacked: int
    next_index: int = 0
    # None unless its flow is watched. It is then what a `Trail` has as `relayed`.
    watched_as: tuple[int, ...] | None = None


class Segment(msgspec.Struct, gc=False):
    """One frame or one burst of a message, from its first transmission until it is acknowledged."""

    psn: int
    message: Message
    index: int
    # The queue by which it last left.
    tx_queue: TxQueue
    payload: Payload
    frames: int
    # Its bytes on the wire.
    size: int
    # When it was last sent.
    sent: int = 0
    # None once it has been counted against its path, since its late arrival says nothing good of that.
    entropy: int | None = 0
    resent: bool = False
