"""The time slots of a series. They widen, so there are never more than `MAX_SLOTS` however long the run."""

from __future__ import annotations

from fabriclab.core.units import NS
from fabriclab.model.readings import Series

MAX_SLOTS = 128
_LEAST_INTERVAL = 250 * NS


def interval_at(time: int) -> int:
    """The narrowest interval that has a slot for this time."""
    doublings = (time // (MAX_SLOTS * _LEAST_INTERVAL)).bit_length()
    return _LEAST_INTERVAL << doublings


def add_sample(
    slots: dict[int, tuple[int, int, int]], slot: int, *, sent: int, peak: int, harmed: int
) -> None:
    """Adds to one port's slot: the bytes sent, the peak queue, and the frames that came to harm."""
    sent_before, peak_before, harmed_before = slots.get(slot, (0, 0, 0))
    slots[slot] = (sent_before + sent, max(peak_before, peak), harmed_before + harmed)


def widened(series: Series, interval: int) -> Series:
    if interval <= series.interval:
        return series
    wide = Series(interval)
    factor = interval // series.interval
    for channel, slots in series.ports.items():
        merged = wide.ports.setdefault(channel, {})
        for slot, (sent, peak, harmed) in slots.items():
            add_sample(merged, slot // factor, sent=sent, peak=peak, harmed=harmed)
    for slot, count in series.retransmitted.items():
        wide.retransmitted[slot // factor] = wide.retransmitted.get(slot // factor, 0) + count
    return wide
