"""The handle through which one fault acts on the running fabric."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fabriclab.core.units import NEVER
from fabriclab.model.management import FaultCommand
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.faults.device_state import DeviceStates
from fabriclab.orchestrator.faults.drain_state import DrainStates
from fabriclab.orchestrator.faults.host_link_state import HostLinkStates
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.faults.rollout import Rollouts
from fabriclab.orchestrator.faults.schedule import FaultSchedule
from fabriclab.orchestrator.topology.faults.drained_parts import parts_of
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.faults.running_fabric import Action
from fabriclab.orchestrator.topology.firmware.rollout_plan import RolloutPlan


@dataclass(kw_only=True)
class FabricHandle:
    """It implements `running_fabric.RunningFabric`, which documents it."""

    wiring: Wiring
    fault_number: int
    schedule: FaultSchedule
    links: LinkStates
    host_links: HostLinkStates
    drains: DrainStates
    devices: Devices
    device_states: DeviceStates
    manager: ManagerLife
    rollouts: Rollouts
    all_faults: list[Fault]

    def hold_down(self, channels: Iterable[int]) -> None:
        of_cables, of_hosts = self._split(channels)
        for channel in of_cables:
            self.links.hold_down(channel, self.fault_number)
        self.host_links.stall(of_hosts, self.fault_number)

    def release(self, channels: Iterable[int]) -> None:
        of_cables, of_hosts = self._split(channels)
        for channel in of_cables:
            self.links.release(channel, self.fault_number)
        self.host_links.release(of_hosts, self.fault_number)

    def apply_changes(self, channels: Iterable[int]) -> None:
        changes = self.all_faults[self.fault_number].changes
        of_cables, of_hosts = self._split(channels)
        for channel in of_cables:
            self.links.change(channel, self.fault_number, changes)
        self.host_links.change(of_hosts, self.fault_number, changes)

    def undo_changes(self, channels: Iterable[int]) -> None:
        of_cables, of_hosts = self._split(channels)
        for channel in of_cables:
            self.links.undo_changes(channel, self.fault_number)
        self.host_links.undo_changes(of_hosts, self.fault_number)

    def repair(self, channels: Iterable[int]) -> None:
        ended = [number for number, fault in enumerate(self.all_faults) if fault.is_ended_by_up]
        of_cables, of_hosts = self._split(channels)
        for channel in of_cables:
            self.links.release_for_all(channel)
            for number in ended:
                self.links.undo_changes(channel, number)
        self.host_links.release(of_hosts, fault=None)

    def _split(self, channels: Iterable[int]) -> tuple[list[int], list[int]]:
        """The channels of cables, and those of host links."""
        of_cables: list[int] = []
        of_hosts: list[int] = []
        for channel in channels:
            its_kind = of_hosts if self.wiring.is_host_channel(channel) else of_cables
            its_kind.append(channel)
        return of_cables, of_hosts

    def degrade(self, device: int, changes: Mapping[str, Any]) -> None:
        end = self.schedule.now + (self.all_faults[self.fault_number].undo_after or NEVER)
        self.device_states.change(device, self.fault_number, changes, end)

    def undo_degrading(self, devices: Iterable[int]) -> None:
        for device in devices:
            self.device_states.undo_changes(device, self.fault_number)

    def kill_manager(self) -> None:
        self.manager.kill(is_standing=self.all_faults[self.fault_number].entry.standing)

    def restart_manager(self) -> None:
        self.manager.restart()

    def kill(self, devices: Collection[int]) -> None:
        self.devices.kill(devices, lambda device: f"{self.wiring.device_name(device)} was killed")

    def restart(self, devices: Collection[int]) -> None:
        self.devices.restart(devices)

    def why_not_drain(self, channels: Iterable[int], devices: Iterable[int]) -> str | None:
        return self.drains.why_not(channels, devices)

    def drain(
        self, channels: Iterable[int], devices: Iterable[int], when_empty: Action | None = None
    ) -> None:
        self.drains.drain(channels, devices, self.fault_number, when_empty)

    def is_any_drained(self, channels: Iterable[int], devices: Iterable[int]) -> bool:
        return not set(parts_of(self.wiring, channels, devices)).isdisjoint(self.drains.parts)

    def undrain(self, channels: Iterable[int], devices: Iterable[int], *, for_all: bool = False) -> None:
        self.drains.undrain(channels, devices, None if for_all else self.fault_number)

    def roll_out(self, plan: RolloutPlan) -> None:
        self.rollouts.begin(plan, self)

    def order(self, device: int, command: FaultCommand) -> None:
        self.devices.order(device, command)
