"""The ends of the link between an xPU and one of its NICs, which decide when its items arrive.

Both directions are timed as if the bytes streamed through, so the size of a burst does not show in a
transfer's time. A fault may change a direction's rate and latency, or stall it. Nothing is lost by that, and
nothing overtakes.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from fabriclab.core.events import Channel, Timer
from fabriclab.core.units import NEVER, US, wire_time
from fabriclab.link.host_gauges import HostLinkMeter, RateHistory, bits_in, time_for
from fabriclab.model.device import Context, NetworkContext
from fabriclab.model.host_bursts import DESCRIPTOR_BYTES
from fabriclab.model.management import SetHostLink
from fabriclab.model.readings import HostLinkReading
from fabriclab.model.settings import HostLinkPlan
from fabriclab.nodes.hostlink import (
    Burst,
    Commands,
    FromNic,
    Outbound,
    Queued,
    ToNic,
    ToXpu,
)

# An end looks at a stalled link about this often while the length of the stall doubles.
_LOOKS_TO_DOUBLE = 8


class _NoNic:
    """Stands for the channel to a NIC that has died."""

    def post(self, time: int, item: object) -> None:
        pass


class _StallWatch:
    """Keeps a timer set while something waits for a stall to end, or the job would be taken to have hung."""

    def __init__(self, context: Context, timer: Timer) -> None:
        self.is_stalled = False
        self._clock = context.queue
        self._timer = timer
        self._stalled_at = 0

    def change(self, *, is_stalled: bool) -> None:
        if is_stalled and not self.is_stalled:
            self._stalled_at = self._clock.now
        self.is_stalled = is_stalled

    def look_again_later(self) -> None:
        """The looks get rarer, so that a long stall costs few events."""
        now = self._clock.now
        self._timer.set(now + max(US, (now - self._stalled_at) // _LOOKS_TO_DOUBLE))


class _Short(NamedTuple):
    item: ToNic
    size: int


class LinkToNic:
    """Queues take turns, a burst at a time. Each peer has one, in which transfers keep their order.

    A burst that has started keeps its time, whatever a fault then does to the link.
    """

    def __init__(self, context: Context, plan: HostLinkPlan, channel: Channel, mtu: int) -> None:
        self._clock = context.queue
        self._fabric = context.fabric
        self._mtu = mtu
        self._settings = plan.settings
        self._cable_rate = plan.cable_rate
        self._receivers = plan.receivers
        self._channel = channel
        self._timer = context.timer(self._send_next_burst)
        self._stall = _StallWatch(context, self._timer)
        self._meter = HostLinkMeter(plan)
        # By peer and the name of the queue. A plain dict is slow to find its first among thousands of flows.
        self._transfers: OrderedDict[tuple[int, Hashable], deque[Iterator[Burst]]] = OrderedDict()
        # Once a fault has touched the link, short items wait here for their turn, so that the rate of that
        # time applies to them.
        self._shorts: deque[_Short] = deque()
        self._has_changed = False
        self._free_at = 0
        self._short_free_at = 0
        # Nothing arrives before this time, so that nothing overtakes what left under a longer delay.
        self._earliest_arrival = 0
        # Since the latest change.
        self._sent_bytes = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers or self._shorts)

    def change(self, command: SetHostLink) -> None:
        now = self._clock.now
        old = self._settings
        new = command.settings
        if new.latency < old.latency:
            self._earliest_arrival = max(self._earliest_arrival, max(now, self._free_at) + old.latency)
        self._meter.change(now, new, is_stalled=command.is_stalled, sent_bits=8 * self._sent_bytes)
        self._sent_bytes = 0
        self._settings = new
        self._receivers = command.receivers
        self._stall.change(is_stalled=command.is_stalled)
        self._has_changed = True
        if self.is_busy:
            # A fault acts even on a paused xPU, but a timer waits for that to run again.
            self._timer.set(now)

    def read(self) -> HostLinkReading:
        now = self._clock.now
        still_to_cross = bits_in(self._free_at - now, self._settings.rate)
        return self._meter.read(now, 8 * self._sent_bytes - still_to_cross)

    def send_short(self, item: ToNic, size: int = 0) -> None:
        self._send_short(item, DESCRIPTOR_BYTES + size)

    def send_commands(self, item: Commands) -> None:
        self._send_short(item, len(item.commands))

    def _send_short(self, item: ToNic, size: int) -> None:
        if self._has_changed:
            self._shorts.append(_Short(item, size))
            self._send_next_burst()
        else:
            self._slip_in(item, size)

    def _slip_in(self, item: ToNic, size: int) -> None:
        """Puts a short item ahead of the bursts, which it delays by its length."""
        settings = self._settings
        duration = wire_time(size, settings.rate)
        start = max(self._short_free_at, self._clock.now)
        self._short_free_at = start + duration
        self._free_at = max(self._free_at, start) + duration
        self._sent_bytes += size
        latency = settings.load_latency if isinstance(item, Commands) else settings.latency
        self._channel.post(max(self._short_free_at + latency, self._earliest_arrival), item)

    def send_bursts(self, peer: int, bursts: Iterator[Burst], queue: Hashable = None) -> None:
        """`queue` names another queue than the peer's usual one."""
        self._transfers.setdefault((peer, queue), deque()).append(bursts)
        self._send_next_burst()

    def drop_bursts(self, to: Callable[[int], bool]) -> None:
        self._transfers = OrderedDict(
            ((peer, name), queue) for (peer, name), queue in self._transfers.items() if not to(peer)
        )

    def lose_nic(self) -> None:
        """From now on all that is sent is lost. A NIC that restarts takes no part in the job either."""
        self._channel = _NoNic()

    def _send_next_burst(self) -> None:
        if self._stall.is_stalled:
            if self.is_busy:
                self._stall.look_again_later()
            return
        now = self._clock.now
        settings = self._settings
        if self._shorts and self._short_free_at <= now:
            self._slip_in(*self._shorts.popleft())
        while self._transfers and self._free_at <= now:
            burst = self._take_burst()
            if burst is None:
                continue
            item, size = burst
            self._free_at = now + wire_time(DESCRIPTOR_BYTES + size, settings.rate)
            self._sent_bytes += DESCRIPTOR_BYTES + size
            # The NIC starts once it has a frame's worth.
            first_frame = wire_time(DESCRIPTOR_BYTES + min(size, self._mtu), settings.rate)
            arrival = now + first_frame + self._lead(item, size) + settings.latency
            self._channel.post(max(arrival, self._earliest_arrival), item)
        if self._shorts:
            self._timer.set(self._short_free_at)
        elif self._transfers:
            self._timer.set(self._free_at)

    def _lead(self, item: ToNic, size: int) -> int:
        """How far the end of a burst would run ahead of this link. The NIC gets the burst that much later.

        The NIC is handed a whole burst at once, and its cables may be faster than this link. A receiver whose
        host link is as slow takes that lead away again, but a faster one would have the last byte too soon.
        """
        receivers = self._receivers
        if receivers is None:
            return 0
        if isinstance(item, Outbound) and self._fabric.is_nic(item.peer):
            receiving_rate = receivers.others.get(item.peer, receivers.usual)
        else:
            # An engine passes data on to many.
            receiving_rate = receivers.fastest
        rest = max(0, size - self._mtu)
        further_on = wire_time(rest, min(self._cable_rate, receiving_rate))
        return max(0, wire_time(rest, self._settings.rate) - further_on)

    def _take_burst(self) -> Burst | None:
        """None if the queue whose turn it is has nothing left."""
        key, queue = self._transfers.popitem(last=False)
        while queue:
            burst = next(queue[0], None)
            if burst is not None:
                # The queue goes to the back of the line.
                self._transfers[key] = queue
                return burst
            queue.popleft()
        return None


