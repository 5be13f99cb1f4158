"""Writes a graph that has scale-up links as a topology with two networks."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import networkx as nx

from fabriclab.orchestrator.files.words import ImportFile
from fabriclab.orchestrator.importing.graph import (
    Graph,
    Link,
    add_routers,
    custom_shape,
    document_of,
    keys_of,
    usual_keys,
)


def document_of_both(graph: Graph, source: ImportFile) -> dict[str, Any]:
    """The keys of a topology file."""
    inner = [link for link in graph.links if link.is_scale_up]
    inner_ends = {end for link in inner for end in link.ends}
    outer = replace(
        graph,
        switches=[name for name in graph.switches if name not in inner_ends],
        links=[link for link in graph.links if not link.is_scale_up],
    )
    if _direct_hosts(outer):
        outer = add_routers(outer, _direct_hosts(outer), source, where=" on the scale-out network")
    document = document_of(outer)

    domains = _domains(graph, inner)
    scale_up = {
        "profile": "plain",
        "xpus": graph.domain_sizes if len(set(graph.domain_sizes)) > 1 else graph.domain_sizes[0],
        "links": {key: value for key, value in usual_keys(inner).items() if value},
        "switch": document["switch"],
    }
    planes = max(len(domain.switches) for domain in domains)
    if all(_is_single_tier(domain, planes) for domain in domains):
        scale_up["planes"] = planes
        if overrides := _overrides(domains, planes, usual_keys(inner)):
            document["overrides"] = overrides
    else:
        scale_up["shape"] = custom_shape(_shape_of_all(domains, graph, source), usual_keys(inner))
    shape = document.pop("shape")
    return document | {"scale_up": scale_up, "shape": shape}


def _direct_hosts(graph: Graph) -> set[str]:
    """The hosts that have a link straight to another, and so may have to pass traffic on."""
    switches = set(graph.switches)
    return {end for link in graph.links if switches.isdisjoint(link.ends) for end in link.ends}


def _domains(graph: Graph, inner: list[Link]) -> list[Graph]:
    """Each domain as a graph of its own, with hosts and switches numbered from 0."""
    domains = [Graph(hosts=size, switches=[], links=[]) for size in graph.domain_sizes]
    hosts = ((domain, f"nic{host}") for domain in domains for host in range(domain.hosts))
    # By a name in the whole graph: its domain, and its name there.
    places = {f"nic{rank}": place for rank, place in enumerate(hosts)}
    order = {name: index for index, name in enumerate(graph.switches)}
    for names in nx.connected_components(nx.from_edgelist(link.ends for link in inner)):
        domain, _ = next(places[name] for name in names if name not in order)
        for name in sorted(names & order.keys(), key=order.__getitem__):
            domain.switches.append(f"sw{len(domain.switches)}")
            places[name] = (domain, domain.switches[-1])
    for link in inner:
        domain, _ = places[link.ends[0]]
        one, other = sorted(places[end][1] for end in link.ends)
        domain.links.append(link._replace(ends=(one, other)))
    return domains


def _is_single_tier(domain: Graph, planes: int) -> bool:
    """A lone host counts, since it has nobody to reach by its switches."""
    if domain.hosts == 1 and not domain.links:
        return True
    pairs = itertools.product(range(domain.hosts), range(planes))
    return {link.ends for link in domain.links} == {(f"nic{host}", f"sw{plane}") for host, plane in pairs}


def _overrides(domains: list[Graph], planes: int, usual: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each kind of link that differs from the usual."""
    names: dict[Link, list[str]] = {}
    first_host = 0
    for number, domain in enumerate(domains):
        for link in domain.links:
            if keys_of(link) != usual:
                host = first_host + int(link.ends[0].removeprefix("nic"))
                switch = number * planes + domain.switches.index(link.ends[1])
                names.setdefault(link._replace(ends=("", "")), []).append(f"upnic{host}-upsw{switch}")
        first_host += domain.hosts
    return [{"match": match, "set": keys_of(link)} for link, match in names.items()]


def _shape_of_all(domains: list[Graph], graph: Graph, source: ImportFile) -> Graph:
    """A topology has one shape for all its domains, so they must be alike."""
    first = domains[0]
    nodes = sorted(graph.rank_of, key=graph.rank_of.__getitem__)
    for domain, rank in zip(domains, itertools.accumulate(graph.domain_sizes, initial=0), strict=False):
        if sorted(domain.links) != sorted(first.links):
            problem = (
                f"the servers of GPU {nodes[0]} and GPU {nodes[rank]} differ in their NVSwitches or links"
            )
            remedy = (
                "cable them alike, or each GPU to equally many NVSwitches; "
                "or count those as ordinary switches in the header, for one network"
            )
            raise source.error(source.body()[0][0].line, f"{problem}; {remedy}")
    if _direct_hosts(first) or first.stranded_pair():
        forwarding = _direct_hosts(first) | first.hosts_with_several_links()
        return add_routers(first, forwarding, source, where=" in each scale-up domain")
    return first
