"""Keeps the past of a host's ports in a bounded number of slots, which widen as the run goes on.

Slots end at fixed virtual times, and sampling is no event, so it changes nothing and needs no message.
"""

from __future__ import annotations

from fabriclab.model.device import Device
from fabriclab.model.readings import Series
from fabriclab.model.series import interval_at, widened
from fabriclab.nodes.nic.nic import Nic
from fabriclab.switchd.switch import Switch


class _Past:
    def __init__(self, device: Device, interval: int) -> None:
        self.series = Series(interval)
        self._device = device
        self._readings = [port.reading for port in device.ports] if isinstance(device, Nic | Switch) else []
        self._egresses = device.egresses if isinstance(device, Switch) else []
        self._before = [(0, 0)] * len(self._readings)
        self._retransmitted = 0

    def sample(self, time: int, interval: int) -> None:
        """Adds what has happened since the last call to the slot of `time`."""
        if interval > self.series.interval:
            self.series = widened(self.series, interval)
        series = self.series
        slot = time // series.interval
        before = self._before
        for index, reading in enumerate(self._readings):
            peak = self._egresses[index].take_peak() if self._egresses else 0
            now = reading.sent_bytes, reading.lost + reading.damaged + reading.dropped + reading.trimmed
            if peak or now != before[index]:
                slots = series.ports.setdefault(reading.channel, {})
                sent, highest, harmed = slots.get(slot, (0, 0, 0))
                slots[slot] = (
                    sent + now[0] - before[index][0],
                    max(highest, peak),
                    harmed + now[1] - before[index][1],
                )
                before[index] = now
        if more := self._device.counters.retransmitted - self._retransmitted:
            series.retransmitted[slot] = series.retransmitted.get(slot, 0) + more
            self._retransmitted += more


class Sampler:
    def __init__(self) -> None:
        # The end of the slot that events now fall in.
        self.edge = interval_at(0)
        self._pasts: dict[int, _Past] = {}

    def watch(self, number: int, device: Device) -> None:
        self._pasts[number] = _Past(device, interval_at(0))

    def close_slot(self, next_due: int) -> None:
        """Nothing happens between the edge and `next_due`."""
        time = self.edge - 1
        interval = interval_at(self.edge - 1)
        for past in self._pasts.values():
            past.sample(time, interval)
        interval = interval_at(next_due)
        self.edge = next_due - next_due % interval + interval

    def series_of(self, number: int) -> Series | None:
        if (past := self._pasts.get(number)) is None:
            return None
        past.sample(self.edge - 1, interval_at(self.edge - 1))
        series = past.series
        return Series(
            series.interval,
            {channel: dict(slots) for channel, slots in series.ports.items()},
            dict(series.retransmitted),
        )

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._pasts.pop(number, None)
