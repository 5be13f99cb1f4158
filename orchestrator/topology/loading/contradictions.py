"""Finds two keys of a topology that say different things about one figure."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fabriclab.core.units import format_time
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.faults.keys import FaultKeys
from fabriclab.orchestrator.topology.keys.optics import propagation_delay
from fabriclab.orchestrator.topology.keys.sections import LinkKeys, SwitchKeys
from fabriclab.orchestrator.topology.loading.layers import Layered
from fabriclab.orchestrator.topology.schema import TopologyFile
from fabriclab.orchestrator.topology.shapes.shape import Contradiction, FabricShape, link_keys_in

# People round a cable's delay, and fibre and copper differ by less than this.
_TOLERANCE = 0.1
# A generated file may have the same two keys on each of thousands of cables.
_MOST_WARNINGS = 3


def settle_contradictions(
    keys: TopologyFile, shape: FabricShape, faults: list[FaultKeys], layers: Layered
) -> list[str]:
    """Refuses two such keys from one command. In one file the more exact key wins, with a warning."""
    document = layers.document
    warnings = []
    found = [*_of_lengths(keys, shape, faults), *_of_buffers(keys), *shape.contradictions()]
    for overruled, winner, problem in found:
        error = document.error(overruled, f"{problem} ({document.origin(winner)}); leave one out")
        if _is_commanded(overruled, layers) and _is_commanded(winner, layers):
            raise error
        # Between two layers there is nothing to warn of: the higher one is meant to replace the lower.
        source = _source_of(overruled, layers)
        if source is not None and source == _source_of(winner, layers):
            warnings.append(str(error))
    return warnings[:_MOST_WARNINGS]


def _is_commanded(path: KeyPath, layers: Layered) -> bool:
    return any(path[:depth] in layers.commanded for depth in range(1, len(path) + 1))


def _source_of(path: KeyPath, layers: Layered) -> str | None:
    """The user's file or mapping that gave the key, or None if the user did not."""
    origin = layers.document.origin(path)
    if origin in layers.inherited:
        return None
    file, _, _ = origin.rpartition(":")
    return file or origin


def _of_lengths(keys: TopologyFile, shape: FabricShape, faults: list[FaultKeys]) -> Iterator[Contradiction]:
    """Finds each cable's length that disagrees with a delay beside it."""
    for path, link in _link_keys(keys, shape, faults):
        if link.delay is None or link.length is None:
            continue
        implied = propagation_delay(link.length)
        if not math.isclose(link.delay, implied, rel_tol=_TOLERANCE):
            problem = f"gives a delay of {format_time(implied)}, but delay says {format_time(link.delay)}"
            yield Contradiction(overruled=(*path, "length"), winner=(*path, "delay"), problem=problem)


def _of_buffers(keys: TopologyFile) -> Iterator[Contradiction]:
    """Finds each switch that is given both equal queues and a shared buffer."""
    places: dict[KeyPath, SwitchKeys] = {("switch",): keys.switch}
    if keys.scale_up:
        places["scale_up", "switch"] = keys.scale_up.switch
    for index, override in enumerate(keys.overrides):
        places["overrides", index, "set"] = override.set
    for path, switch in places.items():
        if switch.buffer and switch.shared_buffer:
            problem = "gives each queue its own, but shared_buffer has them share one"
            yield Contradiction(overruled=(*path, "buffer"), winner=(*path, "shared_buffer"), problem=problem)


def _link_keys(
    keys: TopologyFile, shape: FabricShape, faults: list[FaultKeys]
) -> Iterator[tuple[KeyPath, LinkKeys]]:
    yield ("links",), keys.links
    if keys.scale_up:
        yield ("scale_up", "links"), keys.scale_up.links
        if keys.scale_up.shape:
            yield from ((("scale_up", *path), link) for path, link in link_keys_in(keys.scale_up.shape))
    yield from link_keys_in(shape.entry)
    for index, override in enumerate(keys.overrides):
        yield ("overrides", index, "set"), override.set
    for index, fault in enumerate(faults):
        for key, value in fault.given().items():
            if isinstance(value, LinkKeys):
                yield ("faults", index, key), value
