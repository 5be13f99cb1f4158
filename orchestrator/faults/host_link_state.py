"""The true state of every host link, and the commands that tell its ends.

A host link that is held down is *stalled*: what would cross it waits, as while PCIe retrains. It loses
nothing and no route depends on it, so the manager is not told.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from fabriclab.model.management import SetHostLink
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.topology.faults.fault import CableState
from fabriclab.orchestrator.topology.planning.host_links import HostLinks


class HostLinkStates:
    """Faults are known here by their numbers."""

    def __init__(self, wiring: Wiring, planned: HostLinks, devices: Devices) -> None:
        self._wiring = wiring
        self._planned = planned
        self._devices = devices
        # For each channel, the faults that stall it, and each fault's changes to it, oldest first.
        self._stalled_by: dict[int, set[int]] = {}
        self._changes: dict[int, dict[int, Mapping[str, Any]]] = {}
        self._receivers = list(planned.planned_receivers)

    def states(self) -> dict[int, str]:
        """By NIC, the worst `CableState` of each host link that is not simply up."""
        # A cluster asks from another thread, so each collection is copied in one step before it is read.
        worst_last = ((self._changes, CableState.DEGRADED), (self._stalled_by, CableState.DOWN))
        return {
            self._wiring.nic_at(channel): state.value
            for by_channel, state in worst_last
            for channel, faults in list(by_channel.items())
            if faults
        }

    @property
    def has_stalls(self) -> bool:
        return any(self._stalled_by.values())

    def stall(self, channels: Collection[int], fault: int) -> None:
        for channel in channels:
            self._stalled_by.setdefault(channel, set()).add(fault)
            self._tell_ends(channel)

    def release(self, channels: Collection[int], fault: int | None) -> None:
        """None stands for every fault."""
        for channel in channels:
            if faults := self._stalled_by.get(channel):
                self._stalled_by[channel] = set() if fault is None else faults - {fault}
                self._tell_ends(channel)

    def change(self, channels: Collection[int], fault: int, changes: Mapping[str, Any]) -> None:
        for channel in channels:
            self._changes.setdefault(channel, {})[fault] = changes
        self._update_settings(channels)

    def undo_changes(self, channels: Collection[int], fault: int) -> None:
        self._update_settings([each for each in channels if self._changes.get(each, {}).pop(fault, None)])

    def on_restart(self, nic: int) -> None:
        """The NIC, and perhaps its xPU, start from their plans, so they are told how the link is now."""
        for channel in self._wiring.host_channels(nic):
            if channel in self._changes or channel in self._stalled_by:
                self._tell_ends(channel)

    def _update_settings(self, channels: Collection[int]) -> None:
        wiring = self._wiring
        to_tell = set(channels)
        changes = {channel: self._changes_at(channel) for channel in self._changes}
        for network in {wiring.network_of(wiring.nic_at(channel)) for channel in channels}:
            receivers = self._planned.receivers_in(network, changes)
            if receivers == self._receivers[network]:
                continue
            self._receivers[network] = receivers
            for nic in wiring.nics_in(network):
                to_nic, _ = wiring.host_channels(nic)
                if self._planned.is_slow_sender(to_nic, self._planned.settings(to_nic, changes.get(to_nic))):
                    to_tell.add(to_nic)
        for channel in sorted(to_tell):
            self._tell_ends(channel)

    def _changes_at(self, channel: int) -> dict[str, Any]:
        return {key: value for each in self._changes.get(channel, {}).values() for key, value in each.items()}

    def _tell_ends(self, channel: int) -> None:
        wiring = self._wiring
        nic = wiring.nic_at(channel)
        settings = self._planned.settings(channel, self._changes_at(channel))
        is_slow_sender = self._planned.is_slow_sender(channel, settings)
        command = SetHostLink(
            channel=channel,
            settings=settings,
            is_stalled=bool(self._stalled_by.get(channel)),
            receivers=self._receivers[wiring.network_of(nic)] if is_slow_sender else None,
        )
        self._devices.order(wiring.xpu_of(nic), command)
        _, to_xpu = wiring.host_channels(nic)
        if channel == to_xpu:
            self._devices.order(wiring.device_number(nic), command)
