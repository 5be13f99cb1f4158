"""Converts another tool's file into the text of a topology file or a flow file."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_never

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import parse_probability, parse_rate, parse_size
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flows import MAX_FLOWS, flows_as_text
from fabriclab.orchestrator.files.words import ImportFile
from fabriclab.orchestrator.files.writing import as_comment
from fabriclab.orchestrator.importing.astra import read_astra
from fabriclab.orchestrator.importing.connection_matrix import START_UNITS, read_matrix
from fabriclab.orchestrator.importing.distribution import OfferedLoad, draw_flows
from fabriclab.orchestrator.importing.fat_tree import read_fat_tree
from fabriclab.orchestrator.importing.formats import (
    FORMATS_WITH_KEYWORDS,
    Format,
    TopologyFormat,
    TrafficFormat,
    format_named,
    open_source,
    recognise,
)
from fabriclab.orchestrator.importing.graph import Graph, document_of, with_routers
from fabriclab.orchestrator.importing.ns3 import read_hpcc, read_simai
from fabriclab.orchestrator.importing.ns3_flows import read_dcqcn_flows, read_hpcc_flows
from fabriclab.orchestrator.importing.two_networks import document_of_both
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS
from fabriclab.orchestrator.topology.loading.load import load_topology

_FORMATS_OF_OPTION: dict[str, tuple[Format, ...]] = {
    "topology": (TrafficFormat.HPCC, TrafficFormat.DCQCN),
    "packet_size": (TrafficFormat.DCQCN, TrafficFormat.DISTRIBUTION),
    "start_unit": (TrafficFormat.MATRIX,),
    **dict.fromkeys(("ranks", "count", "load", "rate", "seed"), (TrafficFormat.DISTRIBUTION,)),
}
_LINE_WIDTH = 110


@dataclass
class Imported:
    format: str
    counts: dict[str, int]
    notes: list[str]
    warnings: list[str]
    text: str


def convert(path: Path, named: str | None, options: Mapping[str, str], spell: Spelling = str) -> Imported:
    """`named` is the format, or None to recognise it. `options` are the command's, as they were typed."""
    source = open_source(path)
    file_format = recognise(source) if named is None else format_named(named, spell("format"))
    for key in options:
        if file_format not in _FORMATS_OF_OPTION[key]:
            others = " and ".join(_FORMATS_OF_OPTION[key])
            raise ConfigError(
                f"{spell(key)}: is only for {others}, and {path} is {file_format}; leave it out"
            )
    first_row = source.body()[0]
    if file_format not in FORMATS_WITH_KEYWORDS and first_row is not source.lines[0]:
        source.note(f"dropped: the titles above line {first_row[0].line}")
    if isinstance(file_format, TopologyFormat):
        counts, text = _as_topology_file(_read_graph(source, file_format), source)
    else:
        counts, text = _as_flow_file(_read_flows(source, file_format, options, spell), source)
    if source.text[-1].isdecimal():
        last_word = source.lines[-1][-1].text
        source.note(f"assumed: it is whole, though it stops at {last_word:.40} with no end of line")
    return Imported(
        format=file_format.value,
        counts=counts,
        notes=source.notes,
        warnings=source.warnings,
        text=_heading(source, file_format) + text,
    )


def _heading(source: ImportFile, file_format: Format) -> str:
    """A comment that says where the file came from, and repeats the notes and warnings."""
    lines = [f"Imported from {source.path.name} ({file_format})."]
    for remark in [*source.notes, *(f"warning: {each}" for each in source.warnings)]:
        lines += textwrap.wrap(remark, _LINE_WIDTH - len("# "), subsequent_indent="  ")
    return as_comment(*lines)


def _read_graph(source: ImportFile, file_format: TopologyFormat) -> Graph:
    match file_format:
        case TopologyFormat.HPCC:
            return read_hpcc(source)
        case TopologyFormat.SIMAI:
            return read_simai(source)
        case TopologyFormat.ASTRA:
            return read_astra(source)
        case TopologyFormat.FAT_TREE:
            return read_fat_tree(source)
        case _:
            assert_never(file_format)


