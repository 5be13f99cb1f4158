"""Shapes in tiers of switches."""

from __future__ import annotations

import itertools
import math

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.schema import Shape
from fabriclab.orchestrator.topology.shapes.sizes import refuse_count, refuse_oversize


def single_tier(shape: Shape, document: Document) -> Wiring:
    refuse_oversize(shape.planes, shape.xpus * shape.planes * shape.parallel, document)
    wiring = Wiring(shape.xpus, (f"sw{plane}" for plane in range(shape.planes)))
    for nic in range(shape.xpus):
        for switch in wiring.switches:
            for _ in range(shape.parallel):
                wiring.add_cable(nic, switch)
    return wiring


def leaf_spine(shape: Shape, document: Document) -> Wiring:
    count = -(-shape.xpus // shape.xpus_per_leaf)
    refuse_oversize(count + shape.spines, shape.xpus + count * shape.spines * shape.parallel, document)
    names = [*(f"leaf{i}" for i in range(count)), *(f"spine{i}" for i in range(shape.spines))]
    wiring = Wiring(shape.xpus, names)
    leaves = wiring.switches[:count]
    spines = wiring.switches[count:]
    for nic in range(shape.xpus):
        wiring.add_cable(nic, leaves[nic // shape.xpus_per_leaf])
    for leaf in leaves:
        for spine in spines:
            for _ in range(shape.parallel):
                wiring.add_cable(leaf, spine, "uplinks")
    return wiring


def fat_tree(shape: Shape, document: Document) -> Wiring:
    """Each pod has as many leaves as spines, and the cores join the pods."""

    def half_radix(xpus: int) -> int | None:
        for half in [shape.radix // 2] if shape.radix else range(1, math.isqrt(xpus) + 1):
            pods, rest = divmod(xpus, half * half * shape.oversubscription)
            if not rest and 2 <= pods <= 2 * half:
                return half
        return None

    if (shape.radix or 0) % 2:
        raise document.error(("shape", "radix"), f"half of the ports go up; use {shape.radix + 1}")
    half = half_radix(shape.xpus)
    if half is None:
        raise refuse_count(shape, "this fat-tree", half_radix, document)
    per_leaf = half * shape.oversubscription
    count = shape.xpus // per_leaf
    refuse_oversize(2 * count + half * half, shape.xpus + 2 * count * half, document)
    tiers = (("leaf", count), ("spine", count), ("core", half * half))
    wiring = Wiring(shape.xpus, (f"{tier}{i}" for tier, size in tiers for i in range(size)))
    leaves, spines, cores = (wiring.switches[tier * count :] for tier in range(3))
    for nic in range(shape.xpus):
        wiring.add_cable(nic, leaves[nic // per_leaf])
    for index, port in itertools.product(range(count), range(half)):
        wiring.add_cable(leaves[index], spines[index - index % half + port], "uplinks")
        wiring.add_cable(spines[index], cores[index % half * half + port], "uplinks")
    return wiring


def rail(shape: Shape, document: Document) -> Wiring:
    """The nth xPUs of a segment's hosts share their ToRs, and a host's xPUs a switch of their own."""
    rails = shape.xpus_per_host
    tors = shape.tors
    if shape.xpus % rails:
        raise refuse_count(shape, f"hosts of {rails}", lambda xpus: not xpus % rails, document)
    if shape.planes not in (1, tors):
        problem = f"{shape.planes} planes need as many ToRs for each NIC, and shape.tors is {tors}"
        raise document.error(("shape", "planes"), f"{problem}; set shape.planes to 1, or make the two agree")
    hosts = shape.xpus // rails
    per_segment = min(shape.hosts_per_segment or hosts, hosts)
    tor_count = -(-hosts // per_segment) * rails * tors
    per_plane = shape.spines or per_segment
    tiers = (("sw", hosts), ("tor", tor_count), ("spine", shape.planes * per_plane))
    cables = shape.xpus * (1 + tors) + tor_count * per_plane
    refuse_oversize(sum(size for _, size in tiers), cables, document)
    wiring = Wiring(shape.xpus, (f"{tier}{i}" for tier, size in tiers for i in range(size)))
    all_tors = wiring.switches[hosts : hosts + tor_count]
    spines = wiring.switches[hosts + tor_count :]
    for nic in range(shape.xpus):
        host, place = divmod(nic, rails)
        wiring.add_cable(nic, wiring.switches[host], "scale_up")
        for port in range(tors):
            wiring.add_cable(nic, all_tors[(host // per_segment * rails + place) * tors + port])
    for index, tor in enumerate(all_tors):
        for spine in spines[index % shape.planes * per_plane :][:per_plane]:
            wiring.add_cable(tor, spine, "uplinks")
    return wiring
