"""The handle through which one fault acts on the running fabric."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fabriclab.model.management import FaultCommand
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.faults.schedule import FaultSchedule
from fabriclab.orchestrator.topology.faults.fault import Fault


@dataclass(kw_only=True)
class FabricHandle:
    """It implements `running_fabric.RunningFabric`, which documents it."""

    wiring: Wiring
    fault_number: int
    schedule: FaultSchedule
    links: LinkStates
    devices: Devices
    all_faults: list[Fault]

    def hold_down(self, channels: Iterable[int]) -> None:
        for channel in channels:
            self.links.hold_down(channel, self.fault_number)

    def release(self, channels: Iterable[int]) -> None:
        for channel in channels:
            self.links.release(channel, self.fault_number)

    def apply_changes(self, channels: Iterable[int]) -> None:
        changes = self.all_faults[self.fault_number].changes
        for channel in channels:
            self.links.change(channel, self.fault_number, changes)

    def undo_changes(self, channels: Iterable[int]) -> None:
        for channel in channels:
            self.links.undo_changes(channel, self.fault_number)

    def repair(self, channels: Iterable[int]) -> None:
        ended = [number for number, fault in enumerate(self.all_faults) if fault.is_ended_by_up]
        for channel in channels:
            self.links.release_for_all(channel)
            for number in ended:
                self.links.undo_changes(channel, number)

    def kill(self, devices: Collection[int]) -> None:
        self.devices.kill(devices, lambda device: f"{self.wiring.device_name(device)} was killed")

    def restart(self, devices: Collection[int]) -> None:
        self.devices.restart(devices)

    def order(self, device: int, command: FaultCommand) -> None:
        self.devices.order(device, command)
