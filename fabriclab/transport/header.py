"""The transport's header, which the CRC covers together with the payload."""

from __future__ import annotations

import struct

# kind, flags, source, sequence number, time stamp, message number, frame index, frames in the message.
# The first frame of a message has its descriptor behind these. In an acknowledgement the sequence
# number is the first one missing, the stamp is the newest seen, and the payload is a bitmap of the rest.
HEADER = struct.Struct("<BBIQQQHH")

DATA, ACK, PROBE = range(3)

# Flags: acknowledge this frame at once; acknowledge at once when its message is whole.
ACK_FRAME = 1
ACK_MESSAGE = 2
