"""Another tool's network as hosts, switches and links, and as a topology file."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import exact_rate, exact_time
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.words import ImportFile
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
    is_scale_up: bool = False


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
    # For a graph with scale-up links: the hosts of each domain, whose ranks follow each other.
    domain_sizes: list[int] = field(default_factory=list)

    def hosts_with_several_links(self) -> set[str]:
        links = Counter(end for link in self.links for end in link.ends)
        return {f"nic{host}" for host in range(self.hosts) if links[f"nic{host}"] > 1}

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
    routed = add_routers(graph, graph.hosts_with_several_links(), source)
    if pair := routed.stranded_pair():
        node_of = {rank: node for node, rank in graph.rank_of.items()}
        first, second = (node_of.get(rank, rank) for rank in pair)
        remedy = "raise the count of links" if source.warnings else "add the links that join them"
        raise ConfigError(f"{source.path}:1: host {first} has no path to host {second}; {remedy}")
    return routed


def add_routers(graph: Graph, hosts: set[str], source: ImportFile, where: str = "") -> Graph:
    """Moves the links of these hosts to a router each. `where` names the network, for the note."""
    rates = {f"nic{host}": rate for host, rate in graph.rates_of_hosts().items()}
    routers = {f"nic{host}": f"r{host}" for host in range(graph.hosts) if f"nic{host}" in hosts}
    switches = graph.switches + list(routers.values())
    require_size(source, 1, hosts=graph.hosts, switches=len(switches), links=len(graph.links) + len(routers))
    links = [Link((nic, router), rate=min(rates[nic], _MAX_RATE), delay=0) for nic, router in routers.items()]
    for link in graph.links:
        one, other = (routers.get(end, end) for end in link.ends)
        links.append(link._replace(ends=(one, other)))
    source.note(
        f"added: a router for each of {len(routers):,} hosts that pass traffic on{where}, and a cable to it "
        "with no delay and the rate of the host's links together"
    )
    return replace(graph, switches=switches, links=links)


def keys_of(link: Link) -> dict[str, Any]:
    return {"rate": exact_rate(link.rate), "delay": exact_time(link.delay), "loss": link.loss}


def usual_keys(links: list[Link]) -> dict[str, Any]:
    """Those of the commonest link. They become the default, so a cable names only what differs."""
    kinds = Counter(link._replace(ends=("", "")) for link in links)
    return keys_of(kinds.most_common(1)[0][0]) if kinds else {}


def custom_shape(graph: Graph, usual: dict[str, Any]) -> dict[str, Any]:
    """The keys of a shape, but for `xpus`."""
    cables = [
        {
            "endpoints": list(link.ends),
            **{key: value for key, value in keys_of(link).items() if value != usual[key]},
        }
        for link in graph.links
    ]
    return {"kind": "custom", "switches": graph.switches, "cables": cables}


def document_of(graph: Graph) -> dict[str, Any]:
    """The keys of a topology file with one network."""
    usual = usual_keys(graph.links)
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
    document["shape"] = {"kind": "custom", "xpus": graph.hosts} | custom_shape(graph, usual)
    return document
