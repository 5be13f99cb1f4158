"""Which flows carry in-band telemetry for the operator, and what their frames gather on the way."""

from __future__ import annotations

import msgspec


class Stamp(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """What one switch writes into a watched frame. Times are picoseconds on the fabric's one clock."""

    # The channel by which the frame came.
    channel: int
    # When it came off the wire, when it had crossed the pipeline to its queue, and when it left that.
    arrived: int
    queued: int
    left: int
    # The bytes of its class that were ahead of it in the queue.
    queue_bytes: int


class Trail(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """It is frozen since the copies of a frame, as in a replay buffer, share it."""

    # When the sender put the frame on the wire.
    launched: int
    # The xPUs that a relayed message passes, with both its ends. It is empty for any other.
    relayed: tuple[int, ...]
    stamps: tuple[Stamp, ...] = ()


class Watched(msgspec.Struct, frozen=True):
    """The flows of `telemetry.flows`. An end is the index of an xPU, or the address of a switch's engine."""

    # In each entry, every flow from one of the first set to one of the second is watched.
    flows: list[tuple[frozenset[int], frozenset[int]]]
    # What each switch's stamp adds to a frame on the wire.
    record_bytes: int

    def has(self, source: int, destination: int) -> bool:
        return any(source in sources and destination in destinations for sources, destinations in self.flows)
