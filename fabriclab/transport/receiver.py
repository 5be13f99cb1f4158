"""The receiving half of a connection: duplicate suppression, reassembly, acknowledgements."""

from __future__ import annotations

from fabriclab.core.device import Context
from fabriclab.core.frames import CONTROL_CLASS, Frame, checksum
from fabriclab.transport.header import ACK, HEADER
from fabriclab.transport.lane import Lane
from fabriclab.transport.reassembly import Reassembly

_FRAMES_PER_ACK = 8


class Receiver:
    def __init__(self, context: Context, peer: int, epoch: int, lane: Lane) -> None:
        self._context = context
        self._epoch = epoch
        self._settings = context.fabric.transport
        self._peer = peer
        # Acknowledgements leave by the port, and with the entropy, that last brought something.
        self._entropy = 0
        self._lane = lane
        self._first_missing = 0
        # Bit i is set when `_first_missing + i` has arrived.
        self._bitmap = 0
        self._newest_stamp = 0
        self._unreported = 0
        self._frames_per_ack = max(1, min(_FRAMES_PER_ACK, self._settings.window // 4))
        self._timer = context.timer(self.acknowledge)
        self.reassembly = Reassembly()

    def heard(self, stamp: int, lane: Lane, entropy: int) -> None:
        self._lane = lane
        self._entropy = entropy
        if stamp > self._newest_stamp:
            self._newest_stamp = stamp

    def is_new(self, psn: int) -> bool:
        """Notes a sequence number's arrival, and says whether it is the first."""
        offset = psn - self._first_missing
        if not offset and not self._bitmap:
            self._first_missing += 1
            return True
        if offset < 0 or self._bitmap >> offset & 1:
            return False
        bitmap = self._bitmap | 1 << offset
        whole = (~bitmap & bitmap + 1).bit_length() - 1
        self._first_missing += whole
        self._bitmap = bitmap >> whole
        return True

    def acknowledge_soon(self) -> None:
        self._unreported += 1
        if self._unreported >= self._frames_per_ack:
            self.acknowledge()
        elif self._unreported == 1:
            self._timer.set(self._context.queue.now + self._settings.round_trip)

    def acknowledge(self) -> None:
        self._unreported = 0
        self._timer.clear()
        settings = self._settings
        header = HEADER.pack(ACK, 0, self._context.address, self._first_missing, self._newest_stamp, 0, 0, 0)
        bitmap = memoryview(self._bitmap.to_bytes((self._bitmap.bit_length() + 7) // 8))
        size, crc = settings.header + len(bitmap), checksum(header, bitmap)
        self._lane.acks.append(
            Frame(self._peer, CONTROL_CLASS, False, size, self._entropy, self._epoch, header, bitmap, crc)
        )
        self._lane.kick()

    def close(self) -> None:
        self._timer.clear()
