"""What the link between an xPU and one of its NICs carries. `hostlink_ends` says when that arrives.

It loses nothing and moves bursts rather than frames, to save events.

The structs here are what crosses it: `ToNic` lists those from the xPU, and `ToXpu` those from the NIC. A
`peer` in them is an engine's address or an xPU's index, whichever network the NIC is on.
"""

from __future__ import annotations

import msgspec

from fabriclab.core.payload import Payload
from fabriclab.model.host_bursts import BURST_BYTES
from fabriclab.model.offload import Fetch, Fetched, Join, Route

# A transfer up to this size slips in between the bytes of long ones, on this link and in the NIC.
SHORT_BYTES = 256
# A burst's frames are a multiple of this, so that it never ends inside an element, whatever the MTU.
_ALIGNMENT = 16
# Each label of `Commands` starts with this byte. No other descriptor does, since those are msgpack arrays.
COMMAND_MARK = b"\0"


def frames_per_burst(mtu: int, on_cables: int = 1) -> int:
    """The frames in a burst on this link, which holds at least the `on_cables` that cables move as one."""
    usual = BURST_BYTES // (_ALIGNMENT * mtu)
    least = -(-on_cables // _ALIGNMENT)
    return _ALIGNMENT * max(usual, least)


class _Item(msgspec.Struct, array_like=True, gc=False):
    pass


class Outbound(_Item, tag=1):
    """A message for the transport to send."""

    peer: int
    descriptor: bytes
    payload: Payload
    express: bool
    # Asks for a `Delivered` with this number, unless 0.
    receipt: int
    # The frames that cables move as one.
    burst: int = 1
    # A row of a flow file has a number above 0, and queue pairs of its own until its last burst ends it.
    flow: int = 0
    ends_flow: bool = False
    # If it is relayed: the xPUs of its way with both ends, by which telemetry knows its flow on every leg.
    # None is for the confirmation of a relayed message, which belongs to no flow.
    relayed: tuple[int, ...] | None = ()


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
    payload: Payload


class CancelReduction(_Item, tag=4):
    key: int


class Inbound(_Item, tag=5):
    """A message that the transport has received whole."""

    peer: int
    descriptor: bytes
    parts: list[Payload]


class Delivered(_Item, tag=6):
    """The peer has acknowledged all of an `Outbound`."""

    receipt: int


class Reduced(_Item, tag=7):
    """Parts of a switch reduction's result."""

    key: int
    # By offset.
    parts: dict[int, Payload]
    last: bool


class Unreachable(_Item, tag=8):
    peer: int


class OutboundToMany(OfOneGeneration, tag=9):
    """A burst to multicast."""

    route: Route
    # Every engine on the route, the root first.
    engines: list[int]
    descriptor: bytes
    payload: Payload
    # Asks for a `Delivered` with this number once the NIC has had credit for all of it, unless 0.
    receipt: int = 0
    # The frames that cables and engines move as one.
    burst: int = 1


class Copied(OfOneGeneration, tag=13):
    """A burst that came by multicast."""

    burst: Inbound


class FromEngine(OfOneGeneration, tag=10):
    engine: int
    message: Fetch | Fetched
    payload: Payload


class Commands(_Item, tag=11):
    """Loads, stores and their answers, to or from `peer`."""

    peer: int
    commands: Payload
    # Where xPUs relay, a label for each command, by which a second copy is known.
    labels: bytes = b""
    # Asks for a `Delivered` with this number, unless 0.
    receipt: int = 0


FromNic = Inbound | Copied | Commands | Delivered | Reduced | FromEngine | Unreachable


def payload_bytes(item: FromNic) -> int:
    match item:
        case Inbound():
            return sum(map(len, item.parts))
        case Copied():
            return payload_bytes(item.burst)
        case Reduced():
            return sum(map(len, item.parts.values()))
        case FromEngine():
            return len(item.payload)
        case _:
            return 0


class Queued(_Item, tag=20):
    """An item that is still waiting to cross a link that a fault has touched."""

    item: FromNic
    # At the time `since`, so many bits had yet to cross, its own among them.
    since: int
    bits: int
    latency: int


ToNic = Outbound | ToEngine | OutboundToMany | Commands | StartReduction | Operand | CancelReduction
ToXpu = FromNic | Queued
# A burst and the bytes of its payload.
Burst = tuple[ToNic, int]
