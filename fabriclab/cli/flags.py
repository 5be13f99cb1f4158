"""The flags that several commands share."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.faults.entries import parse_fault
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.yaml_reader import parse_value
from fabriclab.orchestrator.topology.load import Topology, load_topology


def spell_flag(key: str) -> str:
    return "--param" if key == "params" else "--" + key.replace("_", "-")


def assignments(flag: str, texts: Iterable[str], *, keep_case: bool = False) -> list[tuple[str, Document]]:
    pairs = []
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"{flag} {text}: write it as KEY=VALUE")
        pairs.append((key.strip(), parse_value(value, f"{flag} {text}", keep_case=keep_case)))
    return pairs


def topology_from(name: str, changes: Iterable[str], faults: Iterable[str]) -> Topology:
    return load_topology(
        name, assignments("--set", changes), [parse_fault(text, "--fault") for text in faults]
    )
