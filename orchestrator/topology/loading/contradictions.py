"""Two keys of a topology that say different things about one figure."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fabriclab.core.units import format_time
from fabriclab.model.settings import LinkSettings
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.schema import FaultEntry, LinkKeys, TopologyFile
from fabriclab.orchestrator.topology.loading.layers import Layered

# People round a cable's delay, and fibre and copper differ by less than this.
_TOLERANCE = 0.1
# A generated file may have the same two keys on each of thousands of cables.
_MOST_WARNINGS = 3


def settle_contradictions(keys: TopologyFile, faults: list[FaultEntry], layers: Layered) -> list[str]:
    """Refuses those that one command sets. In a file the more exact key wins, and these are the warnings."""
    warnings = []
    for loser, winner, problem in _contradictions(keys, faults):
        error = layers.document.error(loser, f"{problem} ({layers.document.origin(winner)}); leave one out")
        if _is_commanded(loser, layers) and _is_commanded(winner, layers):
            raise error
        # A higher layer's value simply replaces what a lower one implies.
        source = _source_of(loser, layers)
        if source is not None and source == _source_of(winner, layers):
            warnings.append(str(error))
    return warnings[:_MOST_WARNINGS]


def _is_commanded(path: KeyPath, layers: Layered) -> bool:
    return any(path[:depth] in layers.commanded for depth in range(1, len(path) + 1))


def _source_of(path: KeyPath, layers: Layered) -> str | None:
    """The user's file or mapping that gave the key."""
    origin = layers.document.origin(path)
    return None if origin in layers.inherited else origin.rpartition(":")[0] or origin


def _contradictions(keys: TopologyFile, faults: list[FaultEntry]) -> Iterator[tuple[KeyPath, KeyPath, str]]:
    """Each is the key that would be overruled, the key that overrules it, and what is wrong."""
    for path, link in _link_keys(keys, faults):
        if link is None or link.delay is None or link.length is None:
            continue
        implied = amended(LinkSettings(1, 0), {"length": link.length}).delay
        if not math.isclose(link.delay, implied, rel_tol=_TOLERANCE):
            problem = f"gives a delay of {format_time(implied)}, but delay says {format_time(link.delay)}"
            yield (*path, "length"), (*path, "delay"), problem
    shape = keys.shape
    if shape.dims and "dimensions" in shape.given() and shape.dimensions != len(shape.dims):
        problem = f"is {shape.dimensions}, but dims has {len(shape.dims)}"
        yield ("shape", "dimensions"), ("shape", "dims"), problem


def _link_keys(keys: TopologyFile, faults: list[FaultEntry]) -> Iterator[tuple[KeyPath, LinkKeys | None]]:
    yield ("links",), keys.links
    yield ("shape", "uplinks"), keys.shape.uplinks
    yield ("shape", "scale_up"), keys.shape.scale_up
    for index, cable in enumerate(keys.shape.cables):
        yield ("shape", "cables", index), cable
    for index, override in enumerate(keys.overrides):
        yield ("overrides", index, "set"), override.set
    for index, fault in enumerate(faults):
        yield ("faults", index, "set"), fault.set
