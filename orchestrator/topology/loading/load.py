"""`Topology`, the model of a fabric, and the steps that build one from a file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of, channels_of
from fabriclab.model.settings import EVERY_ABILITY, EngineMap, LinkSettings, SwitchSettings, UserController
from fabriclab.model.telemetry import Watched
from fabriclab.model.trees import GroupTree, trees_for
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.paths import shown
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.bring_up.sequence import bring_up
from fabriclab.orchestrator.topology.bring_up.survey import Survey
from fabriclab.orchestrator.topology.faults.entries import FaultEntry, read_live_fault
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.faults.keys import WrittenFault
from fabriclab.orchestrator.topology.faults.resolving import resolve_faults
from fabriclab.orchestrator.topology.firmware.fleet import Fleet, Versions
from fabriclab.orchestrator.topology.firmware.images import embed_image
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.buffers import amended_switch
from fabriclab.orchestrator.topology.keys.telemetry import watched_flows
from fabriclab.orchestrator.topology.loading.breadth import require_bounded_matches
from fabriclab.orchestrator.topology.loading.checks import check_changed_links, check_sizes
from fabriclab.orchestrator.topology.loading.classes import class_of_each_nic
from fabriclab.orchestrator.topology.loading.contradictions import settle_contradictions
from fabriclab.orchestrator.topology.loading.layers import Change, Layered, Placed, Recorded, layered
from fabriclab.orchestrator.topology.loading.library import check_library, drop_replaced_costs
from fabriclab.orchestrator.topology.loading.networks import planned_hardware
from fabriclab.orchestrator.topology.loading.overrides import host_overrides, with_overrides
from fabriclab.orchestrator.topology.loading.rollouts import check_rollouts
from fabriclab.orchestrator.topology.loading.switch_changes import (
    check_changed_switches,
    check_switch_changes,
)
from fabriclab.orchestrator.topology.schema import NetworkKeys, TopologyFile
from fabriclab.orchestrator.topology.shapes.entries import read_shape
from fabriclab.orchestrator.topology.shapes.shape import FabricShape

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A checked fabric. It is built once. Only a cluster's running job adds to it, by `add_live_fault`."""

    name: str
    keys: TopologyFile
    shape: FabricShape
    # The cables as the file plans them. Under a `miswire` they differ from `wiring`.
    planned_wiring: Wiring
    # These three are as the manager found them at bring-up. Links are by channel, and switches by address.
    wiring: Wiring
    links: list[LinkSettings]
    switches: dict[int, SwitchSettings]
    # By channel, the `rate` and `delay` that overrides give to host links.
    host_overrides: dict[int, dict[str, int]]
    survey: Survey
    fleet: Fleet
    faults: list[Fault]
    # The traffic class of each xPU that `qos.classes` matches.
    class_of: dict[int, int]
    watched: Watched | None
    # The user's own congestion controller, if the topology names one.
    controller: UserController | None
    # The file that would give this very topology, with every figure and fault. It names the controller's
    # file from the current folder.
    written: dict[str, Any]
    # Warnings about how its files were read, for whoever named them.
    notes: list[str]
    layers: Layered = field(repr=False, compare=False)

    def links_of(self, cable: int) -> tuple[LinkSettings, LinkSettings]:
        """The settings of the cable's two directions."""
        there, back = channels_of(cable)
        return self.links[there], self.links[back]

    def keys_of(self, network: NetworkId) -> NetworkKeys:
        return self.keys.networks[network]

    def keys_at(self, channel: int) -> NetworkKeys:
        """Those of the network that this channel is in."""
        return self.keys_of(self.wiring.network_of(self.wiring.sender(channel)))

    def links_in(self, network: NetworkId) -> set[LinkSettings]:
        """The different settings that this network's channels have."""
        return {link for cable in self.wiring.cables_in(network) for link in self.links_of(cable)}

    def switches_in(self, network: NetworkId) -> list[SwitchSettings]:
        return [self.switches[address] for address in self.wiring.switches_in(network)]

    def drops_full_frames(self, channel: int, link: LinkSettings) -> bool:
        """Whether this channel's MTU is too small under these settings. A NIC at its end may send less."""
        if not link.mtu:
            return False
        ends = self.wiring.ends(cable_of(channel))
        limits = (self.survey.abilities.get(end, EVERY_ABILITY).mtu for end in ends)
        return link.mtu < min([self.keys_at(channel).transport.mtu, *filter(None, limits)])

    def assured_queue(self, switch: int) -> int:
        """The bytes that a queue of this switch can hold even while one is full at each of its ports."""
        settings = self.switches[switch]
        if not settings.shared_buffer:
            return settings.buffer
        return settings.queue_limit(congested=len(self.wiring.channels_from(switch)))

    def switch_latencies(self) -> dict[int, list[int]]:
        """For each switch, its latency under any firmware, and under each fault which changes it."""
        latencies = {address: self.fleet.possible_latencies(address) for address in self.switches}
        for fault in self.faults:
            if "latency" in fault.switch_changes:
                for address in fault.changed_switches(self.wiring):
                    latencies[address].append(fault.switch_changes["latency"])
        return latencies

    def slowest_switches(self) -> dict[int, SwitchSettings]:
        """Each with the longest latency and the deepest buffer that any fault gives it."""
        switches = dict(self.switches)
        for fault in self.faults:
            for address in fault.changed_switches(self.wiring):
                switches[address] = _slower(switches[address], fault.switch_changes)
        for upgraded in self.hardware_in_rollouts():
            for address, switch in upgraded.switches.items():
                switches[address] = _slower(switches[address], msgspec.structs.asdict(switch))
        return switches

    def hardware_in_rollouts(self) -> Iterator[Hardware]:
        return (self.fleet.hardware(each, self.fleet.ruling(each)) for each in self.versions_in_rollouts())

    def versions_in_rollouts(self) -> Iterator[Versions]:
        """As they would be after the first device of each rollout, which mixes them, and after its last."""
        for plan in filter(None, (fault.rollout for fault in self.faults)):
            for upgraded in (plan.addresses[:1], plan.addresses):
                yield {**self.fleet.versions, **dict.fromkeys(upgraded, plan.firmware)}

    def require_live_switch_changes(self, fault: Fault) -> None:
        """A running job's lookahead was worked out from the switches' latencies as they are."""
        check_changed_switches(fault, Hardware(self.wiring, self.links, self.switches), self.keys.networks)
        for address in fault.changed_switches(self.wiring):
            planned = self.switches[address].latency
            if fault.switch_changes.get("latency", planned) < planned:
                raise ConfigError("latency: a live fault cannot make a switch faster; use submit --set")

    def trees_among(self, xpus: Iterable[int]) -> list[GroupTree]:
        """The reduction trees of a group, in the network that serves it."""
        members = list(xpus)
        nics = self.wiring.nics_in(self.wiring.network_among(members))
        return trees_for(self.engines, [nics[member] for member in members])

    @cached_property
    def engines(self) -> EngineMap:
        # A cable that went unheard counts as an outage, and no outage may change the order of additions.
        wiring = self.wiring.recabled({}, without=self.survey.shut.keys() - self.survey.unheard)
        engines = {switch for switch, settings in self.switches.items() if settings.reduce_slots}

        def engines_next_to(address: int) -> tuple[int, ...]:
            return tuple(far for far in wiring.neighbours[address] if far in engines)

        def is_spine(switch: int) -> bool:
            neighbours = wiring.neighbours[switch]
            return bool(neighbours) and all(map(wiring.is_switch, neighbours))

        return EngineMap(
            of_nic=[engines_next_to(nic) for nic in wiring.nics],
            below_spine={switch: engines_next_to(switch) for switch in sorted(engines) if is_spine(switch)},
        )

    def engines_in_reach(self, bad_cables: Collection[int]) -> EngineMap:
        """The planned map of engines, with only the branches that have a healthy cable."""
        planned = self.engines
        touched = {end for cable in bad_cables for end in self.wiring.ends(cable)}

        def in_reach(address: int, engines: tuple[int, ...]) -> tuple[int, ...]:
            if address not in touched:
                return engines
            channels_to = self.wiring.neighbours[address]
            return tuple(
                engine
                for engine in engines
                if any(cable_of(channel) not in bad_cables for channel in channels_to[engine])
            )

        return EngineMap(
            of_nic=[in_reach(nic, engines) for nic, engines in enumerate(planned.of_nic)],
            below_spine={spine: in_reach(spine, leaves) for spine, leaves in planned.below_spine.items()},
        )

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
        origin = self.layers.document.origin(path)
        return None if origin in self.layers.inherited else origin

    def above_profile(self) -> dict[str, Any]:
        """The part of `written` that no profile supplied."""
        return _restricted(self.written, self.layers.own | {"faults": None})

    def recorded(self) -> Recorded:
        """A source from which to load it again, with other changes or faults, without reading any file."""
        return Recorded(Document.of(self.written, self.name), self.controller)

    def add_live_fault(self, written: dict[str, Any]) -> int:
        """Adds a fault while a job runs, so that the job's record has it too. Returns its number."""
        self.faults.append(read_live_fault(Document.of(written, "fault"), self.wiring, self.switches))
        self.written["faults"] = [*(self.written.get("faults") or ()), written]
        return len(self.faults) - 1


