"""htsim's connection matrix (`.cm`): some counts, and then flows such as `0->1 start 0 size 2000`."""

from __future__ import annotations

import re

from fabriclab.core.errors import suggest
from fabriclab.core.units import US
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.files.words import ANY_COUNT, ImportFile, Word
from fabriclab.orchestrator.importing.traffic import MAX_SIZE, flow_count, start_time
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

START_UNITS = {"ps": 1, "us": US}
_COUNTS = ("nodes", "connections", "triggers", "failures")
# What can follow the two ends of a flow.
_KEYS_WITH_A_VALUE = ("size", "start", "id", "prio")
_KEYS = (*_KEYS_WITH_A_VALUE, "addon", "msg")
_NO_TRIGGERS = (
    "triggers make one flow wait for another, which a flow file cannot say; write that as a program"
)
_NO_FAILURES = (
    "failure: a flow file cannot cut a link, and without that the flows would run on a healthy fabric; "
    "delete these lines and 'Failures', and give each to run as a fault, such as --fault down=spine0-core1"
)


def read_matrix(source: ImportFile, start_unit: str | None) -> list[Flow]:
    counts: dict[str, Word] = {}
    flows: list[Flow] = []
    for words in source.lines:
        key = words[0].text.lower()
        line = words[0].line
        declares_no_triggers = key == "triggers" and words[-1].text == "0"
        if not declares_no_triggers and any("trigger" in word.text.lower() for word in words):
            raise source.error(line, _NO_TRIGGERS)
        if key in _COUNTS and len(words) == 2:
            counts[key] = words[1]
            if key == "connections":
                flow_count(source, words[1])
        elif key == "failure":
            raise source.error(line, _NO_FAILURES)
        elif "nodes" not in counts or "connections" not in counts:
            raise source.error(line, "expected the lines 'Nodes N' and 'Connections N' first; add them")
        elif len(flows) == MAX_FLOWS:
            raise source.error(line, f"more than {MAX_FLOWS:,} flows; import a part of it")
        else:
            nodes = source.whole(counts["nodes"], "Nodes", least=1, most=MAX_XPUS)
            flows.append(_connection(source, words, nodes, start_unit))
    _check_counts(source, counts, len(flows))
    return flows


def _check_counts(source: ImportFile, counts: dict[str, Word], flows: int) -> None:
    if "connections" not in counts:
        raise source.error(source.lines[-1][0].line, "it has no line 'Connections N'; add it")
    declared = flow_count(source, counts["connections"])
    if declared != flows:
        raise source.error(
            counts["connections"].line,
            f"it declares {declared:,} connections and holds {flows:,}; mend the count, or the file",
        )
    if "failures" in counts and source.whole(counts["failures"], "Failures", most=ANY_COUNT):
        raise source.error(counts["failures"].line, "Failures: it holds none; mend the count, or the file")


def _connection(source: ImportFile, words: list[Word], nodes: int, start_unit: str | None) -> Flow:
    line = words[0].line
    found = re.fullmatch(r"(\S+) ?-> ?(\S+)(.*)", " ".join(word.text for word in words[:100]))
    if not found:
        raise source.error(line, "expected a flow; write it like '0->1 start 0 size 2000000'")
    *ends, rest = found.groups()
    given = _keys_of_flow(source, rest, line)
    for key in sorted(given.keys() & {"prio", "addon"}):
        source.note(f"dropped: {key}")
    if "msg" in given:
        source.note("assumed: each message of one flow id is a put of its own")
    if start_unit is None and source.number(given["start"], "start"):
        problem = "start: is picoseconds to htsim's NDP and EQDS, and microseconds to its UEC and Swift"
        raise source.error(line, f"{problem}; say which with --start-unit ps or us")
    src, dst = (source.whole(Word(text, line), "a node", most=nodes - 1) for text in ends)
    start = start_time(source, given["start"], START_UNITS[start_unit or "ps"])
    size = source.whole(given["size"], "size", most=MAX_SIZE)
    if not size:
        problem = "size: 0 is a flow that htsim sends until the simulation ends, which a flow file cannot say"
        raise source.error(line, f"{problem}; write the bytes that it should send")
    return Flow(src, dst, size, start)


def _keys_of_flow(source: ImportFile, text: str, line: int) -> dict[str, Word]:
    """The value of each key in the text that follows a flow's ends. It is empty if the key takes none."""
    given: dict[str, Word] = {}
    words = iter(text.lower().split())
    for key in words:
        if key not in _KEYS or key in given:
            remedy = "keep one" if key in given else suggest(key[:40], _KEYS)
            raise source.error(line, f"{key:.40}: is unknown, or given twice; {remedy}")
        value = next(words, "") if key in _KEYS_WITH_A_VALUE else ""
        given[key] = Word(value, line)
    for key in ("size", "start"):
        if key not in given:
            raise source.error(line, f"the flow has no {key}; add it")
    return given
