"""The queues in front of one switch port: dropping, trimming, marking and telemetry."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from fabriclab.core.device import Context
from fabriclab.core.frames import CONTROL_CLASS, NO_BYTES, TELEMETRY_BYTES_PER_HOP, Frame, HopRecord, checksum
from fabriclab.core.settings import SwitchSettings
from fabriclab.core.units import SECOND
from fabriclab.link.flow_control import Ingress
from fabriclab.link.port import Port
from fabriclab.transport.lane import Lanes

# A frame, when it was queued, and what it is charged to if it came over a lossless link.
_Entry = tuple[Frame, int, Ingress | None]


class Egress(Lanes):
    """A queue for each class. In each, forwarded frames take turns with the engine's."""

    def __init__(
        self, context: Context, settings: SwitchSettings, port: Port, draw: Callable[[], float]
    ) -> None:
        classes = context.fabric.classes * context.fabric.lanes
        super().__init__(classes, port.kick)
        self.queued_bytes = [0] * (1 + len(classes))
        self._clock, self._counters = context.queue, context.counters
        self._header = context.fabric.transport.header
        self._settings = settings
        self._port = port
        self._draw = draw
        self._queues: list[deque[_Entry]] = [deque() for _ in self.queued_bytes]
        self._frames = self._sent_bytes = 0
        self._engines_turn = False

    def admit(self, frame: Frame, ingress: Ingress | None) -> bool:
        """False if it was dropped. A lossless port is limited by its own frames, not by the queue."""
        number, size = frame.traffic_class, frame.size
        # An empty queue takes any frame, also one that telemetry has made larger than the buffer.
        fits = self.queued_bytes[number] + size <= self._settings.buffer or not self.queued_bytes[number]
        if ingress.hold(size) if ingress else fits:
            self._counters.queue_bytes_met += self.queued_bytes[number]
            self.queued_bytes[number] += size
            self._queues[number].append((frame, self._clock.now, ingress))
            self._frames += 1
            return True
        if not (self._settings.trim and frame.is_data) or ingress:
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
        # The CRC is made anew only for a frame that was whole, so that damage is not signed off.
        if checksum(frame.header, frame.payload) == frame.crc:
            frame.crc = checksum(frame.header, NO_BYTES)
        frame.payload, frame.size, frame.hops = NO_BYTES, self._header, None
        frame.traffic_class, frame.is_data, frame.trimmed = CONTROL_CLASS, False, True
        return frame

    def pending(self) -> bool:
        return self._frames > 0 or super().pending()

    def pull(self, held_back: int = 0) -> Frame | None:
        has_control = self._queues[CONTROL_CLASS] and not held_back >> CONTROL_CLASS & 1
        frame = self._take(CONTROL_CLASS)[0] if has_control else super().pull(held_back)
        if frame:
            self._sent_bytes += frame.size
        return frame

    def _pull_class(self, number: int) -> Frame | None:
        if not self._queues[number]:
            return self.by_class[number].pull()
        self._engines_turn = not self._engines_turn
        if self._engines_turn and (own := self.by_class[number].pull()):
            return own
        frame, since, _ = self._take(number)
        if self._settings.ecn and frame.is_data and self.queued_bytes[number] > self._settings.ecn[0]:
            self._mark(frame, self.queued_bytes[number], *self._settings.ecn)
        if frame.hops is not None:
            port, now = self._port, self._clock.now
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
            frame.marked = True

    def _take(self, number: int) -> _Entry:
        frame, _, ingress = entry = self._queues[number].popleft()
        self._frames -= 1
        self.queued_bytes[number] -= frame.size
        if ingress:
            ingress.release(frame.size)
        return entry

    def drop_queue(self, traffic_class: int) -> None:
        super().drop_queue(traffic_class)
        while self._queues[traffic_class]:
            self._counters.congestion_drops += self._take(traffic_class)[0].count
