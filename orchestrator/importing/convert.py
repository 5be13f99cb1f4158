"""Another tool's file as the text of one of ours."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.units import parse_probability, parse_rate, parse_size
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flows import MAX_FLOWS, flows_as_text
from fabriclab.orchestrator.files.writing import as_comment
from fabriclab.orchestrator.importing import formats
from fabriclab.orchestrator.importing.distribution import OfferedLoad, draw_flows
from fabriclab.orchestrator.importing.graph import Graph, document_of, with_routers
from fabriclab.orchestrator.importing.ns3_flows import read_dcqcn_flows, read_hpcc_flows
from fabriclab.orchestrator.importing.source import ImportFile
from fabriclab.orchestrator.importing.traffic import START_UNITS, read_matrix
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS
from fabriclab.orchestrator.topology.loading.load import load_topology

_FORMATS_OF_OPTION: dict[str, tuple[str, ...]] = {
    "topology": (formats.HPCC_FLOWS, formats.DCQCN_FLOWS),
    "packet_size": (formats.DCQCN_FLOWS, formats.DISTRIBUTION),
    "start_unit": (formats.MATRIX,),
    **dict.fromkeys(("ranks", "count", "load", "rate", "seed"), (formats.DISTRIBUTION,)),
}


@dataclass
class Imported:
    format: str
    counts: dict[str, int]
    notes: list[str]
    warnings: list[str]
    text: str


def convert(path: Path, named: str | None, options: Mapping[str, str]) -> Imported:
    source = formats.open_source(path)
    name = formats.recognise(source) if named is None else _format_named(named)
    for key in options:
        if name not in _FORMATS_OF_OPTION[key]:
            others = " and ".join(_FORMATS_OF_OPTION[key])
            raise ConfigError(f"{_flag(key)}: is only for {others}, and {path} is {name}; leave it out")
    if name in formats.OF_NUMBERS and (first := source.body()[0]) is not source.lines[0]:
        source.note(f"dropped: the titles above line {first[0].line}")
    counts, text = _topology(source, name) if name in formats.TOPOLOGIES else _flows(source, name, options)
    if source.text[-1].isdecimal():
        source.note(
            f"assumed: it is whole, though it stops at {source.lines[-1][-1].text:.40} with no end of line"
        )
    remarks = [*source.notes, *(f"warning: {each}" for each in source.warnings)]
    wrapped = (line for each in remarks for line in textwrap.wrap(each, 108, subsequent_indent="  "))
    heading = as_comment(f"Imported from {path.name} ({name}).", *wrapped)
    return Imported(name, counts, source.notes, source.warnings, heading + text)


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _format_named(given: str) -> str:
    """One word of it will do, if only one format has that."""
    word = given.strip().lower()
    matching = [each for each in formats.FORMATS if each == word or word in each.split("-")]
    if len(matching) != 1:
        raise ConfigError(
            f"--format: '{given:.40}' is not one format; choose from {', '.join(matching or formats.FORMATS)}"
        )
    return matching[0]


def _topology(source: ImportFile, name: str) -> tuple[dict[str, int], str]:
    graph = with_routers(formats.TOPOLOGIES[name](source), source)
    source.note(
        "assumed: the buffers, hosts and transport of the profile plain, and switches that do not reduce"
    )
    document = document_of(graph)
    with option(f"{source.path}:1: cannot be a fabric"):
        load_topology(copy.deepcopy(document))
    shape = document.pop("shape")
    lines = [f"{key}: {_inline(value)}" for key, value in document.items()]
    lines += ["shape:", "  kind: custom", f"  xpus: {shape['xpus']}"]
    lines += textwrap.wrap(
        f"switches: {_inline(shape['switches'])}", 110, initial_indent="  ", subsequent_indent="    "
    )
    lines += ["  cables:", *(f"    - {_inline(cable)}" for cable in shape["cables"])]
    counts = {"xpus": graph.hosts, "switches": len(graph.switches), "cables": len(graph.links)}
    return counts, "\n".join(lines) + "\n"


def _inline(value: Any) -> str:
    """Every name is our own, so none needs quotes. A YAML library would take many seconds."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_inline(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(_inline, value))}]" if isinstance(value, list) else str(value)


def _flows(source: ImportFile, name: str, options: Mapping[str, str]) -> tuple[dict[str, int], str]:
    flows: list[Flow]
    graph = _graph_in(Path(options["topology"])) if "topology" in options else None
    if name == formats.HPCC_FLOWS:
        flows = read_hpcc_flows(source, graph)
    elif name == formats.DCQCN_FLOWS:
        with option("--packet-size"):
            packet_size = _packet_size(options["packet_size"]) if "packet_size" in options else None
        flows = read_dcqcn_flows(source, graph, packet_size)
    elif name == formats.MATRIX:
        unit = options.get("start_unit")
        if unit is not None and unit.lower() not in START_UNITS:
            raise ConfigError(f"--start-unit: '{unit:.40}' is not one of htsim's; use ps or us")
        flows = read_matrix(source, unit and unit.lower())
    else:
        flows = draw_flows(source, _demand(options))
    if not flows:
        source.warnings.append("it has no flows, so there is nothing to run")
    ranks = max((max(flow.src, flow.dst) + 1 for flow in flows), default=0)
    counts = {"flows": len(flows), "ranks": ranks, "bytes": sum(flow.size for flow in flows)}
    return counts, flows_as_text(flows)


def _graph_in(path: Path) -> Graph:
    source = formats.open_source(path)
    if (name := formats.recognise(source)) not in (formats.HPCC, formats.SIMAI):
        raise ConfigError(
            f"--topology: {path} is {name}; name the ns-3 topology that the flows were written for"
        )
    return formats.TOPOLOGIES[name](source)


def _packet_size(text: str) -> int:
    return whole_number(parse_size(text), 1, 2**20)


def _load(text: str) -> float:
    if (load := parse_probability(text)) < 1e-6:
        raise ConfigError("must be above 0; try 30%")
    return load


def _demand(options: Mapping[str, str]) -> OfferedLoad:
    parsers: dict[str, Any] = {
        "ranks": lambda text: whole_number(text, 2, MAX_XPUS),
        "count": lambda text: whole_number(text, 1, MAX_FLOWS),
        "load": _load,
        "rate": parse_rate,
        "packet_size": _packet_size,
        "seed": lambda text: whole_number(text, 0, 2**64 - 1),
    }
    given = {}
    for key, text in options.items():
        with option(_flag(key)):
            given["flows" if key == "count" else key] = parsers[key](text)
    return OfferedLoad(**given)
