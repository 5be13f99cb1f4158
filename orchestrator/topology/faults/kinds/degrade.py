"""`degrade`: a part stays up, but with other settings, such as loss, a smaller buffer or less speed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import parse_probability, shown
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.validation import ABSENT
from fabriclab.orchestrator.topology.faults.fault import CableState, Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.keys import FaultKeys, WrittenFault
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric
from fabriclab.orchestrator.topology.keys.host_links import require_host_link_keys
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.keys.sections import (
    FIXED_LINK_KEYS,
    FIXED_SWITCH_KEYS,
    LinkKeys,
    SwitchKeys,
)

_LEAST_SPEED = 0.001


def _parse_speed(value: object) -> float:
    problem = f"expected a share of full speed from {_LEAST_SPEED} to 1, such as 0.8, not {shown(value)}"
    try:
        speed = parse_probability(value)
    except ConfigError:
        raise ConfigError(problem) from None
    if speed < _LEAST_SPEED:
        raise ConfigError(f"{problem}; to stop an xPU, use pause")
    return speed


class DegradedKeys(SwitchKeys, LinkKeys):
    """Link keys for links or for a device's ports, switch keys for switches, and `speed` for xPUs."""

    speed: Annotated[float, BeforeValidator(_parse_speed, json_schema_input_type=float | str)] = ABSENT
    """The share of its full speed at which an xPU computes, such as 0.8."""


class DegradeKeys(FaultKeys):
    set: DegradedKeys = ABSENT


class Degrade(Fault):
    """Its `channels` get the link keys. Its `devices` are the named ones that some key applies to."""

    key = "degrade"
    order = 4
    help = "Changes the keys of these links, switches or xPUs to `set`, for `duration` or for good."
    needs = ("set",)
    takes = ("duration",)
    names = Target.ANY_LINK_OR_DEVICES
    can_last = True
    effect = Effect.SLOWDOWN
    least_fidelity = Fidelity.FLOW
    hits_host_links = True
    cable_state = CableState.DEGRADED

    entry: DegradeKeys

    @classmethod
    def read(cls, written: WrittenFault, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> Self:
        named = super().read(written, wiring, switches)
        with written.at(cls.key):
            devices = [device for device in named.devices if named._applies_to(device, wiring)]
            for pattern in named.patterns:
                named._require_a_key_for(pattern, devices, wiring)
        for key in named.entry.set.given():
            with written.document.at(*written.path, "set", key):
                named._require_a_part_for(key, devices, wiring)
        # A frame that crosses a switch meets its fault once, so only the ports' sending side changes.
        senders = [wiring.address_of(device) for device in devices if not wiring.is_xpu(device)]
        ports = [channel for address in senders for channel in wiring.channels_from(address)]
        channels = sorted({*named.channels, *ports}) if named.changes else []
        return replace(named, channels=channels, devices=devices)

    def _applies_to(self, device: int, wiring: Wiring) -> bool:
        if wiring.is_xpu(device):
            return self.speed is not None
        return bool(self.changes or (self.switch_changes and wiring.is_switch(wiring.address_of(device))))

    def _require_a_key_for(self, pattern: str, devices: list[int], wiring: Wiring) -> None:
        if self.names.is_link(pattern):
            if not self.changes:
                raise ConfigError(f"'{pattern}' names links, and set has no link key; name the device")
        elif set(matched := match_devices(wiring, [pattern])).isdisjoint(devices):
            name = wiring.device_name(matched[0])
            if wiring.is_xpu(matched[0]):
                remedy = "an xPU takes speed, and link keys are for its NIC or its host link"
            elif wiring.is_switch(wiring.address_of(matched[0])):
                remedy = "a switch takes switch keys and link keys, and speed is for xPUs"
            else:
                remedy = "a NIC takes link keys, such as loss"
            raise ConfigError(f"no key of set applies to {name}; {remedy}")

    def _require_a_part_for(self, key: str, devices: list[int], wiring: Wiring) -> None:
        addresses = [wiring.address_of(device) for device in devices if not wiring.is_xpu(device)]
        if key in self.changes and not (addresses or self.all_channels):
            raise ConfigError("is a link key, but the fault names no link, NIC or switch; leave it out")
        if key in self.switch_changes and not any(map(wiring.is_switch, addresses)):
            raise ConfigError("is a switch key, but the fault names no switch; leave it out")
        if key == "speed" and len(addresses) == len(devices):
            raise ConfigError("is for xPUs, but the fault names none; a link's speed is its rate")

    @classmethod
    def check_keys(cls, written: WrittenFault) -> None:
        super().check_keys(written)
        assert isinstance(written.entry, DegradeKeys)
        changes = written.entry.set.given()
        for key in (*FIXED_LINK_KEYS, *FIXED_SWITCH_KEYS):
            if key in changes:
                raise written.error("set", key, problem="cannot change during a job; put it under overrides")
        if not changes:
            problem = "is empty; give keys such as {loss: 0.05}, {latency: 2us} or {speed: 0.8}"
            raise written.error("set", problem=problem)

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        if self.host_channels:
            require_host_link_keys(self.entry.set.given())

    @cached_property
    def changes(self) -> Mapping[str, Any]:
        return {key: value for key, value in self.entry.set.given().items() if key in LinkKeys.model_fields}

    @cached_property
    def switch_changes(self) -> Mapping[str, Any]:
        return {key: value for key, value in self.entry.set.given().items() if key in SwitchKeys.model_fields}

    @property
    def speed(self) -> float | None:
        return self.entry.set.speed

    def act(self, fabric: RunningFabric) -> None:
        fabric.apply_changes(self.all_channels)
        for device in self.devices:
            if fabric.wiring.is_xpu(device):
                fabric.degrade(device, {"speed": self.speed})
        for address in self.changed_switches(fabric.wiring):
            fabric.degrade(fabric.wiring.device_number(address), self.switch_changes)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.undo_changes(self.all_channels)
        fabric.undo_degrading(self.devices)

    def longest_outage(self) -> int | None:
        return self.span if self.changes else None
