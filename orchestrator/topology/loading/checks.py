"""Refuses settings that are each valid, but under which the fabric could not work."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of
from fabriclab.model.settings import LinkSettings
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.patterns import match_switches
from fabriclab.orchestrator.topology.keys.sections import SwitchKeys
from fabriclab.orchestrator.topology.schema import NetworkKeys, TopologyFile

_FRAME_KEYS = (("transport", "mtu"), ("transport", "header"))


def check_sizes(keys: TopologyFile, hardware: Hardware, document: Document) -> None:
    """Refuses buffers, windows and timeouts with which a frame could never get through."""
    wiring = hardware.wiring
    for index, override in enumerate(keys.overrides):
        if override.set.buffer or override.set.shared_buffer:
            networks = set(map(wiring.network_of, match_switches(wiring, override.match)))
            frame = max(keys.networks[network].transport.full_frame for network in networks)
            _check_buffer(override.set, frame, ("overrides", index, "set"), document)
    for network, network_keys in zip(wiring.network_ids, keys.networks, strict=True):
        links = {hardware.links[each] for cable in wiring.cables_in(network) for each in channels_of(cable)}
        section = document.section("scale_up") if network is NetworkId.SCALE_UP else document
        _check_network(network_keys, links, section)


def _check_buffer(
    keys: SwitchKeys, frame: int, path: KeyPath, document: Document, involving: Sequence[KeyPath] = ()
) -> None:
    key = "shared_buffer" if keys.shared_buffer else "buffer"
    buffer = keys.shared_buffer or keys.buffer
    if buffer < frame:
        problem = f"{buffer} bytes cannot hold one frame; use {frame} or more"
        raise document.error((*path, key), problem, involving)


def _check_network(keys: NetworkKeys, links: Collection[LinkSettings], document: Document) -> None:
    transport = keys.transport
    frame = transport.full_frame
    _check_buffer(keys.switch, frame, ("switch",), document, involving=_FRAME_KEYS)
    if transport.window is not None and transport.window < transport.mtu:
        problem = f"cannot hold one frame; use {transport.mtu} or more"
        raise document.error(("transport", "window"), problem, involving=[("transport", "mtu")])
    if transport.give_up == 0:
        raise document.error(("transport", "give_up"), "must be longer than a round trip; try 10ms")
    if keys.qos.watchdog == 0:
        problem = "must be longer than 0; make it long to keep it from acting"
        raise document.error(("qos", "watchdog"), problem)
    if keys.qos.watchdog_restore == 0:
        raise document.error(("qos", "watchdog_restore"), "must be longer than 0; try 200us, or leave it out")
    for key in ("credits", "replay_buffer"):
        sizes = {getattr(link, key) for link in links} - {None}
        if any(size < 2 * frame for size in sizes):
            raise document.error(
                ("links", key), f"cannot hold two frames; use {2 * frame} or more", _FRAME_KEYS
            )


def check_changed_links(faults: Iterable[Fault], links: Sequence[LinkSettings], document: Document) -> None:
    """Tries out each fault's changes now, so that none is refused in the middle of a run."""
    with document.at("faults"):
        for fault in faults:
            if fault.changes:
                for link in {links[channel] for channel in fault.channels}:
                    amended(link, fault.changes)
