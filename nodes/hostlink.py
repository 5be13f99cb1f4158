"""The link between an xPU and one of its NICs: what it carries, and when that arrives.

It loses nothing and moves bursts rather than frames, to save events. Both directions are timed as if
the bytes streamed through, so the size of a burst does not show in a transfer's time.

The structs here are what crosses it: `ToNic` lists those from the xPU, and `ToXpu` those from the NIC. A
`peer` in them is an engine's address or an xPU's index, whichever network the NIC is on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator

import msgspec

from fabriclab.core.events import Channel
from fabriclab.core.units import wire_time
from fabriclab.model.device import Context, NetworkContext
from fabriclab.model.offload import Fetch, Fetched, Join, Route
from fabriclab.model.settings import HostSettings

DESCRIPTOR_BYTES = 32
# A transfer up to this size slips in between the bytes of long ones, on this link and in the NIC.
SHORT_BYTES = 256
_BURST_BYTES = 64 * 2**10
# A burst's frames are a multiple of this, so that it never ends inside an element, whatever the MTU.
_ALIGNMENT = 16
# Each label of `Commands` starts with this byte. No other descriptor does, since those are msgpack arrays.
COMMAND_MARK = b"\0"


def frames_per_burst(mtu: int, on_cables: int = 1) -> int:
    """The frames in a burst on this link, which holds at least the `on_cables` that cables move as one."""
    usual = _BURST_BYTES // (_ALIGNMENT * mtu)
    least = -(-on_cables // _ALIGNMENT)
    return _ALIGNMENT * max(usual, least)


class _Item(msgspec.Struct, array_like=True, gc=False):
    pass


class Outbound(_Item, tag=1):
    """A message for the transport to send."""

    peer: int
    descriptor: bytes
    payload: memoryview
    express: bool
    # Asks for a `Delivered` with this number, unless 0.
    receipt: int
    # The frames that cables move as one.
    burst: int = 1
    # A row of a flow file has a number above 0, and queue pairs of its own until its last burst ends it.
    flow: int = 0
    ends_flow: bool = False


class OfOneGeneration(_Item):
    """An item to or from an engine. Its receiver drops it if the generation has changed on the way."""

    generation: int


class ToEngine(OfOneGeneration, tag=12):
    message: Outbound


class StartReduction(OfOneGeneration, tag=2):
    terms: Join


class Operand(_Item, tag=3):
    """The next part of this xPU's input to a switch reduction."""

    key: int
    payload: memoryview


class CancelReduction(_Item, tag=4):
    key: int


class Inbound(_Item, tag=5):
    """A message that the transport has received whole."""

    peer: int
    descriptor: bytes
    parts: list[memoryview]


class Delivered(_Item, tag=6):
    """The peer has acknowledged all of an `Outbound`."""

    receipt: int


class Reduced(_Item, tag=7):
    """Parts of a switch reduction's result."""

    key: int
    # By offset.
    parts: dict[int, memoryview]
    last: bool


class Unreachable(_Item, tag=8):
    peer: int


class OutboundToMany(OfOneGeneration, tag=9):
    """A burst to multicast."""

    route: Route
    # Every engine on the route, the root first.
    engines: list[int]
    descriptor: bytes
    payload: memoryview


class Copied(OfOneGeneration, tag=13):
    """A burst that came by multicast."""

    burst: Inbound


class FromEngine(OfOneGeneration, tag=10):
    engine: int
    message: Fetch | Fetched
    payload: memoryview


class Commands(_Item, tag=11):
    """Loads, stores and their answers, to or from `peer`."""

    peer: int
    commands: memoryview
    # Where xPUs relay, a label for each command, by which a second copy is known.
    labels: bytes = b""
    # Asks for a `Delivered` with this number, unless 0.
    receipt: int = 0


ToNic = Outbound | ToEngine | OutboundToMany | Commands | StartReduction | Operand | CancelReduction
ToXpu = Inbound | Copied | Commands | Delivered | Reduced | FromEngine | Unreachable
# A burst and the bytes of its payload.
Burst = tuple[ToNic, int]


class _NoNic:
    """Stands for the channel to a NIC that has died."""

    def post(self, time: int, item: object) -> None:
        pass


class LinkToNic:
    """Queues take turns, a burst at a time. Each peer has one, in which transfers keep their order."""

    def __init__(self, context: Context, settings: HostSettings, channel: Channel, mtu: int) -> None:
        self._clock = context.queue
        self._mtu = mtu
        self._settings = settings
        self._channel = channel
        self._timer = context.timer(self._send_next_burst)
        # By peer and the name of the queue.
        self._transfers: dict[tuple[int, Hashable], deque[Iterator[Burst]]] = {}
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
        """Puts a short item ahead of the bursts, which it delays by its length. Returns when it has left."""
        duration = wire_time(size, self._settings.rate)
        start = max(self._short_free_at, self._clock.now)
        self._short_free_at = start + duration
        self._free_at = max(self._free_at, start) + duration
        return self._short_free_at

    def send_bursts(self, peer: int, bursts: Iterator[Burst], queue: Hashable = None) -> None:
        """`queue` names another queue than the peer's usual one."""
        self._transfers.setdefault((peer, queue), deque()).append(bursts)
        self._send_next_burst()

    def drop_bursts(self, to: Callable[[int], bool]) -> None:
        self._transfers = {
            (peer, name): queue for (peer, name), queue in self._transfers.items() if not to(peer)
        }

    def lose_nic(self) -> None:
        """From now on all that is sent is lost. A NIC that restarts takes no part in the job either."""
        self._channel = _NoNic()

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
        """None if the queue whose turn it is has nothing left."""
        key = next(iter(self._transfers))
        queue = self._transfers.pop(key)
        while queue:
            burst = next(queue[0], None)
            if burst is not None:
                # The queue goes to the back of the line.
                self._transfers[key] = queue
                return burst
            queue.popleft()
        return None


class LinkToXpu:
    """Each frame's payload takes the link as it lands; the xPU hears of it once per burst."""

    def __init__(self, context: NetworkContext, settings: HostSettings, channel: Channel) -> None:
        self._clock = context.queue
        self._settings = settings
        self._channel = channel
        self._free_at = 0
        self._mtu = context.network.transport.mtu
        self._frame_time = wire_time(self._mtu, settings.rate)

    def land(self, size: int) -> None:
        """Takes the link for a payload that has just arrived from the fabric."""
        now = self._clock.now
        if size == self._mtu:
            # Nearly every frame comes this way, so it makes no call, not even to `max`.
            start = now if now > self._free_at else self._free_at
            self._free_at = start + self._frame_time
            return
        # A burst has been streaming in, so on an idle link only its last frame is left to cross.
        rate = self._settings.rate
        last_frame_time = wire_time(min(size, self._mtu), rate)
        self._free_at = max(self._free_at + wire_time(size, rate), now + last_frame_time)

    def occupy(self, size: int) -> None:
        self._free_at = max(self._free_at, self._clock.now) + wire_time(size, self._settings.rate)

    def send(self, item: ToXpu) -> None:
        self.occupy(DESCRIPTOR_BYTES)
        self._channel.post(self._free_at + self._settings.latency, item)

    def send_commands(self, item: Commands) -> None:
        # Their bytes were counted as they landed. The 1 ps keeps the latency above 0, as the clock needs.
        start = max(self._free_at, self._clock.now + 1)
        self._channel.post(start + self._settings.load_latency, item)