def _as_topology_file(graph: Graph, source: ImportFile) -> tuple[dict[str, int], str]:
    if graph.domain_sizes:
        document = document_of_both(graph, source)
    else:
        document = document_of(with_routers(graph, source))
    source.note(
        "assumed: the buffers, hosts and transport of the profile plain, and switches that do not reduce"
    )
    with option(f"{source.path}:1: cannot be a fabric"):
        wiring = load_topology(copy.deepcopy(document)).wiring
    counts = {"xpus": wiring.xpus, "switches": len(wiring.switches), "cables": wiring.cables}
    return counts, "".join(f"{line}\n" for line in _lines(document, indent=""))


def _lines(keys: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in keys.items():
        if key in ("shape", "scale_up"):
            yield f"{indent}{key}:"
            yield from _lines(value, indent + "  ")
        elif key == "cables" and value:
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {_inline(cable)}" for cable in value)
        elif key == "switches":
            line = f"{key}: {_inline(value)}"
            yield from textwrap.wrap(
                line, _LINE_WIDTH, initial_indent=indent, subsequent_indent=indent + "  "
            )
        else:
            yield f"{indent}{key}: {_inline(value)}"


def _inline(value: Any) -> str:
    """The value in YAML's flow style. No name of ours needs quotes, and a library would take many seconds."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return str(value)


def _read_flows(
    source: ImportFile, file_format: TrafficFormat, options: Mapping[str, str], spell: Spelling
) -> list[Flow]:
    graph = _graph_in(Path(options["topology"]), spell) if "topology" in options else None
    match file_format:
        case TrafficFormat.HPCC:
            return read_hpcc_flows(source, graph)
        case TrafficFormat.DCQCN:
            with option(spell("packet_size")):
                packet_size = _parse_packet_size(options["packet_size"]) if "packet_size" in options else None
            return read_dcqcn_flows(source, graph, packet_size)
        case TrafficFormat.MATRIX:
            unit = options.get("start_unit")
            if unit is not None and unit.lower() not in START_UNITS:
                problem = f"'{unit:.40}' is not one of htsim's; use ps or us"
                raise ConfigError(f"{spell('start_unit')}: {problem}")
            return read_matrix(source, unit and unit.lower())
        case TrafficFormat.DISTRIBUTION:
            return draw_flows(source, _offered_load(options, spell))
        case _:
            assert_never(file_format)


def _as_flow_file(flows: list[Flow], source: ImportFile) -> tuple[dict[str, int], str]:
    if not flows:
        source.warnings.append("it has no flows, so there is nothing to run")
    ranks = max((max(flow.src, flow.dst) + 1 for flow in flows), default=0)
    counts = {"flows": len(flows), "ranks": ranks, "bytes": sum(flow.size for flow in flows)}
    return counts, flows_as_text(flows)


def _graph_in(path: Path, spell: Spelling) -> Graph:
    source = open_source(path)
    file_format = recognise(source)
    if file_format is not TopologyFormat.HPCC and file_format is not TopologyFormat.SIMAI:
        remedy = "name the ns-3 topology that the flows were written for"
        raise ConfigError(f"{spell('topology')}: {path} is {file_format}; {remedy}")
    return _read_graph(source, file_format)


def _parse_packet_size(text: str) -> int:
    return whole_number(parse_size(text), 1, 2**20)


def _parse_load(text: str) -> float:
    load = parse_probability(text)
    if load < 1e-6:
        raise ConfigError("must be above 0; try 30%")
    return load


def _offered_load(options: Mapping[str, str], spell: Spelling) -> OfferedLoad:
    parsers: dict[str, Callable[[str], Any]] = {
        "ranks": lambda text: whole_number(text, 2, MAX_XPUS),
        "count": lambda text: whole_number(text, 1, MAX_FLOWS),
        "load": _parse_load,
        "rate": parse_rate,
        "packet_size": _parse_packet_size,
        "seed": lambda text: whole_number(text, 0, 2**64 - 1),
    }
    given = {}
    for key, text in options.items():
        with option(spell(key)):
            field = "flows" if key == "count" else key
            given[field] = parsers[key](text)
    return OfferedLoad(**given)
