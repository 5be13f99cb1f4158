"""One end of a cable: it puts frames on the wire one after the other, and takes in those that arrive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappush
from typing import Any, Protocol, assert_never

from msgspec.structs import replace

from fabriclab.core.events import Channel
from fabriclab.core.units import NEVER, wire_time
from fabriclab.link.fec import frame_loss
from fabriclab.link.fec_counters import FecCounters
from fabriclab.link.flits import FlitPacker
from fabriclab.link.flow_control import RxFlowControl
from fabriclab.link.impairments import Impairments
from fabriclab.link.mtu import MtuFilter
from fabriclab.model.channels import cable_of
from fabriclab.model.counters import Counters
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame, LinkSignal
from fabriclab.model.management import DropFrame, LinkCommand, SetFarEnd, SetLink, SetLinkUp, SetPipeline
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import LinkSettings, PortPlan

# A random draw cannot tell a smaller chance from 0.
_NEGLIGIBLE_LOSS = 1e-20
_DIGEST_MODULUS = 2**61 - 1
_DIGEST_MULTIPLIER = 1_000_000_007
_CRC_BITS = 32

# Hears the time, the channel, and whatever starts on the wire.
Listener = Callable[[int, int, Frame | LinkSignal], None]


class Scheduler(Protocol):
    """Where a port gets its next frame when the wire is free."""

    def pull(self, held_back: int = 0) -> Frame | None:
        """`held_back` has the `class_bit` of each class that may not send."""

    def pending(self) -> bool: ...


class _DeadEnd:
    """Where a cable leads while the device at its far end is dead."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def post(self, time: int, item: Frame) -> None:
        self._counters.lost += item.count


@dataclass(slots=True)
class _Outage:
    start: int
    end: int = NEVER