class LinkToXpu:
    """Each frame's payload takes the link as it lands; the xPU hears of it once per burst.

    It never holds an item back, since what the NIC has acknowledged must outlive the NIC. Once a fault has
    touched the link, the time at which an item will have crossed is not known yet. So the item goes as
    `Queued`, and waits at the other end, in `LinkFromNic`.
    """

    def __init__(self, context: NetworkContext, plan: HostLinkPlan, channel: Channel) -> None:
        self._clock = context.queue
        self._settings = plan.settings
        self._cable_rate = plan.cable_rate
        self._channel = channel
        self._meter = HostLinkMeter(plan)
        self._free_at = 0
        self._mtu = context.network.transport.mtu
        self._frame_time = wire_time(self._mtu, plan.settings.rate)
        self._has_changed = False
        self._is_stalled = False
        self._latest_arrival = 0
        # What has had to cross since the latest change: the bits that waited then, and the bytes since.
        self._earlier_bits = 0
        self._later_bytes = 0

    def change(self, command: SetHostLink) -> None:
        now = self._clock.now
        settings = command.settings
        backlog = self._backlog()
        self._meter.change(now, settings, is_stalled=command.is_stalled, sent_bits=self._bits() - backlog)
        self._earlier_bits = backlog
        self._later_bytes = 0
        self._free_at = now + time_for(backlog, settings.rate)
        self._settings = settings
        self._frame_time = wire_time(self._mtu, settings.rate)
        self._is_stalled = command.is_stalled
        self._has_changed = True

    def read(self) -> HostLinkReading:
        return self._meter.read(self._clock.now, self._bits() - self._backlog())

    def _bits(self) -> int:
        return self._earlier_bits + 8 * self._later_bytes

    def _backlog(self) -> int:
        """The bits that have yet to cross."""
        if self._is_stalled:
            return self._bits()
        return min(self._bits(), bits_in(self._free_at - self._clock.now, self._settings.rate))

    def land(self, size: int) -> None:
        """Takes the link for a payload that has just arrived from the fabric."""
        now = self._clock.now
        self._later_bytes += size
        if size == self._mtu:
            # Nearly every frame comes this way, so it makes no call, not even to `max`.
            start = now if now > self._free_at else self._free_at
            self._free_at = start + self._frame_time
            return
        # A burst has been streaming in, so an idle link that keeps up with the cables has only the last frame
        # left to carry.
        rate = self._settings.rate
        left = wire_time(min(size, self._mtu), rate)
        if size > self._mtu and rate < self._cable_rate:
            left = wire_time(size, rate) - wire_time(size - self._mtu, self._cable_rate)
        self._free_at = max(self._free_at + wire_time(size, rate), now + left)

    def occupy(self, size: int) -> None:
        self._later_bytes += size
        self._free_at = max(self._free_at, self._clock.now) + wire_time(size, self._settings.rate)

    def send(self, item: FromNic) -> None:
        self.occupy(DESCRIPTOR_BYTES)
        self._post(item, self._settings.latency)

    def send_commands(self, item: Commands) -> None:
        # Their bytes were counted as they landed.
        self._post(item, self._settings.load_latency)

    def _post(self, item: FromNic, latency: int) -> None:
        now = self._clock.now
        # The 1 ps keeps the latency above 0, as the clock needs.
        soonest = now + 1
        if self._has_changed:
            self._latest_arrival = max(self._latest_arrival, soonest + latency)
            self._channel.post(self._latest_arrival, Queued(item, now, self._backlog(), latency))
        else:
            arrival = max(self._free_at, soonest) + latency
            self._latest_arrival = max(self._latest_arrival, arrival)
            self._channel.post(arrival, item)


