"""A checked topology, from a file over its profile, with the changes that a command asks for."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.model.discovery import End
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.reach import Reach
from fabriclab.model.settings import EngineMap, LinkSettings, SwitchSettings, UserController
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.paths import shown
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.bring_up.discovery import Survey, Surveyor
from fabriclab.orchestrator.topology.bring_up.equipment import identities, matrix
from fabriclab.orchestrator.topology.bring_up.training import bring_up
from fabriclab.orchestrator.topology.faults.entries import Fault, resolve_fault
from fabriclab.orchestrator.topology.faults.miswiring import miswire, require_whole
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.keys.schema import MAX_CLASSES, FaultEntry, TopologyFile
from fabriclab.orchestrator.topology.loading.breadth import require_bounded_matches
from fabriclab.orchestrator.topology.loading.cables import cable_settings
from fabriclab.orchestrator.topology.loading.contradictions import settle_contradictions
from fabriclab.orchestrator.topology.loading.layers import Change, Layered, Placed, Recorded, layered
from fabriclab.orchestrator.topology.loading.overrides import apply_overrides
from fabriclab.orchestrator.topology.shapes.kinds import build_wiring

Source = str | os.PathLike[str] | Mapping[str, Any]

_Entry = tuple[FaultEntry, Document, KeyPath]


@dataclass
class Topology:
    """Its wiring, links and switches are as the manager found them at bring-up."""

    name: str
    keys: TopologyFile
    wiring: Wiring
    # By channel, and by address.
    links: list[LinkSettings]
    switches: dict[int, SwitchSettings]
    faults: list[Fault]
    # The file that would give this very topology, with every figure and fault. It names the controller's
    # file from the current folder.
    written: dict[str, Any]

    # For each NIC that is not in the first class.
    class_of: dict[int, int] = field(default_factory=dict)
    survey: Survey = field(default_factory=Survey)
    # The user's own congestion controller, if the topology names one.
    controller: UserController | None = None
    # Warnings about how its files were read, for whoever named them.
    notes: list[str] = field(default_factory=list)
    _layers: Layered | None = field(default=None, repr=False, compare=False)

    def given_at(self, *path: str | int) -> str | None:
        """Where the user gave this key, as 'file:line' or the flag.

        It is None if nobody did, or if the value is that of a bundled file, a run folder or a cluster.
        """
        value: Any = self.written
        try:
            for step in path:
                value = value[step]
        except (LookupError, TypeError):
            return None
        if self._layers is None:
            return None
        origin = self._layers.document.origin(path)
        return None if origin in self._layers.inherited else origin

    def above_profile(self) -> dict[str, Any]:
        """The part of `written` that no profile supplied."""
        own = self._layers.own if self._layers else self.written
        return _restricted(self.written, own | {"faults": None})

    def recorded(self) -> Recorded:
        """To load it again, with other changes or faults, and without reading any file again."""
        return Recorded(Document.of(self.written, self.name), self.controller)

    @cached_property
    def engines(self) -> EngineMap:
        # An unheard cable is an outage, and no outage may change the order of additions.
        wiring = self.wiring.recabled({}, without=self.survey.shut.keys() - self.survey.unheard)
        engines = [switch for switch, settings in self.switches.items() if settings.reduce_slots]
        has_engine = set(engines).__contains__
        around = [tuple(filter(has_engine, near)) for near in wiring.neighbours]
        spines = [engine for engine in engines if min(wiring.neighbours[engine], default=0) >= wiring.xpus]
        return EngineMap(around[: wiring.xpus], {spine: around[spine] for spine in spines})


def _restricted(keys: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Those of `keys`, at any depth, that `like` has too."""
    kept = {}
    for key, value in keys.items():
        if key in like and not isinstance(value, dict):
            kept[key] = value
        elif isinstance(like.get(key), dict):
            kept[key] = _restricted(value, like[key])
    return kept


def load_topology(
    source: Source | Document | Placed | Recorded,
    changes: Iterable[Change] = (),
    faults: Iterable[Document] = (),
) -> Topology:
    name, top = _open(source)
    layers = layered(top, changes)
    document = layers.document
    keys = validate(TopologyFile, document)
    wiring = build_wiring(keys.shape, document)
    if stranded := Reach(wiring).stranded_pair():
        problem = "xpu{0} has no path to xpu{1}; cable nic{0} to a switch that nic{1} can reach"
        raise document.error(("shape", "cables"), problem.format(*stranded))
    topology = Topology(name, keys, wiring, cable_settings(keys, wiring, document), {}, [], document.data)
    topology.controller = layers.controller
    topology._layers = layers
    topology.switches = dict.fromkeys(wiring.switches, SwitchSettings(**keys.switch.given()))
    entries: list[_Entry] = [(entry, document, ("faults", index)) for index, entry in enumerate(keys.faults)]
    entries += _add_faults(document, list(faults))
    topology.notes = layers.notes + settle_contradictions(keys, [entry for entry, _, _ in entries], layers)
    require_bounded_matches(keys, wiring, document, entries)
    apply_overrides(keys.overrides, wiring, topology.links, topology.switches, document)
    _check_sizes(topology, document)
    _classify(topology, document)
    laid, ends = _lay_cables(topology, entries)
    for fault in topology.faults:
        with document.at("faults"):
            for link in {topology.links[channel] for channel in fault.channels if fault.changes}:
                amended(link, fault.changes)
    trains = any(link.training is not None or link.training_failure for link in topology.links)
    if ends or trains or keys.devices or keys.compatibility:
        _bring_up(topology, laid, ends or wiring.sockets(), document)
    return topology


