"""Applies a topology's `overrides` to its links and switches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from fabriclab.model.settings import LinkSettings, SwitchSettings
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.patterns import match_channels, match_switches
from fabriclab.orchestrator.topology.keys.sections import LinkKeys, Override, SwitchKeys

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
        with document.at("overrides", index, "match"):
            if is_for_links(override):
                _change(links, match_channels(wiring, override.match), partial(amended, changes=changes))
            else:
                _change(switches, match_switches(wiring, override.match), partial(replace, **changes))
    return Hardware(wiring, links, switches)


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
