"""The queues in front of one switch port: dropping, trimming, marking and telemetry."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from fabriclab.core.units import SECOND
from fabriclab.link.flow_control import RxFlowControl
from fabriclab.link.port import Port
from fabriclab.model.device import Context
from fabriclab.model.frames import (
    CONTROL_CLASS,
    DATA_CLASS,
    NO_BYTES,
    TELEMETRY_BYTES_PER_HOP,
    Frame,
    HopRecord,
    checksum,
)
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import SwitchSettings
from fabriclab.transport.scheduler import PortScheduler

_CONTROL_BIT = 1 << CONTROL_CLASS
# In full frames' worth of bytes.
_CONTROL_FRAMES_IN_A_ROW = 4
# A frame, when it was queued, and what it is charged to if it came over a lossless link.
_Entry = tuple[Frame, int, RxFlowControl | None]


class Egress(PortScheduler):
    """A queue for each class. In each, forwarded frames take turns with the engine's."""

    def __init__(
        self,
        context: Context,
        settings: SwitchSettings,
        port: Port,
        ecn: tuple[int, ...],
        draw: Callable[[], float],
    ) -> None:
        classes = context.fabric.classes * context.fabric.lanes
        super().__init__(classes, port.kick)
        self.queued_bytes = [0] * (1 + len(classes))
        self._clock = context.queue
        self._counters = context.counters
        self._header = context.fabric.transport.header
        self._settings = settings
        self._buffer = settings.buffer
        self._ecn = ecn
        self._port = port
        self._reading = port.reading
        self._draw = draw
        self._queues: list[deque[_Entry]] = [deque() for _ in self.queued_bytes]
        self._frames = self._sent_bytes = self._recent_peak = 0
        self._engines_turn = False
        # The bytes of the control class that have left in a row, and `_sent_bytes` after the last of them.
        self._control_run = 0
        self._control_run_end = 0
        self._longest_control_run = _CONTROL_FRAMES_IN_A_ROW * context.fabric.transport.full_frame

    def admit(self, frame: Frame, ingress: RxFlowControl | None) -> bool:
        """False if it was dropped. A lossless port is limited by its own frames, not by the queue."""
        number = frame.traffic_class
        queued = self.queued_bytes[number]
        total = queued + frame.size
        # An empty queue takes any frame, also one that telemetry has made larger than the buffer.
        if ingress.hold(frame.size) if ingress else total <= self._buffer or not queued:
            self._counters.queue_bytes_met += queued
            self.queued_bytes[number] = total
            if total > self._recent_peak:
                self._recent_peak = total
            self._queues[number].append((frame, self._clock.now, ingress))
            self._frames += 1
            return True
        if not (self._settings.trim and frame.is_data) or ingress:
            self._reading.dropped += frame.count
            return False
        return self.admit(self._trimmed(self._victim(frame)), None)

    def _victim(self, frame: Frame) -> Frame:
        """Half the time the last in the queue, or senders in step would always be spared, or always hit."""
        queue = self._queues[frame.traffic_class]
        last, _, charged = queue[-1] if queue else (frame, 0, None)
        if last is frame or charged or last.size != frame.size or not last.is_data or self._draw() < 0.5:
            return frame
        queue[-1] = (frame, self._clock.now, None)
        return last

    def _trimmed(self, frame: Frame) -> Frame:
        self._counters.trimmed += frame.count
        self._reading.trimmed += frame.count
        # The CRC is made anew only for a frame that was whole, so that damage is not signed off.
        if checksum(frame.header, frame.payload) == frame.crc:
            frame.crc = checksum(frame.header, NO_BYTES)
        frame.payload = NO_BYTES
        frame.size = self._header
        frame.count = 1
        frame.hops = None
        frame.traffic_class = CONTROL_CLASS
        frame.is_data = False
        frame.trimmed = True
        return frame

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

    def pending(self) -> bool:
        return self._frames > 0 or PortScheduler.pending(self)

    def pull(self, held_back: int = 0) -> Frame | None:
        frame: Frame | None
        if self._queues[CONTROL_CLASS] and not held_back & _CONTROL_BIT:
            frame = self._take_control(held_back)
        elif self.acks and not held_back & _CONTROL_BIT:
            frame = self.acks.popleft()
        elif self._only and not held_back:
            frame = self._pull_class(DATA_CLASS)
        else:
            frame = self._pull_in_turn(held_back)
        if frame:
            self._sent_bytes += frame.size
        return frame

    def _take_control(self, held_back: int) -> Frame:
        """As in NDP, data keeps a share of the wire, or trimmed headers alone could fill it for ever."""
        if self._sent_bytes != self._control_run_end:
            self._control_run = 0
        is_datas_turn = self._control_run >= self._longest_control_run
        if is_datas_turn and (data := self._pull_in_turn(held_back)):
            return data
        frame = self._take(CONTROL_CLASS)[0]
        self._control_run += frame.size
        self._control_run_end = self._sent_bytes + frame.size
        return frame

    def _pull_class(self, number: int) -> Frame | None:
        lane = self.by_class[number]
        if lane.ready or lane.repairs:
            self._engines_turn = not (self._engines_turn and self._queues[number])
            if self._engines_turn and (own := lane.pull()):
                return own
        if not self._queues[number]:
            return None
        frame, since, _ = self._take(number)
        if self._ecn and frame.is_data and self.queued_bytes[number] > self._ecn[0]:
            self._mark(frame, self.queued_bytes[number], *self._ecn)
        if frame.hops is not None:
            port = self._port
            now = self._clock.now
            record = HopRecord(
                port.channel,
                now / SECOND,
                port.rate,
                self._sent_bytes,
                self.queued_bytes[number],
                (now - since) / SECOND,
            )
            frame.hops += (record,)
            frame.size += TELEMETRY_BYTES_PER_HOP
        return frame

    def _mark(self, frame: Frame, queued: int, least: int, most: int) -> None:
        if queued > most or self._draw() * (most - least) < self._settings.ecn_probability * (queued - least):
            self._counters.marked += not frame.marked
            self._reading.marked += 1
            frame.marked = True

    def _take(self, number: int) -> _Entry:
        frame, _, ingress = entry = self._queues[number].popleft()
        self._frames -= 1
        self.queued_bytes[number] -= frame.size
        if ingress:
            ingress.release(frame.size)
        return entry

    def _has_waiting(self, number: int) -> bool:
        return bool(self._queues[number]) or super()._has_waiting(number)
