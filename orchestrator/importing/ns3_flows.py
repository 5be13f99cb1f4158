"""The flow files of ns-3's RDMA simulators: a count, and then a row for each flow.

| HPCC     | src dst priority port bytes start   |
| ConWeave | src dst priority bytes start        |
| DCQCN    | src dst priority packets start stop |
"""

from __future__ import annotations

from fractions import Fraction

from fabriclab.core.units import SECOND, format_rate, format_size, format_time
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.words import ImportFile, Word, is_number
from fabriclab.orchestrator.importing.graph import Graph
from fabriclab.orchestrator.importing.traffic import MAX_SIZE, flow_count, start_time
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

# The DCQCN simulator's PACKET_PAYLOAD_SIZE, unless its configuration gives another.
_DCQCN_PACKET_SIZE = 1000
# The rate of the links in the DCQCN paper, for flows that are imported without their topology.
_DCQCN_RATE = 40 * 10**9


def _rising_rows(source: ImportFile, width: int) -> list[list[Word]]:
    """The rows of that width if most end in two rising numbers, as bytes and seconds hardly would."""
    rows = [row for row in source.body()[1:] if len(row) == width and all(map(is_number, row))]
    rising = [row for row in rows if Fraction(row[-2].text) <= Fraction(row[-1].text)]
    return rows if 2 * len(rising) > len(rows) else []


def is_surely_dcqcns(source: ImportFile) -> bool:
    """HPCC reads its fifth column as an integer, so a decimal point there decides."""
    return any("." in row[4].text for row in _rising_rows(source, width=6))


def require_one_reading(source: ImportFile) -> None:
    """Refuses a file that could be either HPCC's or the DCQCN simulator's."""
    if rows := _rising_rows(source, width=6):
        raise source.error(
            rows[0][0].line,
            "could end in HPCC's 'port size start' or in the DCQCN simulator's 'packets start stop'; "
            "say which with --format hpcc-flows or --format dcqcn-flows",
        )


def read_hpcc_flows(source: ImportFile, graph: Graph | None) -> list[Flow]:
    if is_surely_dcqcns(source):
        problem = "ends in a start and a stop, as the DCQCN simulator's flows do; use --format dcqcn-flows"
        raise source.error(source.body()[1][0].line, problem)
    short_rows = _rising_rows(source, width=5)
    if short_rows and not any("." in row[-1].text for row in short_rows):
        problem = "seems to end in a port and a size, with no start; add the start, in seconds such as 2.0"
        raise source.error(short_rows[0][0].line, problem)
    flows = []
    for record in _records(source, "src dst priority port size start", widths=(5, 6), unit="byte"):
        for word in record[2:-2]:
            source.whole(word, "a priority or a port", most=2**32)
        size = source.whole(record[-2], "size", most=MAX_SIZE)
        flows.append(_flow(source, record, graph, size=size, start=record[-1]))
    if flows:
        source.note("dropped: priority groups and ports")
    return _from_the_first(source, flows)


def read_dcqcn_flows(source: ImportFile, graph: Graph | None, packet_size: int | None) -> list[Flow]:
    if packet_size is None:
        packet_size = _DCQCN_PACKET_SIZE
        source.note(f"assumed: packets of {packet_size:,} bytes; give PACKET_PAYLOAD_SIZE as --packet-size")
    rates = graph.rates_of_hosts() if graph else {}
    flows = []
    for record in _records(source, "src dst priority packets start stop", widths=(6,), unit="packet"):
        priority, packets, start, stop = record[2:]
        source.whole(priority, "a priority", most=2**32)
        size = packet_size * source.whole(packets, "packets", most=MAX_SIZE // packet_size)
        flow = _flow(source, record, graph, size=size, start=start)
        rate = rates.get(flow.src, _DCQCN_RATE)
        seconds = source.number(stop, "stop") - source.number(start, "start")
        if 8 * size > rate * seconds:
            remedy = "lower its packets" if graph else "lower its packets, or give its links with --topology"
            raise source.error(
                stop.line,
                f"{format_size(size)} cannot be sent at {format_rate(rate)} before the stop at "
                f"{stop.text} s, and a flow file cannot cut a flow off; {remedy}",
            )
        flows.append(flow)
    source.note("dropped: priority groups, and stops, each of which leaves its flow time to finish")
    return _from_the_first(source, flows)


def _records(source: ImportFile, form: str, *, widths: tuple[int, ...], unit: str) -> list[list[Word]]:
    head, *lines = source.body()
    if len(head) != 1:
        raise source.error(head[0].line, "expected the count of flows alone on this line")
    count = flow_count(source, head[0])
    width = len(lines[0]) if lines and len(lines[0]) in widths else widths[-1]
    for words in lines[:count]:
        if is_number(words[0]) and len(words) != width:
            others = "" if words is lines[0] else f", and the first flow {width}"
            problem = f"has {len(words)} columns{others}; write every flow as '{form}'"
            raise source.error(words[0].line, problem)
    for named in source.units_in_titles():
        if not named.text.lower().startswith(unit):
            problem = f"a title speaks of {named.text}, but this format has {unit}s and seconds"
            raise source.error(named.line, f"{problem}; convert the columns, or delete the title")
    return source.counted_records(lines, count=count, width=width, what="flow")


def _flow(source: ImportFile, record: list[Word], graph: Graph | None, *, size: int, start: Word) -> Flow:
    src = _rank(source, record[0], "src", graph)
    dst = _rank(source, record[1], "dst", graph)
    return Flow(src, dst, size, start_time(source, start, SECOND))


def _rank(source: ImportFile, word: Word, what: str, graph: Graph | None) -> int:
    if graph is None:
        source.note(
            "assumed: node ids are ranks, which holds if the switches' ids come last; else give --topology"
        )
        return source.whole(word, what, most=MAX_XPUS - 1)
    node = source.whole(word, what, most=10**9)
    if node not in graph.rank_of:
        raise source.error(word.line, f"{what}: node {node} is no host of that topology; name the flows' own")
    return graph.rank_of[node]


def _from_the_first(source: ImportFile, flows: list[Flow]) -> list[Flow]:
    """Shifts the starts so that the first is at 0."""
    first = min((flow.start for flow in flows), default=0)
    if first:
        source.note(f"shifted: starts count from the first, which was at {format_time(first)}")
    return [Flow(flow.src, flow.dst, flow.size, flow.start - first) for flow in flows]
