"""The transport's header, which the CRC covers together with the payload."""

from __future__ import annotations

import struct
from enum import IntEnum

# kind, flags, source, sequence number, time stamp, message number, frame index, frames in the message, and
# the credit that the sender wants in all. The first frame of a message has its descriptor behind these.
#
# In an acknowledgement the sequence number is the first one missing, the stamp is the newest seen, the
# message number is the stamp of the frame that it answers, the credit is what has been granted, and the
# payload is a bitmap of the rest. A TRIMMED names the sequence number and stamp of a frame that was cut.
HEADER = struct.Struct("<BBIQQQHHQ")


class FrameKind(IntEnum):
    DATA = 0
    ACK = 1
    PROBE = 2
    TRIMMED = 3


DATA, ACK, PROBE, TRIMMED = FrameKind

# Flags of data: acknowledge this frame at once; acknowledge at once when its message is whole.
ACK_FRAME = 1
ACK_MESSAGE = 2
# Flags of an acknowledgement: the frame was marked; it came after a gap, and was thrown away; it was full.
MARKED = 1
GAP = 2
FULL = 4
# The flag of a probe that checks the path, and of its answer. That answer is MARKED if the data is starved.
PATH_CHECK = 8
