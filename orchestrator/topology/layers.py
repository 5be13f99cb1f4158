"""Lays settings over each other: the plain profile, the topology's own, its file, a command's changes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fabriclab.core.errors import suggest
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.controllers import read_controller
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.shapes.kinds import keys_of

_BASE = "plain"
_MAX_PROFILES = 8
# A key that is given wins over one from a lower layer that would otherwise overrule it.
_OUTDATES = (
    ("links", "length", "delay"),
    ("links", "optics", "ber"),
    ("shape", "dimensions", "dims"),
    ("transport", "congestion", "congestion_source"),
)


def layered(written: Document, changes: Iterable[tuple[str, Document]], folder: Path) -> Document:
    """`folder` is where the file is, and so where the files that it names are looked for first."""
    changes = list(changes)
    for key, value in changes:
        section, _, inner = key.strip().lower().partition(".")
        _drop_outdated(written.data, {section: {inner: value.data} if inner else value.data})
    for key, value in changes:
        written.assign(key, value)
    return _over_its_profile(written, folder, 0)


def _over_its_profile(written: Document, folder: Path, depth: int) -> Document:
    _embed_controller(written, folder)
    name, bundled = str(written.data.get("profile") or _BASE).strip(), catalog.profiles()
    path = bundled.get(name.lower()) or _beside(folder, name)
    if name.lower() not in bundled and not os.path.isfile(path):  # noqa: PTH113
        raise written.error(("profile",), f"'{name}' is not a profile or a file; {suggest(name, bundled)}")
    if depth > _MAX_PROFILES:
        raise written.error(("profile",), "profiles name each other in a circle; leave one out")
    below = read_yaml(path)
    if path != bundled[_BASE]:
        below = _over_its_profile(below, path.parent, depth + 1)
    # All figures end up in this document, so a record of it needs no user's file.
    written.data["profile"] = name.lower() if name.lower() in bundled else below.data["profile"]
    _drop_outdated(below.data, written.data)
    below.overlay(written)
    return below


def _drop_outdated(lower: dict[str, Any], upper: dict[str, Any]) -> None:
    for section, newer, older in _OUTDATES:
        if newer in _section(upper, section):
            _section(lower, section).pop(older, None)
    shape = _section(lower, "shape")
    if (kind := _section(upper, "shape").get("kind")) and _tidy(kind) != _tidy(shape.get("kind", kind)):
        for key in set(shape) - set(keys_of(_tidy(kind))):
            del shape[key]


def _tidy(kind: object) -> str:
    return str(kind).strip().lower().replace("_", "-")


def _section(data: dict[str, Any], name: str) -> dict[str, Any]:
    return part if isinstance(part := data.get(name), dict) else {}


def _embed_controller(document: Document, folder: Path) -> None:
    """A controller's text becomes part of the topology, and so goes wherever that goes."""
    transport = _section(document.data, "transport")
    name = str(transport.get("congestion")).strip()
    if name.endswith(".py") and "congestion_source" not in transport:
        with document.at("transport", "congestion"):
            transport["congestion_source"] = read_controller(_beside(folder, name))


def _beside(folder: Path, name: str) -> Path:
    # Unlike pathlib's, this says False for a name that is too long.
    return folder / name if os.path.isfile(folder / name) else Path(name)  # noqa: PTH113
