"""What the two ends of a connection agree on: the fabric's transport, less what either lacks."""

from __future__ import annotations

import functools

from msgspec.structs import replace

from fabriclab.model.settings import MAX_WINDOW_FRAMES, Abilities, PathChoice, TransportSettings

# For ends that do not both have the fabric's controller, in order of preference.
FALLBACK_CONTROLLERS = ("nscc", "hpcc", "dcqcn", "rccc", "tcp")
EVERY_ABILITY = Abilities()


@functools.lru_cache(maxsize=1024)
def agreed(wanted: TransportSettings, one: Abilities, other: Abilities) -> TransportSettings:
    """The same whichever end asks."""
    ends = (one, other)
    mtu = min(wanted.mtu, *(end.mtu or wanted.mtu for end in ends))
    go_back_n = wanted.go_back_n or not all(end.selective for end in ends)
    congestion = wanted.congestion
    if congestion != "none":
        shared = (
            each
            for each in (congestion, *FALLBACK_CONTROLLERS)
            if all(end.controllers is None or each in end.controllers for end in ends)
        )
        congestion = next(shared, "none")
    fell_back = congestion != wanted.congestion
    # Go-back-N and TCP take reordering for loss, so falling back on either ends spraying too.
    needs_order = go_back_n != wanted.go_back_n or (fell_back and congestion == "tcp")
    if wanted.paths == "spray" and (needs_order or not all(end.spray for end in ends)):
        wanted = replace(wanted, paths=PathChoice.ECMP)
    return replace(
        wanted,
        mtu=mtu,
        # It counts frames, and the path holds the same bytes.
        window=min(wanted.window * wanted.mtu // mtu, MAX_WINDOW_FRAMES),
        go_back_n=go_back_n,
        congestion=congestion,
        telemetry=congestion == "hpcc" if fell_back else wanted.telemetry,
    )