def _open(source: Source | Document | Placed | Recorded) -> tuple[str, Placed | Recorded]:
    """Gives the topology's name and its own keys."""
    if isinstance(source, Placed | Recorded):
        return "topology", source
    if isinstance(source, Document):
        return "topology", Placed(source, Path())
    if isinstance(source, Mapping):
        return "topology", Placed(Document.of(source, "topology"), Path())
    path = catalog.find_topology(source)
    # A file that took the place of a bundled topology goes by its path, so that every output shows it.
    name = shown(path) if path.name.lower() in catalog.topologies() else path.stem
    return name, Placed(read_yaml(path), path.parent, path)


def _add_faults(document: Document, faults: list[Document]) -> list[_Entry]:
    """Writes faults that were given beside the topology into it."""
    if faults:
        own = document.data.get("faults") or []
        document.data["faults"] = [*own, *(fault.data for fault in faults)]
        for index, fault in enumerate(faults, len(own)):
            document.origins["faults", index] = fault.origin(())
    return [(validate(FaultEntry, fault), fault, ()) for fault in faults]


def changed_topology(
    topology: Topology, changes: Iterable[Change] = (), faults: Iterable[Document] = ()
) -> Topology:
    """A new one, with the same name and the very same controller."""
    changed = load_topology(topology.recorded(), changes, faults)
    return dataclasses.replace(changed, name=topology.name, notes=list(topology.notes))


def without_faults(topology: Topology) -> Topology:
    """Swapped cables are back in their ports."""
    if any(fault.kind == "miswire" for fault in topology.faults):
        return changed_topology(topology, [("faults", Document.of([], "faults"))])
    return dataclasses.replace(topology, faults=[])


def _lay_cables(topology: Topology, entries: list[_Entry]) -> tuple[Wiring, list[End]]:
    """Resolves the faults. Gives the true wiring and, if any cables are swapped, each channel's port."""
    plan = topology.wiring
    swaps = {number: each for number, each in enumerate(entries) if each[0].miswire is not None}
    ends = plan.sockets() if swaps else []
    swapped = {
        number: miswire(entry, plan, ends, source, path) for number, (entry, source, path) in swaps.items()
    }
    laid = plan.recabled({channel: end.address for channel, end in enumerate(ends)})
    if swaps:
        require_whole(laid, *swaps[max(swaps)][1:])
    topology.faults = [
        swapped.get(number) or resolve_fault(entry, laid, topology.switches, document, path)
        for number, (entry, document, path) in enumerate(entries)
    ]
    return laid, ends


def _bring_up(topology: Topology, laid: Wiring, ends: list[End], document: Document) -> None:
    keys = topology.keys
    plan = topology.wiring
    links = topology.links
    devices = identities(keys, plan, document)
    rules = matrix(keys, plan, document)
    rates = [max(links[2 * cable].rate, links[2 * cable + 1].rate) for cable in range(plan.cables)]
    reports = bring_up(keys, laid, ends, links, devices, topology.faults)
    topology.survey = survey = Surveyor(plan, rates, rules).read(reports)
    # A cable that is out of service carries nothing, but faults still find it by where it lies.
    dark = {channel: laid.sender(channel) for channel in survey.shut_channels}
    topology.wiring = plan.recabled(dark | survey.moved)
    for channel, link in enumerate(links):
        if survey.rates.get(channel >> 1, link.rate) < link.rate:
            links[channel] = amended(link, {"rate": survey.rates[channel >> 1]})
        if channel >> 1 in survey.without_retry:
            links[channel] = replace(links[channel], retry=False)
    for switch in survey.without_engine:
        topology.switches[switch] = replace(topology.switches[switch], reduce_slots=0)


def _check_sizes(topology: Topology, document: Document) -> None:
    """Refuses settings under which a frame could never get through."""
    keys = topology.keys
    frame = keys.transport.full_frame
    buffers: dict[KeyPath, int | None] = {("switch", "buffer"): keys.switch.buffer}
    buffers |= {
        ("overrides", index, "set", "buffer"): each.set.buffer for index, each in enumerate(keys.overrides)
    }
    for path, buffer in buffers.items():
        if buffer is not None and buffer < frame:
            raise document.error(path, f"{buffer} bytes cannot hold one frame; use {frame} or more")
    if keys.transport.window is not None and keys.transport.window < keys.transport.mtu:
        raise document.error(
            ("transport", "window"), f"cannot hold one frame; use {keys.transport.mtu} or more"
        )
    if keys.transport.give_up == 0:
        raise document.error(("transport", "give_up"), "must be longer than a round trip; try 10ms")
    if keys.qos.watchdog == 0:
        raise document.error(
            ("qos", "watchdog"), "must be longer than 0; make it long to keep it from acting"
        )
    if keys.qos.watchdog_restore == 0:
        raise document.error(("qos", "watchdog_restore"), "must be longer than 0; try 200us, or leave it out")
    for key in ("credits", "replay_buffer"):
        if any(getattr(link, key) is not None and getattr(link, key) < 2 * frame for link in topology.links):
            raise document.error(("links", key), f"cannot hold two frames; use {2 * frame} or more")


def _classify(topology: Topology, document: Document) -> None:
    classes = topology.keys.qos.classes
    if len(classes) > MAX_CLASSES:
        raise document.error(("qos", "classes"), f"has {len(classes)} classes; the limit is {MAX_CLASSES}")
    for index, entry in enumerate(classes):
        with document.at("qos", "classes", index, "match"):
            for device in match_devices(topology.wiring, entry.match) if entry.match else ():
                if (nic := topology.wiring.address_of(device)) >= topology.wiring.xpus:
                    raise ConfigError(f"{topology.wiring.names[nic]} is a switch; name NICs, as in nic0..3")
                topology.class_of[nic] = DATA_CLASS + index
