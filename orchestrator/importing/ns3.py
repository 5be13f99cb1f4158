"""The topologies of HPCC's ns-3 and of SimAI: a header, the switches' ids, and a record for each link."""

from __future__ import annotations

from dataclasses import replace

import networkx as nx

from fabriclab.core.units import parse_probability, parse_rate, parse_time
from fabriclab.orchestrator.files.words import ANY_COUNT, ImportFile, Word
from fabriclab.orchestrator.importing.graph import Graph, Link, require_size

_LINES_SHOWN = 8


def _header(source: ImportFile, form: str) -> list[int]:
    """The numbers in the header, whose words `form` names."""
    words = source.body()[0]
    names = form.split()
    if len(words) != len(names):
        raise source.error(words[0].line, f"the header has {len(words)} words; write it as '{form}'")
    return [
        source.whole(word, name, most=ANY_COUNT)
        for word, name in zip(words, names, strict=True)
        if name != "gpu_type"
    ]


def read_hpcc(source: ImportFile) -> Graph:
    nodes, switches, links = _header(source, "nodes switches links")
    return _graph(source, nodes, {"sw": switches}, links)


def read_simai(source: ImportFile) -> Graph:
    form = "nodes gpus_per_server nvswitches switches links gpu_type"
    nodes, _, nvswitches, switches, links = _header(source, form)
    graph = _graph(source, nodes, {"nvswitch": nvswitches, "sw": switches}, links)
    source.note("dropped: the GPU's type, and the GPUs of a server, which its NVSwitches show")
    return _in_servers(graph, set(graph.switches[:nvswitches]), source)


def _in_servers(graph: Graph, nvswitches: set[str], source: ImportFile) -> Graph:
    """A server is the GPUs that NVSwitches join. The links inside it become the scale-up network."""
    ordinary = set(graph.switches) - nvswitches
    joined: nx.Graph[str] = nx.Graph()
    joined.add_nodes_from(f"nic{rank}" for rank in range(graph.hosts))
    for link in graph.links:
        if not nvswitches.isdisjoint(link.ends):
            if not ordinary.isdisjoint(link.ends):
                problem = "{} is cabled to {}, but no cable may join the two networks".format(*link.ends)
                remedy = "remove that link, or count the NVSwitches as ordinary switches, for one network"
                raise source.error(source.body()[0][0].line, f"{problem}; {remedy}")
            joined.add_edge(*link.ends)
    parts = [part for part in nx.connected_components(joined) if not part <= nvswitches]
    if all(nvswitches.isdisjoint(part) for part in parts):
        return graph
    server_of = {name: number for number, part in enumerate(parts) for name in part}

    # The components come in the order of their first GPUs, so ranks change only if servers are interleaved.
    in_order = sorted(range(graph.hosts), key=lambda rank: server_of[f"nic{rank}"])
    new_rank = {rank: new for new, rank in enumerate(in_order)}
    if in_order != sorted(in_order):
        source.warnings.append(
            "the ids of a server's GPUs do not follow each other, so ranks count server by server; "
            "import flows with --topology"
        )
    names = {f"nic{rank}": f"nic{new}" for rank, new in new_rank.items()}
    links = []
    for link in graph.links:
        one, other = link.ends
        is_inside = one in server_of and server_of[one] == server_of.get(other)
        links.append(
            link._replace(ends=(names.get(one, one), names.get(other, other)), is_scale_up=is_inside)
        )
    source.note("assumed: the NVSwitches, and the links inside a server, are the scale-up network")
    return replace(
        graph,
        links=links,
        rank_of={node: new_rank[rank] for node, rank in graph.rank_of.items()},
        domain_sizes=[len(part - nvswitches) for part in parts],
    )


def _graph(source: ImportFile, nodes: int, switch_counts: dict[str, int], links: int) -> Graph:
    """`switch_counts` says how many switches get each prefix of a name, in the order of their list."""
    head, *lines = source.body()
    switches = sum(switch_counts.values())
    require_size(source, head[0].line, hosts=nodes - switches, switches=switches, links=links)
    if nodes <= switches:
        raise source.error(
            head[0].line, f"{nodes:,} nodes with {switches:,} switches leave no host; mend the header"
        )
    words = [word for line in lines for word in line]
    if len(words) < switches:
        raise source.error(
            source.lines[-1][0].line,
            f"it ends after {len(words):,} of {switches:,} switches' ids; mend the count, or the file",
        )
    names: dict[int, str] = {}
    prefixes = (prefix for prefix, count in switch_counts.items() for _ in range(count))
    for word, prefix in zip(words, prefixes, strict=False):
        node = source.whole(word, "a switch's id", most=nodes - 1)
        if node in names:
            problem = f"switch {node} is listed twice; mend the list, or the count of switches"
            raise source.error(word.line, problem)
        names[node] = f"{prefix}{node}"
    hosts = [node for node in range(nodes) if node not in names]
    rank_of = {node: rank for rank, node in enumerate(hosts)}
    graph = Graph(hosts=len(hosts), switches=list(names.values()), links=[], rank_of=rank_of)
    names |= {node: f"nic{rank}" for node, rank in rank_of.items()}
    records = source.counted_records([words[switches:]], count=links, width=5, what="link")
    graph.links = _last_of_each_pair(source, records, names)
    if any(node != rank for node, rank in rank_of.items()):
        source.note(
            "renumbered: hosts are ranks from 0, in the order of their ids; import flows with --topology"
        )
    return graph


def _last_of_each_pair(source: ImportFile, records: list[list[Word]], names: dict[int, str]) -> list[Link]:
    """These simulators route by a table with one entry for each neighbour, which a later link overwrites."""
    links: dict[frozenset[str], Link] = {}
    line_of: dict[frozenset[str], int] = {}
    unused: list[int] = []
    for record in records:
        link = _link(source, record, names)
        pair = frozenset(link.ends)
        if pair in links:
            unused.append(line_of[pair])
        links[pair] = link
        line_of[pair] = record[0].line
    if unused:
        lines = ", ".join(map(str, sorted(unused)[:_LINES_SHOWN]))
        if len(unused) > _LINES_SHOWN:
            lines += ", ..."
        source.note(
            f"dropped: {len(unused):,} of the links (on lines {lines}), whose pair is listed again further "
            "down; ns-3 uses only the last"
        )
    return list(links.values())


def _link(source: ImportFile, record: list[Word], names: dict[int, str]) -> Link:
    first, second = (names[source.whole(word, "a node's id", most=len(names) - 1)] for word in record[:2])
    if first == second:
        raise source.error(record[0].line, f"the link joins node {record[0].text} to itself; name two nodes")
    rate = source.parsed(record[2], "rate", parse_rate)
    delay = source.parsed(record[3], "delay", parse_time)
    loss = source.parsed(record[4], "error rate", parse_probability)
    return Link((first, second), rate=rate, delay=delay, loss=loss)