def _slower(switch: SwitchSettings, changes: Mapping[str, Any]) -> SwitchSettings:
    """With those of the changes that make a frame's way through it longer."""
    keys = ("latency", "buffer", "shared_buffer")
    return amended_switch(
        switch, {key: changes[key] for key in keys if changes.get(key, 0) > getattr(switch, key)}
    )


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
    *,
    name: str | None = None,
) -> Topology:
    """`changes` and `faults` are those of a drill or a command. `name` replaces the one that a file gives."""
    own_name, top = _open(source)
    layers = layered(top, changes)
    document = layers.document
    warnings = drop_replaced_costs(layers)
    keys = validate(TopologyFile, document)
    warnings += check_library(keys, layers)
    shape = read_shape(keys.shape, document, is_beside_scale_up=keys.scale_up is not None)
    planned = planned_hardware(keys, shape, document)

    written_faults = _written_faults(keys, document, extra=list(faults))
    warnings += settle_contradictions(keys, shape, [each.entry for each in written_faults], layers)
    require_bounded_matches(keys, planned.wiring, document, written_faults)
    planned = with_overrides(planned, keys.overrides, document)
    check_sizes(keys, planned, document)
    class_of = class_of_each_nic(keys.qos, planned.wiring, document)
    resolved = resolve_faults(written_faults, planned)
    check_changed_links(resolved.faults, planned.links, document)
    for written, fault in zip(written_faults, resolved.faults, strict=True):
        with written.at("set"):
            check_changed_switches(
                fault, Hardware(resolved.laid, planned.links, planned.switches), keys.networks
            )

    found, survey, fleet = bring_up(keys, planned, resolved, document)
    for index, release in enumerate(fleet.releases):
        with document.at("firmware", "releases", index, "set"):
            switches = sorted(release.addresses & found.switches.keys())
            check_switch_changes(release.switch_changes, switches, fleet.trained, keys.networks)
    check_rollouts(written_faults, resolved.faults, fleet, keys.firmware.trusted_keys)
    return Topology(
        name=own_name if name is None else name,
        keys=keys,
        shape=shape,
        planned_wiring=planned.wiring,
        wiring=found.wiring,
        links=found.links,
        switches=found.switches,
        host_overrides=host_overrides(planned.wiring, keys.overrides, document),
        survey=survey,
        fleet=fleet,
        faults=resolved.faults,
        class_of=class_of,
        watched=watched_flows(keys.telemetry, planned.wiring, document),
        controller=layers.controller,
        written=document.data,
        notes=layers.notes + warnings,
        layers=layers,
    )


