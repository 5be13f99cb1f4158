"""What crosses a cable."""

from __future__ import annotations

import msgspec
from zlib_ng.zlib_ng import crc32

# Acknowledgements and trimmed frames go before all else. The classes of data follow, from 1.
CONTROL_CLASS = 0
DATA_CLASS = 1
TELEMETRY_BYTES_PER_HOP = 8

NO_BYTES = memoryview(b"")


class HopRecord(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """What one switch port wrote into a frame as it left. Times are in seconds."""

    # The channel, which is the same for all records of one port.
    port: int
    time: float
    rate: int
    sent_bytes: int
    queue_bytes: int
    delay: float


class Frame(msgspec.Struct, array_like=True, gc=False, tag=0, omit_defaults=True):
    """The fields that links and switches read, around the bytes that the endpoints' CRC protects.

    A frame is in one place at a time, so its holder may write to it. Its bytes never change.
    """

    src: int
    dst: int
    traffic_class: int
    is_data: bool
    # Bytes on the wire. The header's share is a setting, not the length of our own encoding.
    size: int
    # 0 lets switches spray the frame; a positive value picks a path by hash, a negative one by ingress.
    entropy: int
    epoch: int
    header: bytes
    payload: memoryview
    crc: int
    # How many wire frames this one stands for.
    count: int = 1
    # When it started on the cable that it is on.
    sent: int = 0
    # For a burst: when its last frame reaches the switch that it is in.
    tail: int = 0
    # How many it has crossed, as IP's hop limit tells.
    switches: int = 0
    marked: bool = False
    trimmed: bool = False
    # None unless the sender asks for telemetry.
    hops: tuple[HopRecord, ...] | None = None
    # For the cable that it is on: the bytes of its class so far, and its place in the replay buffer.
    consumed: int = 0
    number: int = 0
    oldest_kept: int = 0
    # Of an acknowledgement: the messages that its sender has got whole. A capture shows it as RoCE's MSN.
    messages_completed: int = 0
    # Of a path check: the class of the data that it asks about.
    checked_class: int = 0


PAUSE, CREDIT, CONSUMED, LINK_ACK, LINK_NACK, STORM_OVER = range(6)


class LinkSignal(msgspec.Struct, array_like=True, gc=False, tag=99):
    """What the two ends of a cable say to each other."""

    kind: int
    traffic_class: int
    value: int
    sent: int


def checksum(header: bytes, payload: memoryview) -> int:
    return crc32(payload, crc32(header))


def joined(parts: list[memoryview]) -> memoryview:
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
