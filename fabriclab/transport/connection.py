"""What is fixed about a connection, worked out once for all the parts of its sender."""

from __future__ import annotations

import msgspec

from fabriclab.model.settings import TransportSettings


class Connection(msgspec.Struct, frozen=True, kw_only=True):
    peer: int
    # Its number among the connections to this peer.
    queue_pair: int
    # Frames of another epoch are from before a restart, and are refused.
    epoch: int
    traffic_class: int
    settings: TransportSettings
    # Whether either end is a switch's engine.
    with_engine: bool
    # The rate of the cables that it may use in the healthy fabric, together. 0 with an engine.
    rate: int
