"""Refuses a fault that gives a switch a key which could have no effect there, or which it could not obey."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.channels import reverse_of
from fabriclab.model.settings import FlowControl, SwitchSettings
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.schema import NetworkKeys


def check_changed_switches(fault: Fault, hardware: Hardware, networks: Sequence[NetworkKeys]) -> None:
    check_switch_changes(fault.switch_changes, fault.changed_switches(hardware.wiring), hardware, networks)


def check_switch_changes(
    changes: Mapping[str, Any], addresses: Iterable[int], hardware: Hardware, networks: Sequence[NetworkKeys]
) -> None:
    wiring = hardware.wiring
    for address in addresses:
        incoming = map(reverse_of, wiring.channels_from(address))
        problems = _problems(
            changes,
            hardware.switches[address],
            flow_controls={hardware.links[channel].flow_control for channel in incoming},
            frame=networks[wiring.network_of(address)].transport.full_frame,
        )
        for key, problem in problems:
            raise ConfigError(f"{key}: {wiring.names[address]} {problem}")


def _problems(
    changes: Mapping[str, Any], switch: SwitchSettings, *, flow_controls: set[FlowControl], frame: int
) -> Iterator[tuple[str, str]]:
    size_key = "shared_buffer" if switch.shared_buffer else "buffer"
    for key in changes:
        if key == "buffer" and switch.shared_buffer:
            yield key, "has one buffer for all its queues; change shared_buffer"
        if key in ("shared_buffer", "alpha") and not switch.shared_buffer:
            yield key, "has no shared buffer; change buffer"
        if key in (size_key, "alpha") and flow_controls == {FlowControl.CREDITS}:
            yield key, "has granted its buffer as credits, which cannot be taken back; put it under overrides"
        if key == size_key and changes[key] < frame:
            yield key, f"could not hold one frame; use {frame} or more"
        if key == "pause_above" and FlowControl.PFC not in flow_controls:
            yield key, "has no port with PFC; set links.flow_control to pfc"
        if key == "reduce_efficiency" and not switch.reduce_slots:
            yield key, "has no engine; name a switch with reduce_slots"
