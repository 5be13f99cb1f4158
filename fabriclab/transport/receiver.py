"""The receiving half of a connection: it drops duplicates, and acknowledges with a SACK bitmap."""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.core.payload import Payload
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import (
    CONTROL_CLASS,
    NO_BYTES,
    TELEMETRY_BYTES_PER_HOP,
    Frame,
    HopRecord,
    control_frame,
)
from fabriclab.model.settings import TransportSettings
from fabriclab.transport.congestion.rccc import CreditAccount
from fabriclab.transport.header import FULL, GAP, MARKED, PATH_CHECK, FrameKind, control_header
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.reassembly import Reassembly
from fabriclab.transport.scheduler import PortScheduler

_FRAMES_PER_ACK = 8
_FRAMES_PER_ACK_UNDER_CONTROL = 4
_LEAST_ACKS_PER_WINDOW = 4


class ReceiverTotals(NamedTuple):
    """All that must be kept of an idle receiver, to know a late duplicate and to carry on."""

    segments: int
    messages: int
    newest_stamp: int
    credit: int


def frames_per_ack(settings: TransportSettings) -> int:
    """How many frames one acknowledgement may answer. Each frame's telemetry needs its own."""
    if settings.telemetry:
        return 1
    most = _FRAMES_PER_ACK_UNDER_CONTROL if settings.has_controller else _FRAMES_PER_ACK
    return max(1, min(most, settings.window_at(0) // _LEAST_ACKS_PER_WINDOW))


class Receiver:
    def __init__(
        self, context: NetworkContext, peer: int, *, queue_pair: int, epoch: int, scheduler: PortScheduler
    ) -> None:
        settings = connection_settings(context, peer)
        self.reassembly = Reassembly()
        self.messages_completed = 0
        self.account = CreditAccount(self.acknowledge)
        self._context = context
        self._clock = context.queue
        self._peer = peer
        self._queue_pair = queue_pair
        self._epoch = epoch
        self._settings = settings
        # Acknowledgements leave by the port, and with the entropy, that last brought something.
        self._scheduler = scheduler
        self._entropy = 0
        self._first_missing = 0
        # Bit i is set when the PSN `_first_missing + i` has arrived.
        self._sack = 0
        self._newest_stamp = 0
        # Under go-back-N: the missing PSN for which the latest NAK was sent.
        self._nak_psn = -1
        self._frames_per_ack = frames_per_ack(settings)
        self._unacknowledged_frames = 0
        # For a delayed acknowledgement: FULL if the last frame was, and its stamp less its time of arrival.
        self._full_flag = 0
        self._stamp_offset = 0
        self._ack_delay = settings.rtt_ps
        self._ack_timer = context.timer(self._send_delayed_ack)

    @property
    def segments_received(self) -> int:
        return self._first_missing + self._sack.bit_count()

    @property
    def is_idle(self) -> bool:
        """Whether it misses no frame that it knows of, and owes neither an acknowledgement nor credit."""
        owes_credit = self.account.granted < self.account.wanted
        return not (self._sack or self.reassembly or self._unacknowledged_frames or owes_credit)

    def totals(self) -> ReceiverTotals:
        return ReceiverTotals(
            segments=self._first_missing,
            messages=self.messages_completed,
            newest_stamp=self._newest_stamp,
            credit=self.account.granted,
        )

    def resume(self, totals: ReceiverTotals) -> None:
        self._first_missing = totals.segments
        self.messages_completed = totals.messages
        self._newest_stamp = totals.newest_stamp
        self.account.wanted = totals.credit
        self.account.granted = totals.credit

    def keep_to(self, schedulers: list[PortScheduler]) -> None:
        """Grants of credit are sent unasked, and would otherwise still leave by a port that is drained."""
        if schedulers and self._scheduler not in schedulers:
            self._scheduler = schedulers[0]

    def accepts(self, frame: Frame, psn: int, stamp: int, scheduler: PortScheduler) -> bool:
        """Whether this frame of data is to be delivered. If so, the caller calls `acknowledge_data`."""
        self._scheduler = scheduler
        self._entropy = frame.entropy
        if stamp > self._newest_stamp:
            self._newest_stamp = stamp
        if self._settings.go_back_n and self.refuses(frame, psn, stamp):
            return False
        if self.is_new(psn):
            return True
        self._context.counters.duplicate_drops += frame.count
        self.acknowledge()
        return False

    def refuses(self, frame: Frame, psn: int, stamp: int) -> bool:
        """Under go-back-N, whether this frame follows a gap. The sender gets one NAK for each gap."""
        if psn <= self._first_missing:
            return False
        # A refused frame's mark is echoed all the same. Otherwise the controller would hear nothing of the
        # very congestion that made the gap.
        flags = MARKED if frame.marked else 0
        if self._nak_psn != self._first_missing:
            self._nak_psn = self._first_missing
            flags |= GAP
        if flags:
            self.acknowledge(flags, stamp, frame.hops)
        return True

    def is_new(self, psn: int) -> bool:
        """Notes a PSN's arrival, and says whether it is the first."""
        offset = psn - self._first_missing
        if offset == 0 and not self._sack:
            self._first_missing += 1
            return True
        if offset < 0 or self._sack & (1 << offset):
            return False
        sack = self._sack | (1 << offset)
        lowest_clear_bit = ~sack & (sack + 1)
        in_order = lowest_clear_bit.bit_length() - 1
        self._first_missing += in_order
        self._sack = sack >> in_order
        return True

    def acknowledge_data(self, frame: Frame, stamp: int, at_once: bool) -> None:
        """Acknowledges a new frame now, or within one base RTT together with those that follow it."""
        now = self._clock.now
        self._unacknowledged_frames += frame.count
        self._full_flag = FULL if len(frame.payload) == self._settings.mtu else 0
        self._stamp_offset = stamp - now
        if at_once or frame.marked or self._unacknowledged_frames >= self._frames_per_ack:
            echo = MARKED if frame.marked else 0
            # A stamp of 0 would say that no frame is answered.
            self.acknowledge(self._full_flag | echo, stamp or 1, frame.hops)
        elif self._unacknowledged_frames == frame.count:
            self._ack_timer.set(now + self._ack_delay)

    def _send_delayed_ack(self) -> None:
        """The stamp is moved on by the time for which it was held, since that is no part of the RTT."""
        self.acknowledge(self._full_flag, self._clock.now + self._stamp_offset)

    def acknowledge(
        self, flags: int = 0, answered: int = 0, hops: tuple[HopRecord, ...] | None = None
    ) -> None:
        self._unacknowledged_frames = 0
        self._ack_timer.clear()
        header = control_header(
            FrameKind.ACK,
            self._context.address,
            flags=flags,
            psn=self._first_missing,
            stamp=self._newest_stamp,
            answered=answered,
            credit=self.account.granted,
        )
        sack = NO_BYTES
        if self._sack:
            sack = memoryview(self._sack.to_bytes((self._sack.bit_length() + 7) // 8))
        self._reply(self._scheduler, header, sack, hops)

    def on_probe(self, frame: Frame, stamp: int, scheduler: PortScheduler) -> None:
        self._scheduler = scheduler
        self._entropy = frame.entropy
        self._newest_stamp = max(self._newest_stamp, stamp)
        self.acknowledge()

    def on_path_check(self, frame: Frame, scheduler: PortScheduler) -> None:
        """The answer says nothing of the data, which a path check has overtaken."""
        self._entropy = frame.entropy
        echo = MARKED if frame.marked else 0
        self._reply(scheduler, control_header(FrameKind.ACK, self._context.address, flags=PATH_CHECK | echo))

    def on_trimmed(self, frame: Frame, psn: int, stamp: int, scheduler: PortScheduler) -> None:
        """A trimmed frame has jumped the queues, so its stamp must not become the echo."""
        self._scheduler = scheduler
        self._entropy = frame.entropy
        self._reply(scheduler, control_header(FrameKind.TRIMMED, self._context.address, psn=psn, stamp=stamp))

    def _reply(
        self,
        scheduler: PortScheduler,
        header: bytes,
        payload: Payload = NO_BYTES,
        hops: tuple[HopRecord, ...] | None = None,
    ) -> None:
        frame = control_frame(
            src=self._context.address,
            dst=self._peer,
            traffic_class=CONTROL_CLASS,
            size=self._settings.header + len(payload),
            entropy=self._entropy,
            epoch=self._epoch,
            queue_pair=self._queue_pair,
            header=header,
            payload=payload,
        )
        if hops:
            frame.hops = hops
            frame.size += TELEMETRY_BYTES_PER_HOP * len(hops)
        frame.messages_completed = self.messages_completed
        scheduler.send_control(frame)

    def close(self) -> None:
        self._ack_timer.clear()
