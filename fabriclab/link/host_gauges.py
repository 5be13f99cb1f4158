"""What the ends of a host link keep track of: its counters, and the rates that it has had."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from fabriclab.core.units import NEVER, SECOND
from fabriclab.model.readings import HostLinkReading
from fabriclab.model.settings import HostLinkPlan, HostSettings


def time_for(bits: int, rate: int) -> int:
    return -(-bits * SECOND // rate)


def bits_in(time: int, rate: int) -> int:
    return max(0, time) * rate // SECOND


class HostLinkMeter:
    """The counters of one direction, at its sending end."""

    def __init__(self, plan: HostLinkPlan) -> None:
        settings = plan.settings
        # It covers the time up to the latest change.
        self._reading = HostLinkReading(
            direction=plan.name,
            cable_rate=plan.cable_rate,
            planned_rate=settings.rate,
            planned_delay=settings.latency,
        )
        self._changed_at = 0
        self._settings = settings
        self._is_stalled = False

    def change(self, now: int, settings: HostSettings, *, is_stalled: bool, sent_bits: int) -> None:
        """Here and in `read`, `sent_bits` are those that have crossed since the previous change."""
        self._reading = self.read(now, sent_bits)
        if is_stalled and not self._is_stalled:
            self._reading.stalls += 1
        self._changed_at = now
        self._settings = settings
        self._is_stalled = is_stalled

    def read(self, now: int, sent_bits: int) -> HostLinkReading:
        settings = self._settings
        reading = replace(self._reading, rate=settings.rate)
        if self._is_stalled:
            reading.stalled_time += now - self._changed_at
        if sent_bits > 0:
            reading.sent_bytes += round(sent_bits / 8)
            reading.busy_time += time_for(sent_bits, settings.rate)
            reading.least_rate = min(reading.least_rate or settings.rate, settings.rate)
            reading.most_delay = max(reading.most_delay, settings.latency)
        return reading


class _Stretch(NamedTuple):
    start: int
    # It is 0 during a stall.
    rate: int


class RateHistory:
    """The rates that one direction has had, from which it follows when a backlog has crossed."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []

    def change(self, now: int, rate: int) -> None:
        self._stretches.append(_Stretch(now, rate))

    def crossed_at(self, since: int, bits: int) -> int:
        """When the `bits` that waited at `since` have crossed, if nothing more changes, or else `NEVER`.

        It forgets what came before `since`, so a later call may not ask about an earlier time.
        """
        stretches = self._stretches
        while len(stretches) > 1 and stretches[1].start <= since:
            del stretches[0]
        ends = [*(stretch.start for stretch in stretches[1:]), NEVER]
        for stretch, end in zip(stretches, ends, strict=True):
            if not stretch.rate:
                continue
            start = max(stretch.start, since)
            crossed = start + time_for(bits, stretch.rate)
            if crossed <= end:
                return crossed
            bits -= bits_in(end - start, stretch.rate)
        return NEVER
