"""Keeps the history of a process's ports in a bounded number of slots, which widen as the run goes on.

Slots end at fixed virtual times, and sampling is no event, so it changes nothing and needs no message.
"""

from __future__ import annotations

from fabriclab.model.device import Device
from fabriclab.model.readings import Series
from fabriclab.model.series import add_sample, interval_at, widened
from fabriclab.nodes.nic.nic import Nic
from fabriclab.switchd.switch import Switch


class _DeviceHistory:
    def __init__(self, device: Device, interval: int) -> None:
        self.series = Series(interval)
        self._device = device
        self._readings = [port.reading for port in device.ports] if isinstance(device, Nic | Switch) else []
        self._egresses = device.egresses if isinstance(device, Switch) else []
        # For each port at the last sample: the bytes sent, and the frames that had come to harm.
        self._totals = [(0, 0)] * len(self._readings)
        self._retransmitted = 0

    def sample(self, time: int, interval: int) -> None:
        """Adds what has happened since the last call to the slot of `time`."""
        if interval > self.series.interval:
            self.series = widened(self.series, interval)
        series = self.series
        slot = time // series.interval
        for index, reading in enumerate(self._readings):
            peak = self._egresses[index].take_peak() if self._egresses else 0
            harmed = reading.lost + reading.giants + reading.damaged + reading.dropped + reading.trimmed
            sent_before, harmed_before = self._totals[index]
            if peak or reading.sent_bytes != sent_before or harmed != harmed_before:
                slots = series.ports.setdefault(reading.channel, {})
                add_sample(
                    slots,
                    slot,
                    sent=reading.sent_bytes - sent_before,
                    peak=peak,
                    harmed=harmed - harmed_before,
                )
                self._totals[index] = (reading.sent_bytes, harmed)
        if more := self._device.counters.retransmitted - self._retransmitted:
            series.retransmitted[slot] = series.retransmitted.get(slot, 0) + more
            self._retransmitted += more


class Sampler:
    def __init__(self) -> None:
        # The end of the slot that events now fall in.
        self.slot_end = interval_at(0)
        self._histories: dict[int, _DeviceHistory] = {}

    def watch(self, number: int, device: Device) -> None:
        self._histories[number] = _DeviceHistory(device, interval_at(0))

    def close_slot(self, next_due: int) -> None:
        """Nothing happens between the end of the slot and `next_due`."""
        time = self.slot_end - 1
        interval = interval_at(time)
        for history in self._histories.values():
            history.sample(time, interval)
        interval = interval_at(next_due)
        self.slot_end = next_due - next_due % interval + interval

    def series_of(self, number: int, now: int) -> Series | None:
        """Its slots are as wide as `now` calls for, although an idle process may be far behind that."""
        history = self._histories.get(number)
        if history is None:
            return None
        history.sample(self.slot_end - 1, interval_at(self.slot_end - 1))
        series = widened(history.series, interval_at(now))
        return Series(
            series.interval,
            {channel: dict(slots) for channel, slots in series.ports.items()},
            dict(series.retransmitted),
        )

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._histories.pop(number, None)
