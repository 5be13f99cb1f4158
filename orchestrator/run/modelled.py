"""What each fidelity cannot model.

Whatever would make a run meaningless is refused before it starts. A setting that only shapes what happens
inside queues is let through, so that one topology serves every fidelity, and the result names it.
"""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.addresses import NetworkId
from fabriclab.model.fidelity import NOT_VERIFIED, Fidelity
from fabriclab.model.settings import NO_CONTROLLER, FlowControl
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.sections import LossRecovery
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.transport.congestion.choice import wants_marks

_LEAST_FOR_LINK_KEYS = {"corrupt": Fidelity.FULL, "storm": Fidelity.TIMING}
# The others only shape queues, so a fault that changed them would do nothing.
_SWITCH_KEYS_OF_FLOWS = ("latency", "reduce_efficiency")


def require_modelled(topology: Topology, fidelity: Fidelity, spell: Spelling) -> None:
    if fidelity is Fidelity.FULL:
        return
    # Of several, the one that needs most is named, so that the advice holds for all.
    needs = sorted(_needs(topology), key=lambda need: not need[2].has_bytes)
    for path, subject, least in needs:
        if not fidelity.covers(least):
            origin = topology.layers.document.origin(path)
            raise ConfigError(f"{origin}: {fidelity.refusal(subject, least, spell)}")


def _needs(topology: Topology) -> Iterator[tuple[KeyPath, str, Fidelity]]:
    """For each fault and setting: where it was written, what it is, and the least fidelity that has it."""
    for number, fault in enumerate(topology.faults):
        path = ("faults", number)
        yield path, f"the fault '{fault}'", fault.least_fidelity
        for key, least in _LEAST_FOR_LINK_KEYS.items():
            if fault.changes.get(key):
                yield path, f"'{key}' in the fault '{fault}'", least
        for key in fault.switch_changes:
            if key not in _SWITCH_KEYS_OF_FLOWS:
                yield path, f"'{key}' in the fault '{fault}'", Fidelity.TIMING
    for number, release in enumerate(topology.fleet.releases):
        for key, least in _LEAST_FOR_LINK_KEYS.items():
            if release.link_changes.get(key):
                yield ("firmware", "releases", number), f"'{key}' in a release", least
        for key in release.switch_changes:
            if key not in _SWITCH_KEYS_OF_FLOWS:
                yield ("firmware", "releases", number), f"'{key}' in a release", Fidelity.TIMING
    for key, least in _LEAST_FOR_LINK_KEYS.items():
        if any(getattr(link, key) for link in topology.links):
            yield next(_places_of(key, topology.written, ()), ()), f"links.{key}", least
    if topology.watched:
        yield ("telemetry", "flows"), "in-band telemetry", Fidelity.TIMING
    if topology.controller:
        yield ("transport", "congestion"), "a congestion controller of your own", Fidelity.TIMING


def _places_of(key: str, value: object, path: KeyPath) -> Iterator[KeyPath]:
    """Where a topology's keys give this link key, outside its faults."""
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _places_of(key, each, (*path, index))
    elif isinstance(value, dict):
        if value.get(key):
            yield *path, key
        for name, each in value.items():
            if name != "faults":
                yield from _places_of(key, each, (*path, name))


def caveats_of(topology: Topology, fidelity: Fidelity, *, has_scripts: bool = False) -> list[str]:
    """What a result at this fidelity must say of itself."""
    if fidelity.has_bytes:
        return []
    if fidelity.has_frames:
        of_scripts = ["tensors had no data, so the script's losses and other values are meaningless"]
        return [f"{NOT_VERIFIED}: payloads had only a length", *(of_scripts if has_scripts else [])]
    settings = [name for network in topology.wiring.network_ids for name in _left_out(topology, network)]
    return [f"{NOT_VERIFIED}: there were no frames", f"left out: {', '.join(dict.fromkeys(settings))}"]


def _left_out(topology: Topology, network: NetworkId) -> Iterator[str]:
    """The settings in force on this network that flows have no use for."""
    transport = topology.keys_of(network).transport
    links = topology.links_in(network)
    for fault in topology.faults:
        if fault.changes:
            before = {topology.links[channel] for channel in fault.channels}
            links |= {amended(link, fault.changes) for link in before}
    switches = set(topology.switches_in(network))
    flow_controls = {link.flow_control for link in links}
    marks_by_default = wants_marks(transport.congestion)
    is_lossy = any(link.loss or link.ber for link in links)
    is_in_force = {
        "queues and buffers": True,
        f"the dynamics of {transport.congestion}": transport.congestion != NO_CONTROLLER,
        "ECN": any(marks_by_default if switch.ecn is None else switch.ecn for switch in switches),
        "PFC": FlowControl.PFC in flow_controls,
        "the back-pressure of credits": FlowControl.CREDITS in flow_controls,
        "trimming": any(switch.trim for switch in switches),
        "loss recovery (go-back-n)": transport.recovery == LossRecovery.GO_BACK_N,
        "loss recovery (losses cost their mean)": is_lossy,
        "the spread of jitter": any(link.jitter for link in links),
        "duplicates": any(link.duplicate for link in links),
        "reordering": any(link.reorder for link in links),
        "bursts": transport.burst != 1,
    }
    return (name for name in is_in_force if is_in_force[name])
