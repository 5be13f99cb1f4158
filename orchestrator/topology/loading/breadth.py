"""Bounds how much a topology's patterns match in all, since each match costs time and memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.topology.faults.entries import count_matches
from fabriclab.orchestrator.topology.faults.keys import WrittenFault
from fabriclab.orchestrator.topology.keys.host_links import count_links
from fabriclab.orchestrator.topology.keys.patterns import match_devices, match_switches
from fabriclab.orchestrator.topology.loading.overrides import is_for_links
from fabriclab.orchestrator.topology.schema import TopologyFile

# Enough to match every link direction of the largest fabric several times.
MAX_MATCHES = 4_000_000
# Looking at a name that does not match is about this much cheaper than acting on one that does.
_NAMES_TO_A_MATCH = 4


class _Count(NamedTuple):
    """Where a pattern is written, and how much it matches."""

    document: Document
    path: KeyPath
    matches: int


def require_bounded_matches(
    keys: TopologyFile, wiring: Wiring, document: Document, faults: Iterable[WrittenFault]
) -> None:
    """Counts before anything is applied, and names the entry at which the limit is passed."""
    total = 0
    for count in _counts(keys, wiring, document, faults):
        total += count.matches
        effort = wiring.by_address.effort + wiring.by_device_number.effort
        if total + effort // _NAMES_TO_A_MATCH > MAX_MATCHES:
            problem = f"the patterns up to here match over {MAX_MATCHES:,} link directions and devices in all"
            raise count.document.error(count.path, f"{problem}; use fewer entries, or narrower patterns")


def _counts(
    keys: TopologyFile, wiring: Wiring, document: Document, faults: Iterable[WrittenFault]
) -> Iterator[_Count]:
    """In the order of loading. They end at a bad pattern, which the step that uses it will refuse."""

    def of_devices(section: KeyPath, matches: Iterable[list[str] | None]) -> Iterator[_Count]:
        for index, patterns in enumerate(matches):
            for pattern in patterns or ["*"]:
                yield _Count(document, (*section, index), len(match_devices(wiring, [pattern])))

    with contextlib.suppress(ConfigError):
        for index, override in enumerate(keys.overrides):
            for pattern in override.match:
                if is_for_links(override):
                    matches = count_links(wiring, pattern)
                else:
                    matches = len(match_switches(wiring, [pattern]))
                yield _Count(document, ("overrides", index), matches)
        yield from of_devices(("qos", "classes"), (entry.match for entry in keys.qos.classes))
        for fault in faults:
            for matches in count_matches(fault.entry, wiring):
                yield _Count(fault.document, fault.path, matches)
        yield from of_devices(("devices",), (entry.match for entry in keys.devices))
        yield from of_devices(("compatibility",), (rule.match for rule in keys.compatibility))
