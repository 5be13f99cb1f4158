"""The true settings of the switches and xPUs that faults have degraded, and the commands that tell them.

A switch's latency is added by the ports that send to it, since it is part of their lookahead. So those ports
are told when it changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from fabriclab.core.units import NEVER
from fabriclab.model.channels import reverse_of
from fabriclab.model.management import SetPipeline, SetSpeed, SetSwitch
from fabriclab.model.settings import SwitchSettings
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.topology.keys.buffers import amended_switch
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint


class _Degradation(NamedTuple):
    changes: Mapping[str, Any]
    # When its duration is over.
    end: int


class DeviceStates:
    """Devices and faults are known here by their numbers."""

    def __init__(self, topology: Topology, blueprint: Blueprint, devices: Devices) -> None:
        self._topology = topology
        self._wiring = topology.wiring
        self._blueprint = blueprint
        self._devices = devices
        # For each device, what each fault does to it, oldest first.
        self._degradations: dict[int, dict[int, _Degradation]] = {}
        # By address, the settings of the switches that have changed firmware. Faults are laid over them.
        self._own_settings: dict[int, SwitchSettings] = {}

    def degraded(self) -> list[int]:
        # A cluster asks from another thread, so the dictionary is copied in one step before it is read.
        return sorted(device for device, faults in list(self._degradations.items()) if faults)

    def change(self, device: int, fault: int, changes: Mapping[str, Any], end: int) -> None:
        self._degradations.setdefault(device, {})[fault] = _Degradation(changes, min(end, NEVER))
        self._tell(device)

    def undo_changes(self, device: int, fault: int) -> None:
        if self._degradations.get(device, {}).pop(fault, None):
            self._tell(device)

    def set_own_settings(self, address: int, settings: SwitchSettings) -> None:
        if settings != self._own_settings.get(address, self._topology.switches[address]):
            self._own_settings[address] = settings
            self._tell(self._wiring.device_number(address))

    def on_restart(self, address: int) -> None:
        """The NIC or switch starts from its plan, so it is told how it and its neighbours differ from that.

        An xPU needs nothing, since it computes no more once it has restarted.
        """
        wiring = self._wiring
        if self._differs_from_plan(address):
            self._tell(wiring.device_number(address))
        for channel in wiring.channels_from(address):
            if self._differs_from_plan(wiring.receiver(channel)):
                self._tell_sender(channel)

    def _differs_from_plan(self, address: int) -> bool:
        return address in self._own_settings or bool(
            self._degradations.get(self._wiring.device_number(address))
        )

    def _tell(self, device: int) -> None:
        if self._wiring.is_xpu(device):
            self._devices.order(device, self._speed_of(device))
            return
        address = self._wiring.address_of(device)
        settings = self._settings_of(address)
        self._devices.order(device, SetSwitch(settings, self._blueprint.xoff_threshold(address, settings)))
        for channel in self._wiring.channels_from(address):
            self._tell_sender(reverse_of(channel))

    def _tell_sender(self, channel: int) -> None:
        wiring = self._wiring
        latency = self._settings_of(wiring.receiver(channel)).latency
        self._devices.order(wiring.device_number(wiring.sender(channel)), SetPipeline(channel, latency))

    def _speed_of(self, xpu: int) -> SetSpeed:
        """The latest fault decides."""
        for changes, end in reversed(self._degradations[xpu].values()):
            return SetSpeed(changes["speed"], until=end)
        return SetSpeed(1.0, until=NEVER)

    def _settings_of(self, address: int) -> SwitchSettings:
        settings = self._own_settings.get(address, self._topology.switches[address])
        for changes, _ in self._degradations.get(self._wiring.device_number(address), {}).values():
            settings = amended_switch(settings, changes)
        return settings
