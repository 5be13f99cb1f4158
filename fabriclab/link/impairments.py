"""What one direction of a cable does to frames: loss, corruption, duplication, jitter, reordering."""

from __future__ import annotations

from msgspec.structs import replace

from fabriclab.core.events import Channel
from fabriclab.core.payload import real_bytes
from fabriclab.core.rng import stream
from fabriclab.core.units import wire_time
from fabriclab.link.fec import frame_loss
from fabriclab.link.fec_counters import FecCounters
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.management import FaultFired
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import LinkSettings

# A reordered frame, or a duplicate, is late by up to the time of this many full frames.
_LATE_FRAMES = 8
_CRC_BYTES = 4


class Impairments:
    def __init__(
        self, context: NetworkContext, name: str, channel: Channel, reading: PortReading, fec: FecCounters
    ) -> None:
        self._fec = fec
        self.channel = channel
        self._reading = reading
        self._lost_in_a_row = 0
        self._context = context
        self._name = name
        self._draw = stream(context.fabric.seed, "link", name).random
        self._carried = 0
        # The faults that wait for a frame, by the value that `_carried` will have for it.
        self._drop_faults: dict[int, list[int]] = {}
        self._last_arrival = 0

    def drop(self, nth: int, fault: int) -> None:
        """Has the `nth` frame from now lost, on behalf of this fault."""
        self._drop_faults.setdefault(self._carried + nth, []).append(fault)

    def _loses(self, size: int, link: LinkSettings, frames: int = 1) -> bool:
        if link.loss and self._draw() < link.loss:
            return True
        if link.ber and self._draw() < frame_loss(link.fec, link.ber, size):
            self._fec.on_lost(size, frames)
            return True
        return False

    def loses_signal(self, size: int, link: LinkSettings) -> bool:
        """A signal between the cable's ends is also dropped if it is damaged."""
        return self._loses(size, link) or (bool(link.corrupt) and self._draw() < link.corrupt)

    def carry(self, frame: Frame, arrival: int, link: LinkSettings) -> None:
        context = self._context
        counters = self._context.counters
        draw = self._draw
        self._carried += 1
        faults = self._drop_faults.pop(self._carried, ())
        for fault in faults:
            context.runtime.report(FaultFired(context.queue.now, context.address, fault))
        if self._loses(frame.size // frame.count, link, frame.count) or faults:
            self._count_loss(frame)
            return
        self._lost_in_a_row = 0
        if link.corrupt and draw() < link.corrupt:
            counters.corrupted += frame.count
            self._reading.damaged += frame.count
            _flip_one_bit(frame, draw())
        if link.jitter:
            # Jitter alone keeps frames in order, as a cable does.
            arrival = max(arrival + int(draw() * link.jitter), self._last_arrival)
            self._last_arrival = arrival
        if link.duplicate and draw() < link.duplicate:
            counters.duplicated += frame.count
            self.channel.post(arrival + self._lateness(link), replace(frame))
        if link.reorder and draw() < link.reorder:
            counters.reordered += frame.count
            arrival += self._lateness(link)
        self.channel.post(arrival, frame)

    def _count_loss(self, frame: Frame) -> None:
        self._context.counters.lost += frame.count
        self._lost_in_a_row += 1
        self._reading.lost += frame.count
        self._reading.longest_gap = max(self._reading.longest_gap, self._lost_in_a_row)
        self._context.debug("frame lost", link=self._name, size=frame.size)

    def _lateness(self, link: LinkSettings) -> int:
        transport = self._context.network.transport
        frame_time = wire_time(transport.full_frame, link.rate)
        return frame_time + int(self._draw() * (_LATE_FRAMES - 1) * frame_time)


def _flip_one_bit(frame: Frame, place: float) -> None:
    """Flips a bit of the header, payload or CRC. That is done in a copy, since the sender keeps the bytes."""
    raw = bytearray(frame.header + real_bytes(frame.payload) + frame.crc.to_bytes(_CRC_BYTES))
    byte, bit = divmod(int(place * len(raw) * 8), 8)
    raw[byte] ^= 1 << bit
    payload_start = len(frame.header)
    frame.header = bytes(raw[:payload_start])
    frame.payload = memoryview(bytes(raw[payload_start:-_CRC_BYTES]))
    frame.crc = int.from_bytes(raw[-_CRC_BYTES:])
