"""Warnings about MTUs, shared buffers and the controllers' constants, on either network."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.wording import count
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of, channels_of
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.keys.controller_keys import tunable_controllers
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.schema import section_of
from fabriclab.transport.negotiation import controllers_in_use


def tuning_advice(topology: Topology) -> Iterator[str]:
    for network in topology.wiring.network_ids:
        yield from _on_mtus(topology, network)
        yield from _on_alpha(topology, network)
        yield from _on_constants(topology, network)
    yield from _on_overridden_alpha(topology)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _on_mtus(topology: Topology, network: NetworkId) -> Iterator[str]:
    wiring = topology.wiring
    narrow = [
        channel
        for cable in wiring.cables_in(network)
        for channel in channels_of(cable)
        if topology.drops_full_frames(channel, topology.links[channel])
    ]
    if not narrow:
        return
    narrowest = min(narrow, key=lambda channel: topology.links[channel].mtu)
    mtu = topology.links[narrowest].mtu
    others = len(set(map(cable_of, narrow))) - 1
    where = wiring.cable_name(cable_of(narrowest))
    if others:
        where += f" and on {count(others, 'other cable')}"
    section = section_of(network)
    yield (
        f"{_dotted((*section, 'links', 'mtu'))}: full frames vanish on {where}; raise it from {mtu} to "
        f"{topology.keys_of(network).transport.mtu}, or lower {_dotted((*section, 'transport', 'mtu'))}"
    )


def _on_alpha(topology: Topology, network: NetworkId) -> Iterator[str]:
    path = (*section_of(network), "switch", "alpha")
    origin = topology.given_at(*path)
    if origin and not any(switch.shared_buffer for switch in topology.switches_in(network)):
        needed = _dotted((*section_of(network), "switch", "shared_buffer"))
        yield f"{origin}: {_dotted(path)} does nothing without {needed}; turn that on, or leave it out"


def _on_overridden_alpha(topology: Topology) -> Iterator[str]:
    if any(switch.shared_buffer for switch in topology.switches.values()):
        return
    for index in range(len(topology.keys.overrides)):
        if origin := topology.given_at("overrides", index, "set", "alpha"):
            yield f"{origin}: alpha does nothing without shared_buffer; turn that on, or leave it out"
            return


def _on_constants(topology: Topology, network: NetworkId) -> Iterator[str]:
    """NICs that lack the fabric's controller fall back on another, whose constants then count too."""
    abilities = topology.survey.abilities
    limited = [each for nic, each in abilities.items() if topology.wiring.network_of(nic) is network]
    in_use = controllers_in_use(topology.keys_of(network).transport.congestion, limited)
    transport = (*section_of(network), "transport")
    for controller in tunable_controllers():
        section = topology.keys_of(network).transport.given().get(controller)
        if section is None or controller in in_use:
            continue
        origins = (topology.given_at(*transport, controller, name) for name in section.given())
        if origin := next(filter(None, origins), None):
            yield (
                f"{origin}: {_dotted((*transport, controller))} does nothing without "
                f"{_dotted((*transport, 'congestion'))}: {controller}; turn that on, or leave it out"
            )
