"""ASTRA-sim's network YAML: a ring, a switch or a full mesh in each dimension."""

from __future__ import annotations

import itertools
import math
from typing import Any

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import whole_number
from fabriclab.core.units import parse_rate, parse_time
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.importing.graph import Graph, Link, require_size
from fabriclab.orchestrator.importing.source import ImportFile
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

_RING, _SWITCH, _MESH = _KINDS = "ring", "switch", "fullyconnected"


def _kind(value: object) -> str:
    if (kind := str(value).lower()) not in _KINDS:
        raise ConfigError(
            f"'{value!s:.40}' is not a topology; {suggest(kind, ('Ring', 'Switch', 'FullyConnected'))}"
        )
    return kind


_PARSERS: dict[str, Any] = {
    "topology": _kind,
    "npus_count": lambda value: whole_number(value, 2, MAX_XPUS),
    "bandwidth": lambda value: parse_rate(f"{value!s:.40}GiB/s"),
    "latency": lambda value: parse_time(f"{value!s:.40}ns"),
}


def _column(document: Document, key: str) -> list[Any]:
    given = document.data.get(key)
    first = document.data.get("topology")
    if not given or not isinstance(given, list) or len(given) != len(first):
        raise document.error((key,), "expected a list with an entry for each dimension, such as [8]")
    with document.at(key):
        return list(map(_PARSERS[key], given))


def read_astra(source: ImportFile) -> Graph:
    document = read_yaml(source.path)
    kinds, sizes, rates, delays = (_column(document, key) for key in _PARSERS)
    # More dimensions than this are too many hosts anyway.
    hosts = math.prod(sizes[:16])
    per_group = [
        {_RING: n if n > 2 else 1, _SWITCH: n, _MESH: n * (n - 1) // 2}[k]
        for k, n in zip(kinds, sizes, strict=True)
    ]
    switches = sum(hosts // size for kind, size in zip(kinds, sizes, strict=True) if kind == _SWITCH)
    require_size(
        source,
        1,
        hosts,
        switches,
        sum(hosts // size * each for size, each in zip(sizes, per_group, strict=True)),
    )
    graph = Graph(hosts, [], [])
    for axis, (kind, size, rate, delay) in enumerate(zip(kinds, sizes, rates, delays, strict=True)):
        stride = math.prod(sizes[:axis])
        for first in (host for host in range(hosts) if not host // stride % size):
            group = [f"nic{first + place * stride}" for place in range(size)]
            if kind == _SWITCH:
                graph.switches.append(f"sw{len(graph.switches)}")
                pairs = [(nic, graph.switches[-1]) for nic in group]
            elif kind == _RING and size > 2:
                pairs = list(itertools.pairwise([*group, group[0]]))
            else:
                pairs = list(itertools.combinations(group, 2))
            graph.links += [Link(pair, rate, delay) for pair in pairs]
    source.note(
        "assumed: each link has its dimension's bandwidth both ways, and GB/s is 2^30 bytes, as in ASTRA-sim"
    )
    if others := [key for key in document.data if key not in _PARSERS]:
        source.note(f"dropped: the keys {', '.join(others):.200}")
    return graph
