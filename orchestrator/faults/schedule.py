"""Turns faults into commands for link ends as their times come, and keeps the state of every link."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from msgspec.structs import replace

from fabriclab.core.management import DropFrame, SetLink, SetLinkUp
from fabriclab.core.settings import LinkSettings
from fabriclab.core.units import NEVER
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.runtime.protocol import Order

_ENDS, _BEGINS = range(2)


class FaultSchedule:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._faults = topology.faults
        # When each fault first acted.
        self.fired: dict[int, int] = {}
        # Time, whether it ends or begins, the fault, and which repeat of it this is.
        self._agenda = sorted(
            (fault.entry.at, _BEGINS, number, 0) for number, fault in enumerate(self._faults)
        )
        # Per channel: the faults that hold it down, and those that change it, oldest first.
        self._held_down: dict[int, set[int]] = {}
        self._degraded: dict[int, list[int]] = {}
        self._always_hopeless = {
            channel: link for channel, link in enumerate(topology.links) if _is_hopeless(link)
        }
        self._longest_pipeline = max((switch.latency for switch in topology.switches.values()), default=0)

    @property
    def next_due(self) -> int:
        return self._agenda[0][0] if self._agenda else NEVER

    def dead_channels(self) -> frozenset[int]:
        """Those that let nothing through just now."""
        links = self._always_hopeless | {channel: self._settings(channel) for channel in self._degraded}
        hopeless = (channel for channel, link in links.items() if _is_hopeless(link))
        return frozenset(hopeless) | {channel for channel, faults in self._held_down.items() if faults}

    def start_no_more(self) -> None:
        """For when the job is over. Faults that are under way still end."""
        self._agenda = sorted(item for item in self._agenda if item[1] == _ENDS)

    def orders_before(self, end: int, quiet_until: int) -> Iterator[Order]:
        """Nothing else happens in the fabric before `quiet_until`."""
        while self.next_due < end:
            time, phase, number, repeat = heapq.heappop(self._agenda)
            if phase == _BEGINS:
                self._plan_sequel(time, number, repeat, quiet_until)
                if self._faults[number].kind != "drop":
                    self.fired.setdefault(number, time)
            for channel in self._faults[number].channels:
                yield from self._act(time, number, channel, phase == _BEGINS)

    def _plan_sequel(self, time: int, number: int, repeat: int, quiet_until: int) -> None:
        entry = self._faults[number].entry
        if entry.duration:
            heapq.heappush(self._agenda, (time + entry.duration, _ENDS, number, repeat))
        if not entry.every:
            return
        # Of the flaps that pass while nothing happens, only the last can matter to a frame.
        last_quiet = (quiet_until - self._longest_pipeline - entry.at) // entry.every - 1
        repeat = max(repeat + 1, min(last_quiet, (entry.times or NEVER) - 1))
        if repeat < (entry.times or NEVER):
            heapq.heappush(self._agenda, (entry.at + repeat * entry.every, _BEGINS, number, repeat))

    def _act(self, time: int, number: int, channel: int, begins: bool) -> Iterator[Order]:
        fault, wiring = self._faults[number], self._topology.wiring
        sender = wiring.device_number(wiring.sender(channel))
        if fault.kind == "drop":
            yield Order(time, sender, DropFrame(channel, fault.entry.nth, number))
        elif fault.kind == "degrade":
            active = self._degraded.setdefault(channel, [])
            (active.append if begins else active.remove)(number)
            yield Order(time, sender, SetLink(channel, self._settings(channel)))
        else:
            holders = self._held_down.setdefault(channel, set())
            was_up = not holders
            if fault.kind == "up":
                holders.clear()
            else:
                (holders.add if begins else holders.discard)(number)
            if was_up != (not holders):
                yield Order(
                    time, wiring.device_number(wiring.receiver(channel)), SetLinkUp(channel, not holders)
                )

    def _settings(self, channel: int) -> LinkSettings:
        link = self._topology.links[channel]
        for number in self._degraded.get(channel, ()):
            link = replace(link, **self._faults[number].changes)
        return link


def _is_hopeless(link: LinkSettings) -> bool:
    return 1 in (link.loss, link.corrupt)
