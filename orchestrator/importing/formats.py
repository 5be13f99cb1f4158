"""Tells the formats apart, and refuses those that are known but not read."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import click

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.text import read_bytes, read_text
from fabriclab.orchestrator.importing.astra import read_astra
from fabriclab.orchestrator.importing.distribution import is_distribution
from fabriclab.orchestrator.importing.fat_tree import read_fat_tree
from fabriclab.orchestrator.importing.graph import Graph
from fabriclab.orchestrator.importing.ns3 import read_hpcc, read_simai
from fabriclab.orchestrator.importing.ns3_flows import is_surely_dcqcns, require_one_reading
from fabriclab.orchestrator.importing.source import ImportFile, is_number

MAX_FILE_BYTES = 16 * 2**20
HPCC = "hpcc-topology"
SIMAI = "simai-topology"
ASTRA = "astra-network"
FAT_TREE = "htsim-topo"
TOPOLOGIES: dict[str, Callable[[ImportFile], Graph]] = {
    HPCC: read_hpcc,
    SIMAI: read_simai,
    ASTRA: read_astra,
    FAT_TREE: read_fat_tree,
}
HPCC_FLOWS = "hpcc-flows"
DCQCN_FLOWS = "dcqcn-flows"
MATRIX = "htsim-cm"
DISTRIBUTION = "flow-size-cdf"
FORMATS = (*TOPOLOGIES, HPCC_FLOWS, DCQCN_FLOWS, MATRIX, DISTRIBUTION)
OF_NUMBERS = HPCC, SIMAI, HPCC_FLOWS, DCQCN_FLOWS, DISTRIBUTION

_NOT_YET = "and workloads are not imported; use --workload, or write it as a program"
_REFUSED = {
    r"(?i)\A\s*(micro|data|model|hybrid_\w+)\b[^\n]*\n\s*\d+\s*\n": (
        f"is a workload of SimAI or ASTRA-sim, {_NOT_YET}"
    ),
    r'"(scheduling-policy|[\w-]+-implementation[\w-]*)"': (
        "is ASTRA-sim's system JSON, which has no network; import the network's YAML, and use --algo"
    ),
    r'"(topologies-per-dim|logical-dims)"': (
        "is ASTRA-sim's network in JSON; write it as its YAML, or import its ns-3 topology"
    ),
    r"(?m)^#.*(nThread \d|\balgbw\b)": "is a log of nccl-tests; give it to calibrate, or to bench --against",
    r"(?m)^(profile|shape):|^src,dst,size": "is a file of fabriclab's already; use it as it is",
}
_HEAD = 8192


def open_source(path: Path) -> ImportFile:
    raw = read_bytes(path, MAX_FILE_BYTES)
    if path.name.lower().endswith((".et", ".et.gz")):
        raise ConfigError(f"{path}: is a Chakra trace, {_NOT_YET}")
    if raw.startswith(b"\x1f\x8b"):
        raise ConfigError(f"{path}: is compressed; unpack it with gunzip")
    # Text that was copied from a terminal may have its colour codes.
    text = click.unstyle(read_text(path, MAX_FILE_BYTES))
    if re.search(r"[\x01-\x08\x0e-\x1f]", text):
        raise ConfigError(f"{path}: is not a text file; of binary formats none is imported")
    source = ImportFile(path, text)
    if not source.lines:
        raise source.error(1, "the file is empty; name one that has a topology or flows")
    return source


def recognise(source: ImportFile) -> str:
    for pattern, problem in _REFUSED.items():
        if re.search(pattern, source.text[:_HEAD]):
            raise source.error(1, problem)
    head, *rest = source.body()
    if is_distribution(source):
        return DISTRIBUTION
    if len(head) == 1 and is_number(head[0]):
        if is_surely_dcqcns(source):
            return DCQCN_FLOWS
        require_one_reading(source)
        return HPCC_FLOWS
    # Six numbers twice over are flows that have lost their count.
    by_width = {2: DISTRIBUTION, 3: HPCC} | (
        {} if rest and len(rest[0]) == 6 and is_number(head[-1]) else {6: SIMAI}
    )
    if is_number(head[0]) and len(head) in by_width:
        return by_width[len(head)]
    keys = {words[0].text.lower().partition(":")[0] for words in source.lines[:200]}
    if keys & {"topology", "npus_count"} and ":" in source.text:
        return ASTRA
    if keys & {"tiers", "podsize", "tier"}:
        return FAT_TREE
    if "connections" in keys:
        return MATRIX
    if len(head) == 2 and rest and all(map(is_number, rest[-1])):
        return DISTRIBUTION
    raise source.error(
        head[0].line, f"is in no format that is known; name one with --format: {', '.join(FORMATS)}"
    )
