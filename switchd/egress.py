"""The queues in front of one switch port: tail drop, trimming, ECN marking and telemetry."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from fabriclab.core.units import NEVER, SECOND, wire_time
from fabriclab.link.flow_control import RxFlowControl
from fabriclab.link.port import Port
from fabriclab.model.channels import reverse_of
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import (
    CONTROL_BIT,
    CONTROL_CLASS,
    DATA_CLASS,
    NO_BYTES,
    TELEMETRY_BYTES_PER_HOP,
    Frame,
    HopRecord,
    checksum,
)
from fabriclab.model.readings import PortReading, Starvation
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.telemetry import Stamp
from fabriclab.switchd.starvation import StarvationGauge
from fabriclab.transport.scheduler import PortScheduler

# The control class may send this many full frames' worth of bytes before data gets a turn.
_CONTROL_FRAMES_IN_A_ROW = 4
_CHANCE_TO_TRIM_THE_ARRIVAL = 0.5

# A frame, when it was queued, and the ingress that it is charged to if it came over a lossless link. One is
# made for every frame, so it is a plain tuple.
QueueEntry = tuple[Frame, int, RxFlowControl | None]


class Egress(PortScheduler):
    """A queue for each class. In each, forwarded frames take turns with those of the switch's own engine."""

    def __init__(
        self,
        context: NetworkContext,
        settings: SwitchSettings,
        port: Port,
        *,
        ecn: tuple[int, ...],
        draw: Callable[[], float],
    ) -> None:
        """`ecn` is Kmin and Kmax, or empty for no marking."""
        classes = context.fabric.classes * context.network.lanes
        super().__init__(classes, port.kick)
        self.queued_bytes = [0] * (DATA_CLASS + len(classes))
        self._queues: list[deque[QueueEntry]] = [deque() for _ in self.queued_bytes]
        self._queued_frames = 0
        self._clock = context.queue
        self._counters = context.counters
        self._header_bytes = context.network.transport.header
        self._settings = settings
        # The bytes that each queue may hold.
        self._limit = settings.buffer
        self._ecn = ecn
        self._watched = context.fabric.watched
        self._port = port
        self._reading = port.reading
        self._draw = draw
        self._starvation: StarvationGauge | None = None
        if len({each.priority for each in classes}) > 1:
            self._starvation = StarvationGauge(port.channel, context.fabric.classes, context.network.lanes)
        self._sent_bytes = 0
        self._recent_peak = 0
        self._is_engines_turn = False
        # The bytes of the control class that have left in a row, and `_sent_bytes` after the last of them.
        self._control_run = 0
        self._control_run_end = 0
        self._longest_control_run = _CONTROL_FRAMES_IN_A_ROW * context.network.transport.full_frame

    def reconfigure(self, settings: SwitchSettings, ecn: tuple[int, ...]) -> None:
        """Frames that are queued already stay, even if they no longer fit."""
        self._settings = settings
        self._limit = settings.buffer
        self._ecn = ecn

    def admit(self, frame: Frame, ingress: RxFlowControl | None) -> bool:
        """False if the frame was dropped."""
        number = frame.traffic_class
        queued = self.queued_bytes[number]
        total = queued + frame.size
        if ingress:
            # A frame from a lossless link is limited by what its ingress holds, and not by this queue.
            if not ingress.hold(frame.size):
                return self._drop(frame)
        elif total > self._limit and queued:
            # An empty queue takes any frame, also one that telemetry has made larger than the buffer.
            needed = self._bytes_beside(queued) + frame.size
            self._reading.least_overflow = min(self._reading.least_overflow or needed, needed)
            if self._settings.trim and frame.is_data:
                return self.admit(self._trim(self._choose_victim(frame)), None)
            return self._drop(frame)
        self._counters.queue_bytes_met += queued
        self.queued_bytes[number] = total
        if total > self._recent_peak:
            self._recent_peak = total
        self._queues[number].append((frame, self._clock.now, ingress))
        self._queued_frames += 1
        return True

    def _bytes_beside(self, queued: int) -> int:
        """What is in the buffer that a frame must share, if its own queue holds `queued`."""
        return queued

    def _drop(self, frame: Frame) -> bool:
        self._reading.dropped += frame.count
        return False

    def _choose_victim(self, arrival: Frame) -> Frame:
        """The arriving frame or the queue's tail, at random. If it is the tail, the arrival takes its place.

        Always to trim the arrival would spare the senders that are in phase with the port.
        """
        queue = self._queues[arrival.traffic_class]
        tail, _, tails_ingress = queue[-1]
        can_swap = tail.is_data and tail.size == arrival.size and not tails_ingress
        if not can_swap or self._draw() < _CHANCE_TO_TRIM_THE_ARRIVAL:
            return arrival
        queue[-1] = (arrival, self._clock.now, None)
        return tail

    def _trim(self, frame: Frame) -> Frame:
        """Cuts a frame down to its header, which goes on in the control class."""
        self._counters.trimmed += frame.count
        self._reading.trimmed += frame.count
        # The CRC is made anew only for a frame that was whole, so that damage is not signed off.
        if checksum(frame.header, frame.payload) == frame.crc:
            frame.crc = checksum(frame.header, NO_BYTES)
        frame.payload = NO_BYTES
        frame.size = self._header_bytes
        frame.count = 1
        frame.hops = None
        frame.trail = None
        frame.traffic_class = CONTROL_CLASS
        frame.is_data = False
        frame.trimmed = True
        return frame

    def time_to_empty(self) -> int:
        """How long the wire needs for all that is queued or under way. A port with no light never empties."""
        if not self._port.is_up:
            return NEVER
        return self._port.busy_for() + wire_time(sum(self.queued_bytes), self._port.rate)

    def take_peak(self) -> int:
        """The fullest that a queue has been since the last call."""
        peak = self._recent_peak
        self._recent_peak = max(self.queued_bytes)
        self._reading.peak_queue = max(self._reading.peak_queue, peak)
        return peak

    def read(self) -> PortReading:
        reading = self._port.read()
        reading.queue_bytes = max(self.queued_bytes)
        reading.peak_queue = max(reading.peak_queue, self._recent_peak)
        return reading

    def starvations(self) -> list[Starvation]:
        return self._starvation.read() if self._starvation else []

    def pending(self) -> bool:
        # The base class is named, since `super()` would cost more on every frame.
        return self._queued_frames > 0 or PortScheduler.pending(self)

    def pull(self, held_back: int = 0) -> Frame | None:
        frame: Frame | None
        if self._queues[CONTROL_CLASS] and not held_back & CONTROL_BIT:
            frame = self._pull_forwarded_control(held_back)
        elif self._control and not held_back & CONTROL_BIT:
            frame = self._control.popleft()
        elif self._only_queue and not held_back:
            frame = self._pull_class(DATA_CLASS)
        else:
            frame = self._pull_in_turn(held_back)
            if frame and self._starvation:
                self._starvation.on_served(frame.traffic_class, self.queued_bytes, held_back, self._clock.now)
        if frame:
            self._sent_bytes += frame.size
        return frame

    def _pull_forwarded_control(self, held_back: int) -> Frame:
        """As in NDP, data keeps a share of the wire, or trimmed headers alone could fill it for ever."""
        if self._sent_bytes != self._control_run_end:
            self._control_run = 0
        if self._control_run >= self._longest_control_run:
            data = self._pull_in_turn(held_back)
            if data:
                return data
        frame, _, _ = self._dequeue(CONTROL_CLASS)
        self._control_run += frame.size
        self._control_run_end = self._sent_bytes + frame.size
        return frame

    def _pull_class(self, number: int) -> Frame | None:
        engines_queue = self.by_class[number]
        if engines_queue.ready or engines_queue.urgent:
            self._is_engines_turn = not self._is_engines_turn or not self._queues[number]
            if self._is_engines_turn and (own := engines_queue.pull()):
                return own
        if not self._queues[number]:
            return None
        frame, queued_at, _ = self._dequeue(number)
        if self._ecn and frame.is_data and self.queued_bytes[number] > self._ecn[0]:
            self._mark(frame, self.queued_bytes[number])
        if frame.hops is not None:
            frame.hops += (self._hop_record(number, queued_at),)
            frame.size += TELEMETRY_BYTES_PER_HOP
        if frame.trail:
            self._stamp_departure(frame)
        return frame

    def stamp_arrival(self, frame: Frame, ingress: Port) -> None:
        """Called for a watched frame just before `admit`."""
        assert frame.trail
        now = self._clock.now
        stamp = Stamp(
            channel=reverse_of(ingress.channel),
            arrived=now - ingress.near_latency,
            queued=now,
            left=now,
            queue_bytes=self.queued_bytes[frame.traffic_class],
        )
        frame.trail = replace(frame.trail, stamps=(*frame.trail.stamps, stamp))

    def _stamp_departure(self, frame: Frame) -> None:
        assert frame.trail and self._watched
        *earlier, own = frame.trail.stamps
        frame.trail = replace(frame.trail, stamps=(*earlier, replace(own, left=self._clock.now)))
        # Where the congestion controller has asked for a record, that one serves the operator too.
        if frame.hops is None:
            frame.size += self._watched.record_bytes * frame.count

    def _mark(self, frame: Frame, queued: int) -> None:
        """RED, by the queue behind the frame: the chance rises to Pmax from Kmin to Kmax, and is 1 above."""
        kmin, kmax = self._ecn
        pmax = self._settings.ecn_probability
        if queued > kmax or self._draw() * (kmax - kmin) < pmax * (queued - kmin):
            # The fabric counts a frame once, and each port counts its own marks.
            if not frame.marked:
                self._counters.marked += 1
            self._reading.marked += 1
            frame.marked = True

    def _hop_record(self, number: int, queued_at: int) -> HopRecord:
        now = self._clock.now
        return HopRecord(
            port=self._port.channel,
            time=now / SECOND,
            rate=self._port.rate,
            sent_bytes=self._sent_bytes,
            queue_bytes=self.queued_bytes[number],
            delay=(now - queued_at) / SECOND,
        )

    def _dequeue(self, number: int) -> QueueEntry:
        entry = self._queues[number].popleft()
        frame, _, ingress = entry
        self._queued_frames -= 1
        self.queued_bytes[number] -= frame.size
        if ingress:
            ingress.release(frame.size)
        return entry

    def _has_waiting(self, number: int) -> bool:
        return bool(self._queues[number]) or super()._has_waiting(number)
