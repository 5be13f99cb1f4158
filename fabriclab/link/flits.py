"""When a frame leaves and arrives, on a cable that packs frames into flits, or carries them in bursts."""

from __future__ import annotations

from fabriclab.core.units import wire_time
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import LinkSettings


class FlitPacker:
    def __init__(self, context: NetworkContext, far_address: int, reading: PortReading) -> None:
        self._reading = reading
        self._counters = context.counters
        self._far_address = far_address
        self._far_is_switch = context.fabric.is_switch(far_address)
        self._last_arrival = 0

    def place(self, frame: Frame, start: int, link: LinkSettings, flight: int) -> tuple[int, int]:
        """When the wire is free again, and when the far end hears of the frame."""
        if link.flit:
            flit_payload = link.flit - link.flit_overhead
            flit_time = wire_time(link.flit, link.rate)
            duration = -(-frame.size * flit_time // flit_payload)
            wire_bytes = round(frame.size * link.flit / flit_payload)
        else:
            flit_time = 1
            duration = wire_time(frame.size, link.rate)
            wire_bytes = frame.size
        self._counters.wire_bytes += wire_bytes
        self._reading.sent_bytes += wire_bytes
        end = start + duration
        if frame.count > 1:
            # A switch starts on a burst after its first frame, but cannot end it before its last has come.
            frame_time = duration // frame.count
            end = max(end, frame.tail + frame_time)
            frame.tail = end + flight
            if self._far_is_switch and frame.dst != self._far_address:
                end = start + frame_time
        # Flits leave on a steady beat, and a frame arrives with its last flit. A cable keeps frames in order.
        end_of_flit = end + (-end % flit_time)
        self._last_arrival = max(self._last_arrival, end_of_flit + flight)
        return start + duration, self._last_arrival
