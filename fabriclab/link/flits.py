"""When a frame leaves and arrives, on a cable that packs frames into flits, or carries them in bursts."""

from __future__ import annotations

from fabriclab.core.units import wire_time
from fabriclab.model.device import Context
from fabriclab.model.frames import Frame
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import LinkSettings


class FlitPacker:
    def __init__(self, context: Context, far_address: int, reading: PortReading) -> None:
        self._reading = reading
        self._counters = context.counters
        self._far_address = far_address
        self._far_forwards = far_address >= context.fabric.xpus
        self._last_arrival = 0

    def place(self, frame: Frame, start: int, link: LinkSettings, flight: int) -> tuple[int, int]:
        """When the wire is free again, and when the far end hears of the frame."""
        size = frame.size
        beat = 1
        if link.flit:
            room = link.flit - link.flit_overhead
            beat = wire_time(link.flit, link.rate)
            duration = -(-size * beat // room)
            size = round(size * link.flit / room)
        else:
            duration = wire_time(size, link.rate)
        self._counters.wire_bytes += size
        self._reading.sent_bytes += size
        end = start + duration
        if frame.count > 1:
            # A switch starts on a burst after its first frame, but cannot end it before its last has come.
            one = duration // frame.count
            end = max(end, frame.tail + one)
            frame.tail = end + flight
            if self._far_forwards and frame.dst != self._far_address:
                end = start + one
        # Flits leave on a steady beat, and a frame arrives with its last. A cable keeps them in order.
        self._last_arrival = max(self._last_arrival, end + -end % beat + flight)
        return start + duration, self._last_arrival
