"""What devices tell a manager that is moving traffic. See `orchestrator.manager.draining`."""

from __future__ import annotations

import msgspec


class Load(msgspec.Struct, tag=22, array_like=True):
    """The traffic of some devices in one network. A connection is known by the addresses of its ends."""

    # By sender and peer, for every connection that is open: its segments that await acknowledgement.
    in_flight: dict[tuple[int, int], int] = {}
    # The connections that have anything in flight or queued.
    busy_connections: set[tuple[int, int]] = set()
    # Those of the channels asked about that have a frame queued or on the wire.
    busy_channels: set[int] = set()
    # The keys of the collectives for the engines that an xPU has begun, and that some may not have ended.
    collectives: set[int] = set()
    # Whether an xPU still has work under way on the trees or ways that it had before a move.
    is_finishing: bool = False
    # Whether a device hangs, and so could not obey a notice when the others do.
    is_paused: bool = False

    def add(self, other: Load) -> None:
        self.in_flight |= other.in_flight
        self.busy_connections |= other.busy_connections
        self.busy_channels |= other.busy_channels
        self.collectives |= other.collectives
        self.is_finishing |= other.is_finishing
        self.is_paused |= other.is_paused
