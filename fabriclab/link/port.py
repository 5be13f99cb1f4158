"""One end of a cable."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from heapq import heappush
from typing import Any, Protocol

from msgspec.structs import replace

from fabriclab.core.events import Channel
from fabriclab.core.units import NEVER, wire_time
from fabriclab.link.fec import frame_loss
from fabriclab.link.flits import FlitPacker
from fabriclab.link.flow_control import RxFlowControl
from fabriclab.link.impairments import Impairments
from fabriclab.model.counters import Counters
from fabriclab.model.device import Context
from fabriclab.model.frames import Frame, LinkSignal
from fabriclab.model.management import DropFrame, LinkCommand, SetFarEnd, SetLink
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import LinkSettings, PortPlan

# Below what a random draw can tell from 0.
_NEGLIGIBLE = 1e-20
_DIGEST_MODULUS = 2**61 - 1
_DIGEST_MULTIPLIER = 1_000_000_007


class Scheduler(Protocol):
    """Where a port gets its next frame when the wire is free."""

    def pull(self, held_back: int = 0) -> Frame | None:
        """`held_back` has a bit for each class that may not send."""

    def pending(self) -> bool: ...


class _Void:
    """Where a cable leads while the device at its far end is dead."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def post(self, time: int, item: Frame) -> None:
        self._counters.lost += item.count