class LinkFromNic:
    """The xPU's end of `LinkToXpu`. It keeps each `Queued` item until that would have crossed."""

    def __init__(self, context: Context, deliver: Callable[[FromNic], None]) -> None:
        self._clock = context.queue
        self._deliver = deliver
        self._timer = context.timer(self._deliver_due)
        self._stall = _StallWatch(context, self._timer)
        self._rates = RateHistory()
        self._queued: deque[Queued] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._queued)

    def change(self, command: SetHostLink) -> None:
        self._rates.change(self._clock.now, 0 if command.is_stalled else command.settings.rate)
        self._stall.change(is_stalled=command.is_stalled)
        if self._queued:
            self._timer.set(self._clock.now)

    def receive(self, item: ToXpu) -> None:
        if isinstance(item, Queued):
            self._queued.append(item)
            self._deliver_due()
        else:
            self._deliver(item)

    def _deliver_due(self) -> None:
        while self._queued:
            first = self._queued[0]
            crossed_at = self._rates.crossed_at(first.since, first.bits)
            if crossed_at == NEVER:
                self._stall.look_again_later()
                return
            if crossed_at + first.latency > self._clock.now:
                self._timer.set(crossed_at + first.latency)
                return
            self._deliver(self._queued.popleft().item)
        self._timer.clear()
