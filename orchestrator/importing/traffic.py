"""htsim's connection matrices, and what every reader of traffic shares."""

from __future__ import annotations

import re

from fabriclab.core.errors import suggest
from fabriclab.core.units import MAX_TIME, US
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.importing.source import ImportFile, Word
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

MAX_SIZE = 2**50
START_UNITS = {"ps": 1, "us": US}
_COUNTS = "nodes", "connections", "triggers", "failures"
_VALUED = ("size", "start", "id", "prio")
_BARE = ("addon", "msg")
_NO_TRIGGERS = (
    "triggers make one flow wait for another, which a flow file cannot say; write that as a program"
)
_NO_FAILURES = (
    "failure: a flow file cannot cut a link, and without that the flows would run on a healthy fabric; "
    "delete these lines and 'Failures', and give each to run as a fault, such as --fault down=spine0-core1"
)


def flow_count(source: ImportFile, word: Word) -> int:
    if (count := source.whole(word, "the count of flows", 10**15)) > MAX_FLOWS:
        raise source.error(
            word.line, f"it has {count:,} flows, and the limit is {MAX_FLOWS:,}; import a part of it"
        )
    return count


def start_time(source: ImportFile, word: Word, unit: int) -> int:
    if (time := round(source.number(word, "start") * unit)) > MAX_TIME:
        raise source.error(word.line, f"start: {word.text} is past the limit of 10 days; check its unit")
    return time


def read_matrix(source: ImportFile, start_unit: str | None) -> list[Flow]:
    counts: dict[str, Word] = {}
    flows: list[Flow] = []
    for words in source.lines:
        key = words[0].text.lower()
        line = words[0].line
        if any("trigger" in word.text.lower() for word in words) and (
            key != "triggers" or words[-1].text != "0"
        ):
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
            flows.append(
                _connection(source, words, source.whole(counts["nodes"], "Nodes", MAX_XPUS, 1), start_unit)
            )
    if "connections" not in counts:
        raise source.error(source.lines[-1][0].line, "it has no line 'Connections N'; add it")
    if (declared := flow_count(source, counts["connections"])) != len(flows):
        raise source.error(
            counts["connections"].line,
            f"it declares {declared:,} connections and holds {len(flows):,}; mend the count, or the file",
        )
    if "failures" in counts and source.whole(counts["failures"], "Failures", 10**15):
        raise source.error(counts["failures"].line, "Failures: it holds none; mend the count, or the file")
    return flows


def _connection(source: ImportFile, words: list[Word], nodes: int, start_unit: str | None) -> Flow:
    line = words[0].line
    if not (found := re.fullmatch(r"(\S+) ?-> ?(\S+)(.*)", " ".join(word.text for word in words[:100]))):
        raise source.error(line, "expected a flow; write it like '0->1 start 0 size 2000000'")
    given = dict[str, Word]()
    rest = iter(found[3].lower().split())
    for key in rest:
        if key not in _VALUED + _BARE or key in given:
            mend = "keep one" if key in given else suggest(key[:40], _VALUED + _BARE)
            raise source.error(line, f"{key:.40}: is unknown, or given twice; {mend}")
        given[key] = Word(next(rest, "") if key in _VALUED else "", line)
    for key in ("size", "start"):
        if key not in given:
            raise source.error(line, f"the flow has no {key}; add it")
    for key in sorted(given.keys() & {"prio", "addon"}):
        source.note(f"dropped: {key}")
    if "msg" in given:
        source.note("assumed: each message of one flow id is a put of its own")
    if start_unit is None and source.number(given["start"], "start"):
        problem = "start: is picoseconds to htsim's NDP and EQDS, and microseconds to its UEC and Swift"
        raise source.error(line, f"{problem}; say which with --start-unit ps or us")
    src, dst = (source.whole(Word(text, line), "a node", nodes - 1) for text in found.groups()[:2])
    start = start_time(source, given["start"], START_UNITS[start_unit or "ps"])
    if not (size := source.whole(given["size"], "size", MAX_SIZE)):
        problem = "size: 0 is a flow that htsim sends until the simulation ends, which a flow file cannot say"
        raise source.error(line, f"{problem}; write the bytes that it should send")
    return Flow(src, dst, size, start)