class Port:
    """Every frame passes through `_transmit` and `_arrive`, so those two call as little as they can."""

    _next_frame: Callable[[], Frame | None]
    _has_more: Callable[[], bool]
    _last_size: int
    _last_duration: int

    def __init__(
        self, context: Context, index: int, plan: PortPlan, deliver: Callable[[Frame, int], None]
    ) -> None:
        self.channel = plan.channel
        # By class, if the incoming direction is lossless.
        self.ingresses: list[RxFlowControl] = []
        # Folds the time and CRC of every arrival; the CRC stands for the header and payload.
        self.digest = 0
        self.reading = PortReading(plan.channel)
        self._bytes_when_configured = 0
        self._context = context
        self._queue = context.queue
        self._counters = context.counters
        self._index = index
        self._plan = plan
        self._deliver = deliver
        self._cable = context.runtime.connect(plan.channel, self._arrive)
        self._outlet: Channel = self._cable
        self._order = context.timer_order()
        self._free_at = 0
        self._will_wake = False
        self._impairments: Impairments | None = None
        self._packing: FlitPacker | None = None
        # When the incoming direction was down, as [start, end], oldest first.
        self._outages: list[list[int]] = []
        self._disturbed_until = 0
        self._configure(plan.settings)

    @property
    def is_lit(self) -> bool:
        """Whether the incoming direction is up. A port cannot see the other."""
        return self._disturbed_until != NEVER

    def kick(self) -> None:
        """Tells the port that its scheduler may have a frame."""
        if self._will_wake:
            return
        if self._queue.now < self._free_at:
            self._will_wake = True
            heappush(self._queue.heap, (self._free_at, self._order, self._transmit, None))
        else:
            self._transmit(None)

    @property
    def rate(self) -> int:
        return self._settings.rate

    def feed_from(self, scheduler: Scheduler) -> None:
        self._next_frame = scheduler.pull
        self._has_more = scheduler.pending

    def tap(self, listener: Callable[[int, int, Frame | LinkSignal], None]) -> None:
        """After `feed_from`. It hears the time, the channel, and whatever starts on the wire."""
        untapped = self._next_frame

        def tapped() -> Frame | None:
            if frame := untapped():
                listener(max(self._queue.now, self._free_at), self.channel, frame)
            return frame

        self._next_frame = tapped

    def _transmit(self, _: None) -> None:
        # Taking a frame from its queue may set off things that kick this very port.
        self._will_wake = True
        frame = self._next_frame()
        if frame is None:
            self._will_wake = False
            return
        size = frame.size
        counters = self._counters
        frame.sent = now = self._queue.now
        start = now if now > self._free_at else self._free_at
        if self._packing:
            self._free_at, arrival = self._packing.place(frame, start, self._settings, self._flight)
        else:
            if size != self._last_size:
                self._last_size = size
                self._last_duration = wire_time(size, self._settings.rate)
            self._free_at = done = start + self._last_duration
            counters.wire_bytes += size
            self.reading.sent_bytes += size
            arrival = done + self._flight
        if frame.is_data:
            counters.frame_hops += frame.count
        if self._impairments is None:
            self._outlet.post(arrival, frame)
        else:
            self._impairments.carry(frame, arrival, self._settings)
        if self._has_more():
            heappush(self._queue.heap, (self._free_at, self._order, self._transmit, None))
        else:
            self._will_wake = False

    def _arrive(self, frame: Any) -> None:
        if frame.sent < self._disturbed_until and self._met_outage(frame):
            self._counters.lost += frame.count
            return
        self.digest = (
            self.digest * _DIGEST_MULTIPLIER + (self._queue.now << 32) + frame.crc
        ) % _DIGEST_MODULUS
        self._deliver(frame, self._index)

    def _met_outage(self, frame: Frame | LinkSignal) -> bool:
        off_the_wire = self._queue.now - self._plan.near_latency
        for start, end in reversed(self._outages):
            if start <= off_the_wire:
                return end > frame.sent
        return False

    def obey(self, command: LinkCommand) -> None:
        if isinstance(command, SetLink):
            self._configure(command.settings)
            self._context.info("link changed", link=self._plan.name)
        elif isinstance(command, DropFrame):
            self._impaired().drop(command.nth, command.fault)
        elif isinstance(command, SetFarEnd):
            self._outlet = self._cable if command.present else _Void(self._counters)
            if self._impairments:
                self._impairments.channel = self._outlet
        elif command.up != self.is_lit:
            self._set_up(command.up)

    def read(self) -> PortReading:
        self._note_speed()
        ongoing = 0 if self.is_lit else self._queue.now - self._outages[-1][0]
        return replace(self.reading, is_dark=not self.is_lit, dark_time=self.reading.dark_time + ongoing)

    def _note_speed(self) -> None:
        reading = self.reading
        if reading.sent_bytes > self._bytes_when_configured:
            reading.least_rate = min(reading.least_rate or reading.rate, reading.rate)
            reading.most_delay = max(reading.most_delay, reading.delay)

    def _configure(self, link: LinkSettings) -> None:
        self._note_speed()
        self._bytes_when_configured = self.reading.sent_bytes
        self.reading.rate = link.rate
        self.reading.delay = link.flight + link.jitter // 2
        self._settings = link if link.efficiency == 1 else replace(link, rate=link.usable_rate)
        self._flight = link.flight + self._plan.far_latency
        self._last_size = self._last_duration = 0
        if self._packing is None and (link.flit or self._context.fabric.transport.burst > 1):
            self._packing = FlitPacker(self._context, self._plan.far_address, self.reading)
        errs = link.ber and frame_loss(link.fec, link.ber, self._context.fabric.transport.mtu) > _NEGLIGIBLE
        if link.jitter or link.loss or link.corrupt or link.duplicate or link.reorder or errs:
            self._impaired()

    def _impaired(self) -> Impairments:
        if self._impairments is None:
            self._impairments = Impairments(self._context, self._plan.name, self._outlet, self.reading)
        return self._impairments

    def _set_up(self, up: bool) -> None:
        now = self._queue.now
        outages = self._outages
        self._context.info("link up" if up else "link down", port=self._plan.name)
        if up:
            self.reading.dark_time += now - outages[-1][0]
            outages[-1][1] = self._disturbed_until = now
            return
        # An outage stops mattering once a later one has cleared the device's pipeline.
        while len(outages) > 1 and outages[1][0] <= now - self._plan.near_latency:
            del outages[0]
        self.reading.outages += 1
        outages.append([now, NEVER])
        self._disturbed_until = NEVER


def route_command(ports: Iterable[Port], command: LinkCommand) -> None:
    """Hands a link command to the port that sends or receives on its channel."""
    next(port for port in ports if port.channel >> 1 == command.channel >> 1).obey(command)
