"""What crosses a cable."""

from __future__ import annotations

import msgspec
from zlib_ng.zlib_ng import crc32

# Traffic classes, in order of priority.
CONTROL_CLASS = 0
DATA_CLASS = 1

NO_BYTES = memoryview(b"")


class Frame(msgspec.Struct, array_like=True, gc=False, tag=0):
    """The fields that links and switches read, around the bytes that the endpoints' CRC protects.

    A frame is in one place at a time, so its holder may write to it. Its bytes never change.
    """

    dst: int
    traffic_class: int
    is_data: bool
    # Bytes on the wire. The header's share is a setting, not the length of our own encoding.
    size: int
    # 0 lets switches spray the frame; any other value picks a path by hash.
    entropy: int
    epoch: int
    header: bytes
    payload: memoryview
    crc: int
    # How many wire frames this one stands for.
    count: int = 1
    # When it started on the cable that it is on.
    sent: int = 0


def checksum(header: bytes, payload: memoryview) -> int:
    return crc32(payload, crc32(header))


def joined(parts: list[memoryview]) -> memoryview:
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
