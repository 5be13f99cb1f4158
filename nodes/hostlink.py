"""The link between an xPU and its NIC: what it carries, and when that arrives.

It loses nothing and moves bursts rather than frames, to save events. Both directions are timed as if
the bytes streamed through, so the size of a burst does not show in a transfer's time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from fabriclab.core.events import Channel
from fabriclab.core.units import wire_time
from fabriclab.model.device import Context
from fabriclab.model.offload import Fetch, Fetched, Join, Route
from fabriclab.model.settings import HostSettings

DESCRIPTOR_BYTES = 32
# A transfer up to this size slips in between the bytes of long ones, on this link and in the NIC.
SHORT_BYTES = 256


def frames_per_burst(mtu: int, on_cables: int = 1) -> int:
    """About 64 KiB, or what cables move as one. A multiple of 16, so that it never ends inside an element."""
    return 16 * max(4096 // mtu, -(-on_cables // 16))


class _Item(msgspec.Struct, array_like=True, gc=False):
    pass


class Outbound(_Item, tag=1):
    peer: int
    descriptor: bytes
    payload: memoryview
    express: bool
    # Asks for a `Delivered` with this number, unless 0.
    receipt: int
    # The frames that cables move as one.
    burst: int = 1


class _ForEngines(_Item):
    """The receiver drops it if the generation has changed on the way."""

    generation: int


class ToEngine(_ForEngines, tag=12):
    message: Outbound


class StartReduction(_ForEngines, tag=2):
    terms: Join


class Operand(_Item, tag=3):
    key: int
    payload: memoryview


class CancelReduction(_Item, tag=4):
    key: int


class Inbound(_Item, tag=5):
    peer: int
    descriptor: bytes
    parts: list[memoryview]


class Delivered(_Item, tag=6):
    receipt: int


class Reduced(_Item, tag=7):
    key: int
    # By offset.
    parts: dict[int, memoryview]
    last: bool


class Unreachable(_Item, tag=8):
    peer: int


class OutboundToMany(_ForEngines, tag=9):
    route: Route
    # Every engine on the route, the root first.
    engines: list[int]
    descriptor: bytes
    payload: memoryview


class Copied(_ForEngines, tag=13):
    """A burst that came by multicast."""

    burst: Inbound


class FromEngine(_ForEngines, tag=10):
    engine: int
    message: Fetch | Fetched
    payload: memoryview


class Commands(_Item, tag=11):
    """Loads, stores and their answers, to or from `peer`."""

    peer: int
    commands: memoryview


ToNic = Outbound | ToEngine | OutboundToMany | Commands | StartReduction | Operand | CancelReduction
ToXpu = Inbound | Copied | Commands | Delivered | Reduced | FromEngine | Unreachable
# A burst and the bytes of its payload.
Burst = tuple[ToNic, int]


class LinkToNic:
    """Peers take turns, a burst at a time; transfers to one peer keep their order."""

    def __init__(self, context: Context, settings: HostSettings, channel: Channel) -> None:
        self._clock = context.queue
        self._mtu = context.fabric.transport.mtu
        self._settings = settings
        self._channel = channel
        self._timer = context.timer(self._send_next_burst)
        self._transfers: dict[int, deque[Iterator[Burst]]] = {}
        self._free_at = 0
        self._short_free_at = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers)

    def send_short(self, item: ToNic, size: int = 0) -> None:
        self._channel.post(self._slip_in(DESCRIPTOR_BYTES + size) + self._settings.latency, item)

    def send_commands(self, item: Commands) -> None:
        self._channel.post(self._slip_in(len(item.commands)) + self._settings.load_latency, item)

    def _slip_in(self, size: int) -> int:
        duration = wire_time(size, self._settings.rate)
        start = max(self._short_free_at, self._clock.now)
        self._short_free_at = start + duration
        self._free_at = max(self._free_at, start) + duration
        return self._short_free_at

    def send_bursts(self, peer: int, bursts: Iterator[Burst]) -> None:
        self._transfers.setdefault(peer, deque()).append(bursts)
        self._send_next_burst()

    def drop_bursts(self, to: Callable[[int], bool]) -> None:
        self._transfers = {peer: queue for peer, queue in self._transfers.items() if not to(peer)}

    def _send_next_burst(self) -> None:
        now = self._clock.now
        settings = self._settings
        while self._transfers and self._free_at <= now:
            burst = self._take_burst()
            if burst is None:
                continue
            item, size = burst
            self._free_at = now + wire_time(DESCRIPTOR_BYTES + size, settings.rate)
            # The NIC starts once it has a frame's worth. Faster cables may then run a burst ahead of
            # this link, but the receiver's host link, which is as slow, takes that lead away again.
            first_frame = wire_time(DESCRIPTOR_BYTES + min(size, self._mtu), settings.rate)
            self._channel.post(now + first_frame + settings.latency, item)
        if self._transfers:
            self._timer.set(self._free_at)

    def _take_burst(self) -> Burst | None:
        peer = next(iter(self._transfers))
        queue = self._transfers.pop(peer)
        burst = None
        while queue and (burst := next(queue[0], None)) is None:
            queue.popleft()
        if queue:
            self._transfers[peer] = queue
        return burst


class LinkToXpu:
    """Each frame's payload takes the link as it lands; the xPU hears of it once per burst."""

    def __init__(self, context: Context, settings: HostSettings, channel: Channel) -> None:
        self._clock = context.queue
        self._settings = settings
        self._channel = channel
        self._free_at = 0
        self._mtu = context.fabric.transport.mtu
        self._frame_time = wire_time(self._mtu, settings.rate)

    def land(self, size: int) -> None:
        """A frame's payload, or a burst's, which has been streaming in so that only its last is left."""
        now = self._clock.now
        rate = self._settings.rate
        if size == self._mtu:
            self._free_at = (now if now > self._free_at else self._free_at) + self._frame_time
        else:
            self._free_at = max(
                self._free_at + wire_time(size, rate), now + wire_time(min(size, self._mtu), rate)
            )

    def occupy(self, size: int) -> None:
        self._free_at = max(self._free_at, self._clock.now) + wire_time(size, self._settings.rate)

    def send(self, item: ToXpu) -> None:
        self.occupy(DESCRIPTOR_BYTES)
        self._channel.post(self._free_at + self._settings.latency, item)

    def send_commands(self, item: Commands) -> None:
        self._channel.post(max(self._free_at, self._clock.now + 1) + self._settings.load_latency, item)
