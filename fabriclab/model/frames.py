"""What crosses a cable: frames, and the signals between the cable's two ends."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import msgspec
from zlib_ng.zlib_ng import crc32

from fabriclab.core.payload import Payload
from fabriclab.model.telemetry import Trail

# Acknowledgements and trimmed frames go before all else. The classes of data follow, from 1.
CONTROL_CLASS = 0
DATA_CLASS = 1
TELEMETRY_BYTES_PER_HOP = 8

NO_BYTES = memoryview(b"")
# Where a payload has only a length, the CRC starts from that.
_CRC_MASK = 2**32 - 1


def class_bit(traffic_class: int) -> int:
    """A set of classes is an integer with a bit for each, as in a PFC frame's class-enable vector."""
    return 1 << traffic_class


CONTROL_BIT = class_bit(CONTROL_CLASS)


class HopRecord(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """In-band telemetry (INT): what one switch port wrote into a frame as it left. Times are in seconds."""

    # The port's channel, which is the same in all its records.
    port: int
    time: float
    rate: int
    sent_bytes: int
    queue_bytes: int
    # How long the frame waited in the queue.
    delay: float


class Frame(msgspec.Struct, array_like=True, gc=False, tag=0, omit_defaults=True):
    """The fields that links and switches read, around the bytes that the endpoints' CRC protects.

    A frame is in one place at a time, so its holder may write to it. Its bytes never change.
    """

    src: int
    dst: int
    traffic_class: int
    is_data: bool
    # Its bytes on the wire. The header's share is a setting, and not the length of our own encoding.
    size: int
    # 0 lets switches spray the frame. A positive value picks a path by ECMP, and a negative one by ingress.
    entropy: int
    epoch: int
    header: bytes
    payload: Payload
    crc: int
    # How many frames on the wire this one stands for. Above 1, it is a burst.
    count: int = 1
    # When it started on the cable that it is on.
    sent: int = 0
    # For a burst: when its last frame reaches the switch that it is in.
    tail: int = 0
    # How many switches it has crossed, as IP's hop limit would tell.
    switches: int = 0
    # ECN's "congestion experienced".
    marked: bool = False
    trimmed: bool = False
    # None unless the sender asks for telemetry.
    hops: tuple[HopRecord, ...] | None = None
    # On a cable with credits: all the credit that its class has consumed there, its own included.
    consumed: int = 0
    # On a cable with LLR: its sequence number, and that of the oldest frame in the replay buffer.
    llr_sequence: int = 0
    llr_oldest: int = 0
    # Of an acknowledgement: the messages that its sender has got whole. A capture shows it as RoCE's MSN.
    messages_completed: int = 0
    # Of a path check: the class of the data that it asks about.
    checked_class: int = 0
    # Which of the connections between its two ends it belongs to, as numbered by the sender of the data.
    queue_pair: int = 0
    # None unless the operator watches its flow.
    trail: Trail | None = None


class SignalKind(IntEnum):
    """Each comment says what the signal's `value` is."""

    # A PFC frame: how long to pause, or 0 to resume.
    PAUSE = 0
    # All the credit that the receiver has freed.
    CREDIT = 1
    # All the credit that the sender has consumed. It asks for a CREDIT.
    CONSUMED = 2
    # The sequence number that the receiver expects next.
    LLR_ACK = 3
    LLR_NACK = 4
    # What is left of a pause once a storm has ended. This stands for the pause frames that no longer come,
    # so nothing can lose it.
    STORM_OVER = 5


class LinkSignal(msgspec.Struct, array_like=True, gc=False, tag=99):
    """What the two ends of a cable say to each other."""

    kind: SignalKind
    traffic_class: int
    value: int
    sent: int


# Takes a signal's kind, class and value.
SendSignal = Callable[[SignalKind, int, int], None]


def checksum(header: bytes, payload: Payload) -> int:
    if isinstance(payload, memoryview):
        return crc32(payload, crc32(header))
    return crc32(header, payload.length & _CRC_MASK)


def control_frame(
    *,
    src: int,
    dst: int,
    traffic_class: int,
    size: int,
    entropy: int,
    epoch: int,
    queue_pair: int = 0,
    header: bytes,
    payload: Payload = NO_BYTES,
) -> Frame:
    """A frame that carries none of a job's data, with its CRC."""
    return Frame(
        src=src,
        dst=dst,
        traffic_class=traffic_class,
        is_data=False,
        size=size,
        entropy=entropy,
        epoch=epoch,
        header=header,
        payload=payload,
        crc=checksum(header, payload),
        queue_pair=queue_pair,
    )
