"""Bounds how much a topology's patterns match in all, since each match costs time and memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.topology.faults.entries import matches_of
from fabriclab.orchestrator.topology.keys.patterns import match_channels, match_devices, match_switches
from fabriclab.orchestrator.topology.keys.schema import FaultEntry, TopologyFile
from fabriclab.orchestrator.topology.loading.overrides import is_for_links

# Enough to match every link direction of the largest fabric several times.
MAX_MATCHES = 4_000_000
# Looking at a name that does not match is about this much cheaper than acting on one that does.
_NAMES_TO_A_MATCH = 4

_Fault = tuple[FaultEntry, Document, KeyPath]
# Where a pattern is written, and how much it matches.
_Count = tuple[Document, KeyPath, int]


def require_bounded_matches(
    keys: TopologyFile, wiring: Wiring, document: Document, faults: Iterable[_Fault]
) -> None:
    """Counts before anything is applied, and names the entry at which the limit is passed."""
    total = 0
    for source, path, matches in _counts(keys, wiring, document, faults):
        total += matches
        effort = wiring.by_address.effort + wiring.by_device_number.effort
        if total + effort // _NAMES_TO_A_MATCH > MAX_MATCHES:
            problem = f"the patterns up to here match over {MAX_MATCHES:,} link directions and devices in all"
            raise source.error(path, f"{problem}; use fewer entries, or narrower patterns")


def _counts(
    keys: TopologyFile, wiring: Wiring, document: Document, faults: Iterable[_Fault]
) -> Iterator[_Count]:
    """In the order of loading. It ends at a bad pattern, which is refused where it is used."""

    def devices(section: KeyPath, matches: Iterable[list[str] | None]) -> Iterator[_Count]:
        for index, patterns in enumerate(matches):
            for pattern in patterns or ["*"]:
                yield document, (*section, index), len(match_devices(wiring, [pattern]))

    with contextlib.suppress(ConfigError):
        for index, override in enumerate(keys.overrides):
            match = match_channels if is_for_links(override) else match_switches
            for pattern in override.match:
                yield document, ("overrides", index), len(match(wiring, [pattern]))
        yield from devices(("qos", "classes"), (entry.match for entry in keys.qos.classes))
        for fault, source, path in faults:
            for matches in matches_of(fault, wiring):
                yield source, path, matches
        yield from devices(("devices",), (entry.match for entry in keys.devices))
        yield from devices(("compatibility",), (rule.match for rule in keys.compatibility))
