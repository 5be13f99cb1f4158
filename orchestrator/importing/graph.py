"""Another tool's network as hosts, switches and links, and as a topology file."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import exact_rate, exact_time
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.importing.source import ImportFile
from fabriclab.orchestrator.topology.keys.sections import MAX_SWITCHES, MAX_XPUS
from fabriclab.orchestrator.topology.schema import VERSION

# More would not fit the 4 MiB of a topology file.
MAX_LINKS = 40_000
_MAX_RATE = 10**18


class Link(NamedTuple):
    ends: tuple[str, str]
    rate: int
    delay: int
    loss: float = 0


@dataclass
class Graph:
    """Host n is `nic<n>`."""

    hosts: int
    switches: list[str]
    links: list[Link]
    # The latency of switches in picoseconds, by a pattern of their names.
    latencies: dict[str, int] = field(default_factory=dict)
    # For a format that numbers its nodes: the rank of each host.
    rank_of: dict[int, int] = field(default_factory=dict)

    def rates_of_hosts(self) -> dict[int, int]:
        """By rank, the sum of the rates of the host's links."""
        rates = Counter[str]()
        for link in self.links:
            rates.update(dict.fromkeys(link.ends, link.rate))
        return {host: rates[f"nic{host}"] for host in range(self.hosts)}

    def stranded_pair(self) -> tuple[int, int] | None:
        wiring = Wiring(self.hosts, self.switches)
        for link in self.links:
            wiring.add_cable(wiring.addresses[link.ends[0]], wiring.addresses[link.ends[1]])
        return Reach(wiring).stranded_pair()


def require_size(source: ImportFile, line: int, *, hosts: int, switches: int, links: int) -> None:
    for count, limit, what in (
        (hosts, MAX_XPUS, "hosts"),
        (switches, MAX_SWITCHES, "switches"),
        (links, MAX_LINKS, "links"),
    ):
        if count > limit:
            problem = f"it has {count:,} {what}, and the limit is {limit:,}"
            raise source.error(line, f"{problem}; import a part of it")


def with_routers(graph: Graph, source: ImportFile) -> Graph:
    """Other tools' hosts forward frames and our NICs do not. If a path needs that, such hosts get routers."""
    if not graph.stranded_pair():
        return graph
    rates = {f"nic{host}": rate for host, rate in graph.rates_of_hosts().items()}
    cables = Counter(end for link in graph.links for end in link.ends)
    routers = {f"nic{host}": f"r{host}" for host in range(graph.hosts) if cables[f"nic{host}"] > 1}
    switches = graph.switches + list(routers.values())
    require_size(source, 1, hosts=graph.hosts, switches=len(switches), links=len(graph.links) + len(routers))
    links = [Link((nic, router), rate=min(rates[nic], _MAX_RATE), delay=0) for nic, router in routers.items()]
    for link in graph.links:
        one, other = (routers.get(end, end) for end in link.ends)
        links.append(link._replace(ends=(one, other)))
    routed = replace(graph, switches=switches, links=links)
    if pair := routed.stranded_pair():
        node_of = {rank: node for node, rank in graph.rank_of.items()}
        first, second = (node_of.get(rank, rank) for rank in pair)
        remedy = "raise the count of links" if source.warnings else "add the links that join them"
        raise ConfigError(f"{source.path}:1: host {first} has no path to host {second}; {remedy}")
    source.note(
        f"added: a router for each of {len(routers):,} hosts that pass traffic on, and a cable to it with no "
        "delay and the rate of the host's links together"
    )
    return routed


def _keys_of(link: Link) -> dict[str, Any]:
    return {"rate": exact_rate(link.rate), "delay": exact_time(link.delay), "loss": link.loss}


def document_of(graph: Graph) -> dict[str, Any]:
    """The keys of a topology file. The commonest link is the default, so a cable names only what differs."""
    kinds = Counter(link._replace(ends=("", "")) for link in graph.links)
    usual = _keys_of(kinds.most_common(1)[0][0]) if kinds else {}
    cables = [
        {
            "endpoints": list(link.ends),
            **{key: value for key, value in _keys_of(link).items() if value != usual[key]},
        }
        for link in graph.links
    ]
    overrides = [
        {"match": match, "set": {"latency": exact_time(time)}}
        for match, time in graph.latencies.items()
        if time
    ]
    document: dict[str, Any] = {
        "version": VERSION,
        "profile": "plain",
        "links": {key: value for key, value in usual.items() if value},
        "switch": {"latency": 0, "reduce_slots": 0},
    }
    if overrides:
        document["overrides"] = overrides
    document["shape"] = {"kind": "custom", "xpus": graph.hosts, "switches": graph.switches, "cables": cables}
    return document