class Port:
    """Every frame passes through `kick`, `_transmit` and `_arrive`, so those call as little as they can."""

    _scheduler: Scheduler
    _next_frame: Callable[[], Frame | None]
    _has_more: Callable[[], bool]
    # The latest frame's size and its time on the wire. Most frames have the size of the one before.
    _last_size: int
    _last_duration: int

    def __init__(
        self, context: NetworkContext, index: int, plan: PortPlan, deliver: Callable[[Frame, int], None]
    ) -> None:
        self.channel = plan.channel
        # Whether the incoming direction is up. A port cannot see the state of the other.
        self.is_up = True
        # By class, if the incoming direction is lossless.
        self.rx_flow_controls: Sequence[RxFlowControl] = ()
        # Folds the time and the CRC of every arrival. The CRC stands for the header and the payload.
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
        # Whether `_transmit` is running or is due to run, so that a kick has nothing to add.
        self._will_transmit = False
        self._impairments: Impairments | None = None
        self._packer: FlitPacker | None = None
        self._listener: Listener | None = None
        # When the incoming direction was down, oldest first.
        self._outages: list[_Outage] = []
        self._last_outage_end = 0
        self._fec = FecCounters(context, plan.name, self.reading)
        # The pipelines of this device and of the far one. A fault can change a switch's.
        self.near_latency = plan.near_latency
        self._far_latency = plan.far_latency
        self._configure(plan.settings)
        self._tell_fec_counters()

    @property
    def rate(self) -> int:
        return self._settings.rate

    def busy_for(self) -> int:
        """How much longer the wire is taken."""
        return max(0, self._free_at - self._queue.now)

    def is_busy_at(self, now: int) -> bool:
        """Whether it has a frame to send, or one has yet to reach the far end."""
        return self._has_more() or now <= self._free_at + self._flight + self._settings.jitter

    def feed_from(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._connect_scheduler()

    def tap(self, listener: Listener) -> None:
        """Must be called after `feed_from`."""
        self._listener = listener
        self._connect_scheduler()

    def _connect_scheduler(self) -> None:
        """Puts between the scheduler and the wire only what is needed, so that other ports pay nothing."""
        mtu = self._settings.mtu
        if 0 < mtu < self._context.network.transport.mtu:
            self._draw_from(MtuFilter(self._context, self._scheduler, mtu, self.reading))
        else:
            self._draw_from(self._scheduler)
        if self._listener:
            self._tell_of_frames(self._listener)

    def _draw_from(self, source: Scheduler) -> None:
        self._next_frame = source.pull
        self._has_more = source.pending

    def _tell_of_frames(self, listener: Listener) -> None:
        untapped = self._next_frame

        def tapped() -> Frame | None:
            if frame := untapped():
                listener(max(self._queue.now, self._free_at), self.channel, frame)
            return frame

        self._next_frame = tapped

    def kick(self) -> None:
        """Tells the port that its scheduler may have a frame."""
        if self._will_transmit:
            return
        if self._queue.now < self._free_at:
            self._will_transmit = True
            heappush(self._queue.heap, (self._free_at, self._order, self._transmit, None))
        else:
            self._transmit(None)

    def _transmit(self, _: None) -> None:
        # Taking a frame from its queue may set off things that kick this very port.
        self._will_transmit = True
        frame = self._next_frame()
        if frame is None:
            self._will_transmit = False
            return
        now = self._queue.now
        frame.sent = now
        # A link signal may have taken the wire since this event was queued.
        start = now if now > self._free_at else self._free_at
        if self._packer:
            self._free_at, arrival = self._packer.place(frame, start, self._settings, self._flight)
        else:
            size = frame.size
            if size != self._last_size:
                self._last_size = size
                self._last_duration = wire_time(size, self._settings.rate)
            self._free_at = start + self._last_duration
            self._counters.wire_bytes += size
            self.reading.sent_bytes += size
            arrival = self._free_at + self._flight
        if frame.is_data:
            self._counters.frame_hops += frame.count
        if self._impairments is None:
            self._outlet.post(arrival, frame)
        else:
            self._impairments.carry(frame, arrival, self._settings)
        if self._has_more():
            heappush(self._queue.heap, (self._free_at, self._order, self._transmit, None))
        else:
            self._will_transmit = False

    def _arrive(self, frame: Any) -> None:
        if frame.sent < self._last_outage_end and self._met_outage(frame):
            self._counters.lost += frame.count
            return
        arrival = (self._queue.now << _CRC_BITS) + frame.crc
        self.digest = (self.digest * _DIGEST_MULTIPLIER + arrival) % _DIGEST_MODULUS
        self._deliver(frame, self._index)

    def _met_outage(self, item: Frame | LinkSignal) -> bool:
        """Whether the link was down at any time while this was on the wire."""
        # An arrival's time includes this device's pipeline.
        left_the_wire = self._queue.now - self.near_latency
        for outage in reversed(self._outages):
            if outage.start <= left_the_wire:
                return outage.end > item.sent
        return False

    def obey(self, command: LinkCommand) -> None:
        match command:
            case SetLink():
                self._configure(command.settings)
                self._connect_scheduler()
                self._context.info("link changed", link=self._plan.name)
            case SetPipeline():
                self._far_latency = command.latency
                self._configure(self._link)
            case DropFrame():
                self._ensure_impairments().drop(command.nth, command.fault)
            case SetFarEnd():
                self._outlet = self._cable if command.present else _DeadEnd(self._counters)
                if self._impairments:
                    self._impairments.channel = self._outlet
            case SetLinkUp():
                if command.up and not self.is_up:
                    self._end_outage()
                elif self.is_up and not command.up:
                    self._start_outage()
            case _:
                assert_never(command)
        self._tell_fec_counters()

    def _tell_fec_counters(self) -> None:
        self._fec.follow(self._settings if self.is_up and self._outlet is self._cable else None)

    def set_pause_threshold(self, pause_above: int, *, is_fixed: bool) -> None:
        """Only a port with PFC has one."""

    def read(self) -> PortReading:
        self._note_worst_settings()
        ongoing = 0 if self.is_up else self._queue.now - self._outages[-1].start
        reading = replace(self.reading, is_dark=not self.is_up, dark_time=self.reading.dark_time + ongoing)
        self._fec.add_to(reading)
        return reading

    def _note_worst_settings(self) -> None:
        """Settings count only if the port has sent something under them."""
        reading = self.reading
        if reading.sent_bytes > self._bytes_when_configured:
            reading.least_rate = min(reading.least_rate or reading.rate, reading.rate)
            reading.most_delay = max(reading.most_delay, reading.delay)

    def _configure(self, link: LinkSettings) -> None:
        transport = self._context.network.transport
        self._note_worst_settings()
        self._bytes_when_configured = self.reading.sent_bytes
        self.reading.rate = link.rate
        # A probe of the link cannot tell a longer cable from a far switch that has become slower.
        self.reading.delay = (
            link.flight + link.jitter // 2 + max(0, self._far_latency - self._plan.far_latency)
        )
        self._link = link
        self._settings = link if link.efficiency == 1 else replace(link, rate=link.usable_rate)
        self._flight = link.flight + self._far_latency
        self._last_size = 0
        self._last_duration = 0
        if self._packer is None and (link.flit or transport.bursts.largest_of_all > 1):
            self._packer = FlitPacker(self._context, self._plan.far_address, self.reading)
        has_bit_errors = link.ber and frame_loss(link.fec, link.ber, transport.mtu) > _NEGLIGIBLE_LOSS
        if link.jitter or link.loss or link.corrupt or link.duplicate or link.reorder or has_bit_errors:
            self._ensure_impairments()

    def _ensure_impairments(self) -> Impairments:
        if self._impairments is None:
            self._impairments = Impairments(
                self._context, self._plan.name, self._outlet, self.reading, self._fec
            )
        return self._impairments

    def _start_outage(self) -> None:
        now = self._queue.now
        outages = self._outages
        self._context.info("link down", port=self._plan.name)
        # An outage stops mattering once the start of a later one has cleared the device's pipeline.
        while len(outages) > 1 and outages[1].start <= now - self.near_latency:
            del outages[0]
        outages.append(_Outage(now))
        self.reading.outages += 1
        self._last_outage_end = NEVER
        self.is_up = False

    def _end_outage(self) -> None:
        now = self._queue.now
        outage = self._outages[-1]
        self._context.info("link up", port=self._plan.name)
        outage.end = now
        self.reading.dark_time += now - outage.start
        self._last_outage_end = now
        self.is_up = True


def route_command(ports: Iterable[Port], command: LinkCommand) -> None:
    """Hands a link command to the port that sends or receives on its channel."""
    cable = cable_of(command.channel)
    next(port for port in ports if cable_of(port.channel) == cable).obey(command)
