"""The firmware of a fabric's NICs and switches, and the settings that follow from any choice of versions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabriclab.model.channels import cable_of, channels_of
from fabriclab.model.settings import LinkSettings, SwitchSettings
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.firmware.compatibility import Rule, Ruling, Side, apply_matrix
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.buffers import amended_switch
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.firmware_keys import ReleaseKeys
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.keys.sections import FIXED_LINK_KEYS, FIXED_SWITCH_KEYS, LinkKeys

# By address. A device that states no version is left out.
Versions = Mapping[int, str]


class Release(NamedTuple):
    addresses: set[int]
    # The versions that it stands for, as a condition.
    firmware: str
    link_changes: dict[str, Any]
    switch_changes: dict[str, Any]

    def is_run_by(self, address: int, versions: Versions) -> bool:
        return address in self.addresses and satisfies(versions.get(address), self.firmware)


def read_releases(entries: Sequence[ReleaseKeys], planned: Hardware, document: Document) -> list[Release]:
    wiring = planned.wiring
    releases = []
    for index, entry in enumerate(entries):
        path = ("firmware", "releases", index)
        with document.at(*path, "match"):
            addresses = wiring.addresses_of(match_devices(wiring, entry.match or ["*"]))
        changes = entry.set.given()
        if not changes:
            raise document.error((*path, "set"), "is empty; give switch or link keys, such as {latency: 5us}")
        of_links = {key: value for key, value in changes.items() if key in LinkKeys.model_fields}
        of_switches = {key: value for key, value in changes.items() if key not in of_links}
        for key in changes:
            if key in (*FIXED_LINK_KEYS, *FIXED_SWITCH_KEYS):
                problem = "cannot change during a job; put it under overrides, or in a rule of compatibility"
                raise document.error((*path, "set", key), problem)
            if key in of_switches and not any(map(wiring.is_switch, addresses)):
                raise document.error((*path, "set", key), "is for switches; match some, as in spine*")
        with document.at(*path, "set"):
            for link in {planned.links[each] for one in addresses for each in wiring.channels_from(one)}:
                amended(link, of_links)
        releases.append(Release(addresses, entry.firmware, of_links, of_switches))
    return releases


@dataclass(frozen=True, kw_only=True)
class Fleet:
    # The hardware as it would run if firmware made no difference.
    trained: Hardware
    releases: Sequence[Release]
    # Those with which a job starts.
    versions: Versions = field(default_factory=dict)
    matrix: Sequence[Rule] = ()
    sides: Sequence[Side] = ()
    # The cables that are out of service whatever the firmware.
    untrained: Collection[int] = ()

    def ruling(self, versions: Versions) -> Ruling:
        return apply_matrix(self.matrix, self.trained.wiring, self.sides, versions)

    def ruling_around(self, addresses: Iterable[int], versions: Versions) -> Ruling:
        """What the matrix makes of these devices, and of their neighbours beside them."""
        wiring = self.trained.wiring
        cables = {cable for address in addresses for cable in wiring.cables_at(address)}
        sides = sorted(side for cable in cables for side in self._sides_by_cable.get(cable, ()))
        return apply_matrix(self.matrix, wiring, sides, versions)

    @cached_property
    def _sides_by_cable(self) -> dict[int, list[Side]]:
        sides: dict[int, list[Side]] = {}
        for side in self.sides:
            sides.setdefault(side.cable, []).append(side)
        return sides

    def channels_at(self, addresses: Iterable[int]) -> set[int]:
        """Both directions of all their cables."""
        cables = {cable for address in addresses for cable in self.trained.wiring.cables_at(address)}
        return {channel for cable in cables for channel in channels_of(cable)}

    def shut_channels(self, ruling: Ruling) -> set[int]:
        untrained = [channel for cable in self.untrained for channel in channels_of(cable)]
        return self.channels_at(ruling.quarantined).union(untrained)

    def link(self, channel: int, versions: Versions, ruling: Ruling) -> LinkSettings:
        cable = cable_of(channel)
        link = self.trained.links[channel]
        for release in self._releases_on(cable):
            if any(release.is_run_by(end, versions) for end in self.trained.wiring.ends(cable)):
                link = amended(link, release.link_changes)
        if (limit := ruling.rate_limits.get(cable, link.rate)) < link.rate:
            link = amended(link, {"rate": limit})
        return replace(link, retry=False) if cable in ruling.without_retry else link

    def switch(self, address: int, versions: Versions, ruling: Ruling) -> SwitchSettings:
        switch = self.trained.switches[address]
        for release in self.releases:
            if release.is_run_by(address, versions):
                switch = amended_switch(switch, release.switch_changes)
        return replace(switch, reduce_slots=0) if address in ruling.without_engine else switch

    def hardware(self, versions: Versions, ruling: Ruling) -> Hardware:
        wiring, links, switches = self.trained
        if not (self.releases or ruling.degraded):
            return self.trained
        return Hardware(
            wiring,
            [self.link(channel, versions, ruling) for channel in range(len(links))],
            {address: self.switch(address, versions, ruling) for address in switches},
        )

    # A rollout may be injected into a job that is running, so lookahead has to allow for every version.

    def possible_links(self, channel: int) -> list[LinkSettings]:
        """The channel's settings with no release, and with each. The matrix only ever slows those down."""
        link = self.trained.links[channel]
        return [link, *(amended(link, each.link_changes) for each in self._releases_on(cable_of(channel)))]

    def possible_latencies(self, switch: int) -> list[int]:
        own = [release.switch_changes for release in self.releases if switch in release.addresses]
        return [
            self.trained.switches[switch].latency,
            *(each["latency"] for each in own if "latency" in each),
        ]

    def _releases_on(self, cable: int) -> list[Release]:
        """Those that could change this cable. One inside an xPU's package belongs to no firmware."""
        wiring = self.trained.wiring
        return [
            release
            for release in self.releases
            if release.link_changes
            and not (wiring.is_inner(cable) or release.addresses.isdisjoint(wiring.ends(cable)))
        ]
