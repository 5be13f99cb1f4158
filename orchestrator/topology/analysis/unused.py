"""Settings that the user gave, but that nothing on this fabric, or in this job, reads.

They give no wrong result, and one `--set` may serve several fabrics, so they get a warning and no refusal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabriclab.model.addresses import NetworkId
from fabriclab.model.management import DeviceSummary
from fabriclab.model.settings import NO_CONTROLLER, FlowControl
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.keys.host_links import match_links
from fabriclab.orchestrator.topology.keys.patterns import match_switches
from fabriclab.orchestrator.topology.keys.sections import Override
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.loading.overrides import is_for_links
from fabriclab.orchestrator.topology.schema import dotted_key, section_of
from fabriclab.orchestrator.topology.shapes.shape import link_keys_in
from fabriclab.transport.congestion.choice import wants_marks


def unused_settings(topology: Topology) -> Iterator[str]:
    idle = {network: dict(_idle_keys(topology, network)) for network in topology.wiring.network_ids}
    for network, keys in idle.items():
        for key, needs in keys.items():
            origins = (topology.given_at(*path) for path in _paths_of(topology, network, key, idle))
            if origin := next(filter(None, origins), None):
                problem = f"{dotted_key(network, key)} does nothing without {dotted_key(network, needs)}"
                yield f"{origin}: {problem}; turn that on, or leave it out"


def unused_controller(topology: Topology, devices: Sequence[DeviceSummary]) -> list[str]:
    """Warns after a run if a controller saw no data, since a switch's engine paces its own traffic."""
    wiring = topology.wiring
    warnings = []
    for network in wiring.network_ids:
        origin = topology.given_at(*section_of(network), "transport", "congestion")
        if not origin or topology.keys_of(network).transport.congestion == NO_CONTROLLER:
            continue
        names = {wiring.names[address] for address in wiring.addresses_in(network)}
        own = [device for device in devices if device.name in names]
        is_steered = any(each.controlled_bytes for device in own for each in device.reading.classes)
        used_engines = any(each.counters.switch_reductions or each.counters.switch_copies for each in own)
        if used_engines and not is_steered:
            key = dotted_key(network, "transport.congestion")
            warnings.append(
                f"{origin}: {key} steered nothing, since all data went through the switches' engines; "
                "to try the controller, use an algorithm on the hosts, such as ring"
            )
    return warnings


def _idle_keys(topology: Topology, network: NetworkId) -> Iterator[tuple[str, str]]:
    """Each key whose mechanism is off throughout the network, with the setting that would turn it on."""
    links = topology.links_in(network)
    switches = set(topology.switches_in(network))
    keys = topology.keys_of(network)
    flow_controls = {link.flow_control for link in links}
    if FlowControl.CREDITS not in flow_controls:
        yield "links.credits", "links.flow_control: credits"
    if FlowControl.PFC not in flow_controls:
        yield "links.headroom", "links.flow_control: pfc"
    if flow_controls <= {FlowControl.NONE}:
        for key in ("switch.pause_above", "qos.watchdog", "qos.watchdog_restore"):
            yield key, "links.flow_control"
    if not any(link.retry for link in links):
        yield "links.replay_buffer", "links.retry"
    if not any(link.flit for link in links):
        yield "links.flit_overhead", "links.flit"
    # NICs that lack the fabric's controller may fall back on one that wants marks.
    has_limited_nics = network in map(topology.wiring.network_of, topology.survey.abilities)
    marks_by_default = wants_marks(keys.transport.congestion) or has_limited_nics
    if not any(marks_by_default if switch.ecn is None else switch.ecn for switch in switches):
        yield "switch.ecn_probability", "switch.ecn"
    if not any(switch.reduce_slots for switch in switches):
        for key in ("switch.reduce_efficiency", "host.offload_cost"):
            yield key, "switch.reduce_slots"
    if not (keys.host.step_cost or keys.host.offload_cost):
        yield "host.small_rate", "host.step_cost"


def _paths_of(
    topology: Topology, network: NetworkId, idle_key: str, idle: dict[NetworkId, dict[str, str]]
) -> Iterator[KeyPath]:
    """Everywhere in a topology that a key such as `links.credits` can be given for that network."""
    section, key = idle_key.split(".")
    yield *section_of(network), section, key
    if section == "links" and (shape := topology.keys_of(network).shape):
        for path, _ in link_keys_in(shape):
            yield *section_of(network), *path, key
    if section in ("links", "switch"):
        for index, override in enumerate(topology.keys.overrides):
            if key in override.set.model_fields_set:
                matched = _networks_matched(topology.planned_wiring, override)
                # An override that spans both networks is of use if either reads the key.
                if matched[:1] == [network] and all(idle_key in idle[each] for each in matched):
                    yield "overrides", index, "set", key


def _networks_matched(wiring: Wiring, override: Override) -> list[NetworkId]:
    if is_for_links(override):
        channels, _ = match_links(wiring, override.match)
        addresses = [wiring.sender(channel) for channel in channels]
    else:
        addresses = match_switches(wiring, override.match)
    return sorted(set(map(wiring.network_of, addresses)))