def changed_topology(
    topology: Topology, changes: Iterable[Change] = (), faults: Iterable[Document] = ()
) -> Topology:
    """A new topology, with the same name and the very same controller."""
    changed = load_topology(topology.recorded(), changes, faults, name=topology.name)
    return dataclasses.replace(changed, notes=list(topology.notes))


def without_faults(topology: Topology) -> Topology:
    """The same fabric with no faults. Cables that were swapped are back in their ports."""
    if any(fault.changes_cabling for fault in topology.faults):
        return changed_topology(topology, [("faults", Document.of([], "faults"))])
    return dataclasses.replace(topology, faults=[])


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


def _written_faults(keys: TopologyFile, document: Document, extra: list[Document]) -> list[WrittenFault]:
    """The file's faults and then the extra ones, which are also written into the document for its record."""
    own = [WrittenFault(entry, document, ("faults", index)) for index, entry in enumerate(keys.faults)]
    for fault in extra:
        embed_image(fault.data, fault, (), [Path()])
    if extra:
        document.data["faults"] = [*(document.data.get("faults") or ()), *(fault.data for fault in extra)]
        for index, fault in enumerate(extra, len(own)):
            document.origins["faults", index] = fault.origin(())
    return own + [WrittenFault(validate(FaultEntry, fault), fault) for fault in extra]
