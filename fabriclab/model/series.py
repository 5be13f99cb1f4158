"""The slots of a series: never more than `MAX_SLOTS`, however long the run."""

from __future__ import annotations

from fabriclab.core.units import NS
from fabriclab.model.readings import Series

MAX_SLOTS = 128
_LEAST_INTERVAL = 250 * NS


def interval_at(time: int) -> int:
    """The narrowest that has a slot for this time."""
    return _LEAST_INTERVAL << (time // (MAX_SLOTS * _LEAST_INTERVAL)).bit_length()


def widened(series: Series, interval: int) -> Series:
    if interval <= series.interval:
        return series
    wide = Series(interval)
    factor = interval // series.interval
    for channel, slots in series.ports.items():
        merged = wide.ports[channel] = {}
        for slot, (sent, peak, harmed) in slots.items():
            so_far = merged.get(slot // factor, (0, 0, 0))
            merged[slot // factor] = so_far[0] + sent, max(so_far[1], peak), so_far[2] + harmed
    for slot, count in series.retransmitted.items():
        wide.retransmitted[slot // factor] = wide.retransmitted.get(slot // factor, 0) + count
    return wide
