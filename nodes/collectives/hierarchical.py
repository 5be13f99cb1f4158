"""Algorithms for two tiers: a fast network inside each domain, and rails between the domains.

A domain is a host, a leaf or a row. A rail joins the ranks that have the same position in their domains. Data
crosses between domains once, on its rail, and all other moves stay inside a domain.

These are for one network. Across the domains of two, `pipelined.py` and `forwarded.py` take their place.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives import direct, halving_doubling, tree
from fabriclab.nodes.collectives.moe import Dispatched
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


class _Domains:
    """The group's ranks by domain. In a domain with fewer ranks than rails, a rank serves several."""

    def __init__(self, group: Group) -> None:
        domain_of = group._services.context.fabric.domains_in(group._network.id)
        by_number: dict[int, list[int]] = {}
        self._rail_of = []
        self._group = group
        for rank, member in enumerate(group._members):
            ranks = by_number.setdefault(domain_of[member], [])
            self._rail_of.append(len(ranks))
            ranks.append(rank)
        self.all = list(by_number.values())
        self.own = self.of(group.rank)
        self.rails = max(map(len, self.all))

    def of(self, rank: int) -> list[int]:
        return next(domain for domain in self.all if rank in domain)

    def relay(self, domain: list[int], rank: int) -> int:
        """The rank in `domain` that is on the rail of `rank`."""
        return domain[self._rail_of[rank] % len(domain)]

    def relayed_by(self, relay: int) -> list[int]:
        """The ranks of the whole group whose rail this rank of the own domain serves."""
        return [rank for rank in range(self._group.size) if self.relay(self.own, rank) == relay]

    def groups_of(self, rail: int) -> tuple[Group, int, Group | None]:
        """The own domain as a group, the rank in it that serves the rail, and the rail as a group.

        The last is None on the ranks that do not serve the rail.
        """
        group = self._group
        on_rail = [domain[rail % len(domain)] for domain in self.all]
        across = group._subscope(on_rail, "rail", rail) if group.rank in on_rail else None
        return group._subscope(self.own, "domain", rail), rail % len(self.own), across


async def _on_every_rail(
    domains: _Domains, x: Array, on_rail: Callable[[int, Array], Awaitable[None]]
) -> None:
    """Gives each rail its own chunk of `x` to overwrite. The rails work side by side."""
    chunks = np.array_split(x.reshape(-1), domains.rails)
    await asyncio.gather(*(on_rail(rail, chunk) for rail, chunk in enumerate(chunks)))


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    domains = _Domains(group)

    async def on_rail(rail: int, chunk: Array) -> None:
        local, owner, across = domains.groups_of(rail)
        total = await direct.reduce(local, chunk, owner, op, state)
        if across and total is not None:
            total = await halving_doubling.allreduce(across, total, op, state)
        chunk[:] = await direct.broadcast(local, chunk if total is None else total, owner, state)

    await _on_every_rail(domains, x, on_rail)
    return x


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    domains = _Domains(group)
    root_domain = domains.of(root)

    async def on_rail(rail: int, chunk: Array) -> None:
        local, owner, across = domains.groups_of(rail)
        total = await direct.reduce(local, chunk, owner, op, state)
        if across and total is not None:
            total = await tree.reduce(across, total, domains.all.index(root_domain), op, state)
        if total is not None:
            group.start_send(root, total, rail)
        if group.rank == root:
            chunk[:] = await group.recv(root_domain[rail % len(root_domain)], rail)

    await _on_every_rail(domains, x, on_rail)
    return x if group.rank == root else None


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    domains = _Domains(group)
    root_domain = domains.of(root)

    async def on_rail(rail: int, chunk: Array) -> None:
        local, owner, across = domains.groups_of(rail)
        if group.rank == root:
            group.start_send(root_domain[rail % len(root_domain)], chunk, rail)
        if across:
            arrived = await group.recv(root, rail) if domains.own is root_domain else chunk
            chunk[:] = await tree.broadcast(across, arrived, domains.all.index(root_domain), state)
        chunk[:] = await direct.broadcast(local, chunk, owner, state)

    await _on_every_rail(domains, x, on_rail)
    return x


# The tags of the two hops of a path through a relay.
_INSIDE = 0
_ACROSS = 1


async def allgather(group: Group, x: Array, state: None) -> Array:
    domains = _Domains(group)
    result = np.empty_like(x, shape=(group.size, x.size))
    for domain in domains.all:
        group.start_send(domains.relay(domain, group.rank), x.reshape(-1), _ACROSS)
    relayed = domains.relayed_by(group.rank)
    for rank in relayed:
        result[rank] = await group.recv(rank, _ACROSS)
    others = [peer for peer in domains.own if peer != group.rank]
    for peer in others:
        group.start_send(peer, result[relayed], _INSIDE)
    for peer in others:
        result[domains.relayed_by(peer)] = await group.recv(peer, _INSIDE)
    return result.reshape(group.size, *x.shape)


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    domains = _Domains(group)
    rows = x.reshape(group.size, -1)
    for peer in domains.own:
        group.start_send(peer, rows[domains.relayed_by(peer)].reshape(-1), _INSIDE)
    relayed = domains.relayed_by(group.rank)
    sums = fold(op, [await group.recv(peer, _INSIDE) for peer in domains.own])
    for rank, row in zip(relayed, np.split(sums, len(relayed)), strict=True):
        group.start_send(rank, row, _ACROSS)
    parts = [await group.recv(domains.relay(domain, group.rank), _ACROSS) for domain in domains.all]
    return fold(op, parts).reshape(x.shape[1:])


async def alltoall(group: Group, xs: list[Array], state: None) -> list[Array]:
    """A part moves to its receiver's rail inside the sender's domain, as with NCCL's PXN, and then crosses.

    On the way to a relay its tag is the receiver's rank. On the last hop it is `size` plus the sender's.
    """
    domains = _Domains(group)
    size = group.size
    ys = list(xs)
    for step in range(1, size):
        rank = (group.rank + step) % size
        relay = domains.relay(domains.own, rank)
        if relay in (group.rank, rank):
            group.start_send(rank, xs[rank], size + group.rank)
        else:
            group.start_send(relay, xs[rank], rank)

    async def pass_on(source: int, rank: int) -> None:
        group.start_send(rank, await group.recv(source, rank), size + source)

    async def receive(domain: list[int], source: int) -> None:
        if source == group.rank:
            ys[source] = np.copy(xs[source])
            return
        last_hop = source if domain is domains.own else domains.relay(domain, group.rank)
        ys[source] = await group.recv(last_hop, size + source)

    relayed = [rank for rank in domains.relayed_by(group.rank) if rank != group.rank]
    await asyncio.gather(
        *(pass_on(source, rank) for source in domains.own if source != group.rank for rank in relayed),
        *(receive(domain, source) for domain in domains.all for source in domain),
    )
    return ys


async def barrier(group: Group, state: None) -> None:
    local, leader, across = _Domains(group).groups_of(0)
    await direct.gather(local, np.empty(0), leader, state)
    if across:
        await halving_doubling.barrier(across, state)
    await direct.broadcast(local, np.empty(0), leader, state)


async def dispatch(
    group: Group, tokens: Array, experts: Array, num_experts: int, state: None, compress: str | None = None
) -> Dispatched:
    return await direct.dispatch(
        group, tokens, experts, num_experts, state, compress=compress, exchange=alltoall
    )


async def combine(group: Group, outputs: Array, got: Dispatched, weights: Array, state: None) -> Array:
    return await direct.combine(group, outputs, got, weights, state, exchange=alltoall)
