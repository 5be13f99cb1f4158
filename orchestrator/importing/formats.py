"""Tells the formats apart, and refuses those that are known but not read."""

from __future__ import annotations

import enum
import re
from pathlib import Path

import click

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.text import read_bytes, read_text
from fabriclab.orchestrator.files.words import ImportFile, is_number
from fabriclab.orchestrator.importing.distribution import is_distribution
from fabriclab.orchestrator.importing.ns3_flows import is_surely_dcqcns, require_one_reading

MAX_FILE_BYTES = 16 * 2**20


class TopologyFormat(enum.StrEnum):
    HPCC = "hpcc-topology"
    SIMAI = "simai-topology"
    ASTRA = "astra-network"
    FAT_TREE = "htsim-topo"


class TrafficFormat(enum.StrEnum):
    HPCC = "hpcc-flows"
    DCQCN = "dcqcn-flows"
    MATRIX = "htsim-cm"
    DISTRIBUTION = "flow-size-cdf"


Format = TopologyFormat | TrafficFormat
FORMATS: dict[str, Format] = {each.value: each for each in TopologyFormat} | {
    each.value: each for each in TrafficFormat
}
# The other formats are rows of numbers, which may stand below titles.
FORMATS_WITH_KEYWORDS = (TopologyFormat.ASTRA, TopologyFormat.FAT_TREE, TrafficFormat.MATRIX)

_NOT_YET = "and workloads are not imported; replay it with run --trace"
# Files that are known but not read, by a pattern in their first characters.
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
_CHARACTERS_SEARCHED = 8192
_GZIP_MAGIC = b"\x1f\x8b"


def open_source(path: Path) -> ImportFile:
    raw = read_bytes(path, MAX_FILE_BYTES)
    if path.name.lower().endswith((".et", ".et.gz")):
        raise ConfigError(f"{path}: is a Chakra trace, {_NOT_YET}")
    if raw.startswith(_GZIP_MAGIC):
        raise ConfigError(f"{path}: is compressed; unpack it with gunzip")
    # Text that was copied from a terminal may have its colour codes.
    text = click.unstyle(read_text(path, MAX_FILE_BYTES))
    if re.search(r"[\x01-\x08\x0e-\x1f]", text):
        raise ConfigError(f"{path}: is not a text file; of binary formats none is imported")
    source = ImportFile(path, text)
    if not source.lines:
        raise source.error(1, "the file is empty; name one that has a topology or flows")
    return source


def format_named(given: str, option_name: str) -> Format:
    """One word of a format's name will do, if only one format has that word."""
    word = given.strip().lower()
    matching = [name for name in FORMATS if name == word or word in name.split("-")]
    if len(matching) != 1:
        choices = ", ".join(matching or FORMATS)
        raise ConfigError(f"{option_name}: '{given:.40}' is not one format; choose from {choices}")
    return FORMATS[matching[0]]


def recognise(source: ImportFile) -> Format:
    for pattern, problem in _REFUSED.items():
        if re.search(pattern, source.text[:_CHARACTERS_SEARCHED]):
            raise source.error(1, problem)
    if is_distribution(source):
        return TrafficFormat.DISTRIBUTION
    if found := _by_its_first_row(source) or _by_its_keywords(source):
        return found
    first, *rest = source.body()
    if len(first) == 2 and rest and all(map(is_number, rest[-1])):
        return TrafficFormat.DISTRIBUTION
    problem = f"is in no format that is known; name one with --format: {', '.join(FORMATS)}"
    raise source.error(first[0].line, problem)


def _by_its_first_row(source: ImportFile) -> Format | None:
    """The formats of numbers differ in how many words their first row has."""
    first, *rest = source.body()
    if not is_number(first[0]):
        return None
    match len(first):
        case 1:
            if is_surely_dcqcns(source):
                return TrafficFormat.DCQCN
            require_one_reading(source)
            return TrafficFormat.HPCC
        case 2:
            return TrafficFormat.DISTRIBUTION
        case 3:
            return TopologyFormat.HPCC
        case 6:
            # Two rows of six numbers are no header, but flows that have lost their count.
            are_flows = rest and len(rest[0]) == 6 and is_number(first[-1])
            return None if are_flows else TopologyFormat.SIMAI
        case _:
            return None


def _by_its_keywords(source: ImportFile) -> Format | None:
    keys = {words[0].text.lower().partition(":")[0] for words in source.lines[:200]}
    if keys & {"topology", "npus_count"} and ":" in source.text:
        return TopologyFormat.ASTRA
    if keys & {"tiers", "podsize", "tier"}:
        return TopologyFormat.FAT_TREE
    if "connections" in keys:
        return TrafficFormat.MATRIX
    return None
