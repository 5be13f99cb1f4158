"""Applies a topology's `overrides` to its links and switches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from fabriclab.model.channels import cable_of
from fabriclab.model.settings import LinkSettings, SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.buffers import amended_switch
from fabriclab.orchestrator.topology.keys.host_links import match_links, require_host_link_keys
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.patterns import match_switches, names_host_links
from fabriclab.orchestrator.topology.keys.sections import LinkKeys, Override, SwitchKeys
from fabriclab.orchestrator.topology.schema import section_of

_Settings = TypeVar("_Settings", LinkSettings, SwitchSettings)
_LINK_KEYS = frozenset(LinkKeys.model_fields)
_SWITCH_KEYS = frozenset(SwitchKeys.model_fields)


def is_for_links(override: Override) -> bool:
    return not _LINK_KEYS.isdisjoint(override.set.model_fields_set)


def with_overrides(hardware: Hardware, overrides: list[Override], document: Document) -> Hardware:
    wiring = hardware.wiring
    links = list(hardware.links)
    switches = dict(hardware.switches)
    for index, override in enumerate(overrides):
        changes = override.set.given()
        is_for_switches = not _SWITCH_KEYS.isdisjoint(changes)
        if is_for_links(override) == is_for_switches:
            problem = "give either link keys, such as rate, or switch keys, such as buffer"
            raise document.error(("overrides", index, "set"), problem)
        if is_for_switches:
            with document.at("overrides", index, "match"):
                addresses = match_switches(wiring, override.match)
                _change(switches, addresses, partial(amended_switch, changes=changes))
            continue
        with document.at("overrides", index, "match"):
            channels, _ = match_links(wiring, override.match)
        with document.at("overrides", index, "set", defaults=_section_of_links(wiring, channels)):
            _change(links, channels, partial(amended, changes=changes))
    return Hardware(wiring, links, switches)


def _section_of_links(wiring: Wiring, channels: list[int]) -> KeyPath | None:
    """The one `links` section that all these channels take their settings from, if there is one."""
    cables = set(map(cable_of, channels))
    networks = set(map(wiring.network_of_cable, cables))
    if len(networks) != 1 or not cables.isdisjoint(wiring.roles):
        return None
    return (*section_of(networks.pop()), "links")


def host_overrides(
    wiring: Wiring, overrides: list[Override], document: Document
) -> dict[int, dict[str, int]]:
    """By channel, the keys that the overrides give to host links. Their patterns have been checked."""
    by_channel: dict[int, dict[str, int]] = {}
    for index, override in enumerate(overrides):
        patterns = [pattern for pattern in override.match if names_host_links(wiring, pattern)]
        if not patterns:
            continue
        changes = override.set.given()
        for key in changes:
            with document.at("overrides", index, "set", key):
                require_host_link_keys([key])
        _, channels = match_links(wiring, patterns)
        for channel in channels:
            by_channel.setdefault(channel, {}).update(changes)
    return by_channel


def _change(
    settings: list[_Settings] | dict[int, _Settings],
    indices: Iterable[int],
    changed: Callable[[_Settings], _Settings],
) -> None:
    """Most links or switches share their settings, so each distinct set is changed once and stays shared."""
    done: dict[_Settings, _Settings] = {}
    for index in indices:
        old = settings[index]
        new = done.get(old)
        if new is None:
            new = changed(old)
            done[old] = new
        settings[index] = new
