"""Applies a topology's `overrides` to its links and switches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from fabriclab.model.settings import LinkSettings, SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.patterns import match_channels, match_switches
from fabriclab.orchestrator.topology.keys.schema import LinkKeys, Override, SwitchKeys

_Settings = TypeVar("_Settings", LinkSettings, SwitchSettings)
_LINK_KEYS = frozenset(LinkKeys.model_fields)
_SWITCH_KEYS = frozenset(SwitchKeys.model_fields)


def is_for_links(override: Override) -> bool:
    return not _LINK_KEYS.isdisjoint(override.set.model_fields_set)


def apply_overrides(
    overrides: list[Override],
    wiring: Wiring,
    links: list[LinkSettings],
    switches: dict[int, SwitchSettings],
    document: Document,
) -> None:
    """Changes `links`, which is by channel, and `switches`, which is by address."""
    for index, override in enumerate(overrides):
        changes = override.set.given()
        if is_for_links(override) != _SWITCH_KEYS.isdisjoint(changes):
            problem = "give either link keys, such as rate, or switch keys, such as buffer"
            raise document.error(("overrides", index, "set"), problem)
        with document.at("overrides", index, "match"):
            if is_for_links(override):
                _change(links, match_channels(wiring, override.match), partial(amended, changes=changes))
            else:
                _change(switches, match_switches(wiring, override.match), partial(replace, **changes))


def _change(
    settings: list[_Settings] | dict[int, _Settings],
    places: Iterable[int],
    changed: Callable[[_Settings], _Settings],
) -> None:
    """Most places have the same settings, so each distinct set is changed once, and stays shared."""
    done: dict[_Settings, _Settings] = {}
    for place in places:
        old = settings[place]
        new = done.get(old)
        if new is None:
            new = done[old] = changed(old)
        settings[place] = new
