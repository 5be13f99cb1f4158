"""The transport's header, which the CRC covers together with the payload.

    Field       In data                               In an acknowledgement
    kind        a `FrameKind`
    flags       ACK_FRAME, ACK_MESSAGE                MARKED, GAP, FULL, PATH_CHECK
    source      the sender's address
    psn         the packet sequence number (PSN)      the first PSN that is missing
    stamp       when it was sent                      the newest stamp that has arrived (the echo)
    message     the message's number                  the stamp of the frame that it answers, or 0
    index       the segment's place in its message
    segments    how many the message has
    credit      all that the sender wants (RCCC)      all that has been granted

A message's first segment has the message's descriptor behind the header. An acknowledgement's payload is the
SACK bitmap, in which bit i stands for the PSN that is i above the first missing one.
"""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import Final

HEADER = struct.Struct("<BBIQQQHHQ")


class FrameKind(IntEnum):
    DATA = 0
    ACK = 1
    # Has no payload, and asks for an acknowledgement.
    PROBE = 2
    # A NACK, with the PSN and the stamp of a frame that a switch has trimmed.
    TRIMMED = 3


# Looking a member up on its class costs as much as two calls, so the path of every frame uses this name.
DATA: Final = FrameKind.DATA
_, ACK, PROBE, TRIMMED = FrameKind

# The flags are plain integers, since every frame tests some and each operation on an IntFlag is a call.
# Of data: acknowledge this frame at once.
ACK_FRAME = 1
# Of data: acknowledge at once when its message is whole.
ACK_MESSAGE = 2
# Of an acknowledgement: the ECN echo. In the answer to a path check, it says that the data is starved.
MARKED = 1
# Of an acknowledgement: go-back-N's NAK. The frame came after a gap, and was thrown away.
GAP = 2
# Of an acknowledgement: the frame had a full payload, so its RTT can be compared with the base RTT.
FULL = 4
# Of a probe that checks the path, and of its answer. See `liveness`.
PATH_CHECK = 8


def control_header(
    kind: FrameKind,
    source: int,
    *,
    flags: int = 0,
    psn: int = 0,
    stamp: int = 0,
    answered: int = 0,
    credit: int = 0,
) -> bytes:
    """The header of any frame but data."""
    return HEADER.pack(kind, flags, source, psn, stamp, answered, 0, 0, credit)
