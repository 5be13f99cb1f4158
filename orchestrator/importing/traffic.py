"""HPCC's flow files and htsim's connection matrices."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fabriclab.core.errors import suggest
from fabriclab.core.units import MAX_TIME, SECOND, US, format_time
from fabriclab.nodes.jobs.spec import Flow
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.importing.source import Source, Word, is_number
from fabriclab.orchestrator.topology.schema import MAX_XPUS

MAX_SIZE = 2**50
START_UNITS = {"ps": 1, "us": US}
_COUNTS = "nodes", "connections", "triggers", "failures"
_VALUED, _BARE = ("size", "start", "id", "prio"), ("addon", "msg")
_NO_TRIGGERS = (
    "triggers make one flow wait for another, which a flow file cannot say; write that as a program"
)


def _count(source: Source, word: Word) -> int:
    if (count := source.whole(word, "the count of flows", 10**15)) > MAX_FLOWS:
        raise source.error(
            word.line, f"it has {count:,} flows, and the limit is {MAX_FLOWS:,}; import a part of it"
        )
    return count


def _start(source: Source, word: Word, unit: int) -> int:
    if (time := round(source.number(word, "start") * unit)) > MAX_TIME:
        raise source.error(word.line, f"start: {word.text} is past the limit of 10 days; check its unit")
    return time


def read_hpcc_flows(source: Source, rank_of: Mapping[int, int] | None) -> list[Flow]:
    head, *lines = source.body()
    if len(head) != 1:
        raise source.error(head[0].line, "expected the count of flows alone on this line")

    def rank(word: Word, what: str) -> int:
        node = source.whole(word, what, MAX_XPUS - 1 if rank_of is None else 10**9)
        if rank_of is not None and node not in rank_of:
            raise source.error(
                word.line, f"{what}: node {node} is no host of that topology; name the flows' own"
            )
        return node if rank_of is None else rank_of[node]

    count, width = _count(source, head[0]), len(lines[0]) if lines else 6
    for words in lines[:count]:
        # ConWeave's have no port.
        if is_number(words[0]) and (len(words) != width or width not in (5, 6)):
            problem = f"has {len(words)} columns; write every flow as 'src dst priority port size start'"
            raise source.error(words[0].line, problem)
    records = source.counted_records(lines, count, width if width == 5 else 6, "flow")
    for record in records:
        for word in record[2:-2]:
            source.whole(word, "a priority or a port", 2**32)
    starts = [_start(source, record[-1], SECOND) for record in records]
    first = min(starts, default=0)
    if first:
        source.note(f"shifted: starts count from the first, which was at {format_time(first)}")
    if records:
        source.note("dropped: priority groups and ports")
    if records and rank_of is None:
        source.note(
            "assumed: node ids are ranks, which holds if the switches' ids come last; else give --topology"
        )
    return [
        Flow(
            rank(each[0], "src"),
            rank(each[1], "dst"),
            source.whole(each[-2], "size", MAX_SIZE),
            start - first,
        )
        for each, start in zip(records, starts, strict=True)
    ]


def read_matrix(source: Source, start_unit: str | None) -> list[Flow]:
    counts: dict[str, Word] = {}
    flows, failures = list[Flow](), 0
    for words in source.lines:
        key, line = words[0].text.lower(), words[0].line
        if any("trigger" in word.text.lower() for word in words) and (
            key != "triggers" or words[-1].text != "0"
        ):
            raise source.error(line, _NO_TRIGGERS)
        if key in _COUNTS and len(words) == 2:
            counts[key] = words[1]
            if key == "connections":
                _count(source, words[1])
        elif key == "failure":
            failures += 1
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
    if (declared := _count(source, counts["connections"])) != len(flows):
        raise source.error(
            counts["connections"].line,
            f"it declares {declared:,} connections and holds {len(flows):,}; mend the count, or the file",
        )
    if "failures" in counts and source.whole(counts["failures"], "Failures", 10**15) != failures:
        raise source.error(
            counts["failures"].line, f"Failures: it holds {failures:,}; mend the count, or the file"
        )
    if failures:
        source.warnings.append(
            f"its failures ({failures:,}) are left out; cut those links with --fault down=LINK"
        )
    return flows


def _connection(source: Source, words: list[Word], nodes: int, start_unit: str | None) -> Flow:
    line = words[0].line
    if not (found := re.fullmatch(r"(\S+) ?-> ?(\S+)(.*)", " ".join(word.text for word in words[:100]))):
        raise source.error(line, "expected a flow; write it like '0->1 start 0 size 2000000'")
    given, rest = dict[str, Word](), iter(found[3].lower().split())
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
    start = _start(source, given["start"], START_UNITS[start_unit or "ps"])
    return Flow(src, dst, source.whole(given["size"], "size", MAX_SIZE), start)
