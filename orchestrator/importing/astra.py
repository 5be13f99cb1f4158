"""ASTRA-sim's network YAML: a ring, a switch or a full mesh in each dimension."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, assert_never

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import whole_number
from fabriclab.core.units import parse_rate, parse_time
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.words import ImportFile
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.importing.graph import Graph, Link, require_size
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

# Each dimension has at least two hosts, so more dimensions than this are too many hosts anyway.
_MAX_DIMENSIONS = 16


class _Block(enum.Enum):
    """How the hosts of one group are joined, in ASTRA-sim's words."""

    RING = "Ring"
    SWITCH = "Switch"
    FULLY_CONNECTED = "FullyConnected"


class _Dimension(NamedTuple):
    block: _Block
    size: int
    rate: int
    delay: int


def _parse_block(value: object) -> _Block:
    word = str(value).lower()
    for block in _Block:
        if word == block.value.lower():
            return block
    raise ConfigError(f"'{value!s:.40}' is not a topology; {suggest(word, (each.value for each in _Block))}")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "topology": _parse_block,
    "npus_count": lambda value: whole_number(value, 2, MAX_XPUS),
    "bandwidth": lambda value: parse_rate(f"{value!s:.40}GiB/s"),
    "latency": lambda value: parse_time(f"{value!s:.40}ns"),
}


def _column(document: Document, key: str) -> list[Any]:
    """The key's value for each dimension."""
    given = document.data.get(key)
    first = document.data.get("topology")
    if not given or not isinstance(given, list) or len(given) != len(first):
        raise document.error((key,), "expected a list with an entry for each dimension, such as [8]")
    with document.at(key):
        return list(map(_PARSERS[key], given))


def read_astra(source: ImportFile) -> Graph:
    document = read_yaml(source.path)
    columns = [_column(document, key) for key in _PARSERS]
    dimensions = [_Dimension(*values) for values in zip(*columns, strict=True)]
    hosts = math.prod(each.size for each in dimensions[:_MAX_DIMENSIONS])
    switches = sum(hosts // each.size for each in dimensions if each.block is _Block.SWITCH)
    links = sum(hosts // each.size * _links_in_a_group(each) for each in dimensions)
    require_size(source, 1, hosts=hosts, switches=switches, links=links)
    graph = Graph(hosts=hosts, switches=[], links=[])
    stride = 1
    for number, dimension in enumerate(dimensions, 1):
        is_inner = number < len(dimensions)
        for first in range(hosts):
            if first // stride % dimension.size == 0:
                nics = [f"nic{first + index * stride}" for index in range(dimension.size)]
                _join(graph, nics, dimension, is_inner=is_inner)
        stride *= dimension.size
    if len(dimensions) > 1:
        domains = dimensions[-1].size
        graph.domain_sizes = [hosts // domains] * domains
        source.note(
            "assumed: the last dimension is the scale-out network, and the others are the scale-up one"
        )
    source.note(
        "assumed: each link has its dimension's bandwidth both ways, and GB/s is 2^30 bytes, as in ASTRA-sim"
    )
    if others := [key for key in document.data if key not in _PARSERS]:
        source.note(f"dropped: the keys {', '.join(others):.200}")
    return graph


def _links_in_a_group(dimension: _Dimension) -> int:
    size = dimension.size
    match dimension.block:
        case _Block.RING:
            return size if size > 2 else 1
        case _Block.SWITCH:
            return size
        case _Block.FULLY_CONNECTED:
            return math.comb(size, 2)
        case _:
            assert_never(dimension.block)


def _join(graph: Graph, nics: list[str], dimension: _Dimension, *, is_inner: bool) -> None:
    """Adds the links of one group, and its switch if it has one."""
    match dimension.block:
        case _Block.RING:
            # A ring of two has a single link.
            pairs = list(itertools.pairwise([*nics, nics[0]] if len(nics) > 2 else nics))
        case _Block.SWITCH:
            switch = f"sw{len(graph.switches)}"
            graph.switches.append(switch)
            pairs = [(nic, switch) for nic in nics]
        case _Block.FULLY_CONNECTED:
            pairs = list(itertools.combinations(nics, 2))
        case _:
            assert_never(dimension.block)
    graph.links += [
        Link(pair, rate=dimension.rate, delay=dimension.delay, is_scale_up=is_inner) for pair in pairs
    ]
