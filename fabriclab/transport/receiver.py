"""The receiving half of a connection: duplicate suppression, reassembly, acknowledgements."""

from __future__ import annotations

from fabriclab.model.device import Context
from fabriclab.model.frames import (
    CONTROL_CLASS,
    NO_BYTES,
    TELEMETRY_BYTES_PER_HOP,
    Frame,
    HopRecord,
    checksum,
)
from fabriclab.transport.congestion.rccc import CreditAccount
from fabriclab.transport.header import ACK, FULL, GAP, HEADER, MARKED, PATH_CHECK, TRIMMED
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.reassembly import Reassembly
from fabriclab.transport.scheduler import PortScheduler

_FRAMES_PER_ACK = 8
_FRAMES_PER_ACK_UNDER_CONTROL = 4


class Receiver:
    def __init__(self, context: Context, peer: int, epoch: int, port: PortScheduler) -> None:
        self._context = context
        self._epoch = epoch
        self._settings = settings = connection_settings(context, peer)
        self.in_order_only = settings.go_back_n
        self._peer = peer
        # Acknowledgements leave by the port, and with the entropy, that last brought something.
        self._entropy = 0
        self._port = port
        self._first_missing = 0
        # Bit i is set when `_first_missing + i` has arrived.
        self._bitmap = 0
        self._newest_stamp = 0
        self._unreported = 0
        self._gap_told = -1
        most = _FRAMES_PER_ACK_UNDER_CONTROL if settings.has_controller else _FRAMES_PER_ACK
        self._frames_per_ack = 1 if settings.telemetry else max(1, min(most, settings.window_at(0) // 4))
        # Of the last frame: whether it was full, and its stamp less the time of its arrival.
        self._is_full = False
        self._stamp_offset = 0
        self._timer = context.timer(self._acknowledge_late)
        self.reassembly = Reassembly()
        self.messages_completed = 0
        self.account = CreditAccount(self.acknowledge)

    @property
    def frames(self) -> int:
        return self._first_missing + self._bitmap.bit_count()

    def heard(self, stamp: int, port: PortScheduler, entropy: int) -> None:
        self._port = port
        self._entropy = entropy
        if stamp > self._newest_stamp:
            self._newest_stamp = stamp

    def refuses(self, frame: Frame, psn: int, stamp: int) -> bool:
        """Under go-back-N, whether this frame follows a gap. The sender is told of each gap once."""
        if psn <= self._first_missing:
            return False
        flags = MARKED if frame.marked else 0
        if self._gap_told != self._first_missing:
            self._gap_told = self._first_missing
            flags |= GAP
        # What a refused frame met on its way counts all the same, or a controller would hear nothing
        # of the very congestion that made the gap.
        if flags:
            self.acknowledge(flags, stamp, frame.hops)
        return True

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

    def acknowledge_data(self, frame: Frame, stamp: int, at_once: bool) -> None:
        now = self._context.queue.now
        self._unreported += frame.count
        self._is_full = len(frame.payload) == self._settings.mtu
        self._stamp_offset = stamp - now
        if at_once or frame.marked or self._unreported >= self._frames_per_ack:
            self.acknowledge(FULL * self._is_full | MARKED * frame.marked, stamp or 1, frame.hops)
        elif self._unreported == frame.count:
            self._timer.set(now + self._settings.rtt_ps)

    def _acknowledge_late(self) -> None:
        """The stamp moves on by the time that it was held, which is no part of the round trip."""
        self.acknowledge(FULL * self._is_full, self._context.queue.now + self._stamp_offset)

    def acknowledge(
        self, flags: int = 0, answering: int = 0, hops: tuple[HopRecord, ...] | None = None
    ) -> None:
        self._unreported = 0
        self._timer.clear()
        fields = self._first_missing, self._newest_stamp, answering, 0, 0, self.account.granted
        bitmap = memoryview(self._bitmap.to_bytes((self._bitmap.bit_length() + 7) // 8))
        self._reply(self._port, HEADER.pack(ACK, flags, self._context.address, *fields), bitmap, hops)

    def answer_check(self, frame: Frame, port: PortScheduler) -> None:
        """The answer says nothing of the data, which a path check has overtaken."""
        flags = PATH_CHECK | MARKED if frame.marked else PATH_CHECK
        self._entropy = frame.entropy
        self._reply(port, HEADER.pack(ACK, flags, self._context.address, 0, 0, 0, 0, 0, 0), NO_BYTES, None)

    def report_trimmed(self, psn: int, stamp: int, port: PortScheduler) -> None:
        self._reply(
            port, HEADER.pack(TRIMMED, 0, self._context.address, psn, stamp, 0, 0, 0, 0), NO_BYTES, None
        )

    def _reply(
        self, port: PortScheduler, header: bytes, payload: memoryview, hops: tuple[HopRecord, ...] | None
    ) -> None:
        size = self._settings.header + len(payload)
        crc = checksum(header, payload)
        frame = Frame(
            self._context.address,
            self._peer,
            CONTROL_CLASS,
            False,
            size,
            self._entropy,
            self._epoch,
            header,
            payload,
            crc,
        )
        if hops:
            frame.hops = hops
            frame.size = size + TELEMETRY_BYTES_PER_HOP * len(hops)
        frame.messages_completed = self.messages_completed
        port.acks.append(frame)
        port.kick()

    def close(self) -> None:
        self._timer.clear()
