"""Data that takes two hops, of which the second starts while the first goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import (
    Exchange,
    Flows,
    Pipeline,
    Stage,
    Together,
    between,
    joined,
)
from fabriclab.numerics.dtypes import Array

# Stands for the relay of a target to which each rank sends by itself.
NO_RELAY = -1


def in_pieces(branches: Sequence[Sequence[Exchange]], pieces: int) -> Pipeline:
    """The hops of a branch follow each other, each a piece behind the one before."""
    piece = Together(
        [[hop._replace(flows=hop.flows.times(1 / pieces)) for hop in branch] for branch in branches]
    )
    return Pipeline(lambda _: [Stage([piece])], segments=pieces)


def summed(senders: Array, receivers: Array, totals: Array, counts: Array) -> Flows:
    """Flows that each have so many messages, with so many bytes in all."""
    return between(senders, receivers, totals / np.maximum(counts, 1), counts)


def hops_by_relays(
    call: Call,
    sizes: float | Array,
    domains: Sequence[Sequence[int]],
    relays_in: Callable[[int], Array],
    *,
    are_neighbours_last: bool,
) -> tuple[list[list[Exchange]], int]:
    """An alltoall, for `in_pieces`. A part changes to its target's rail in its own domain, and then crosses.

    `relays_in` gives, by target, the rank by which parts leave a domain. Unless the parts for a rank's
    neighbours go last, they hold up those that the neighbours are to pass on. The domains are taken one at a
    time, so that no array has an entry for each pair of ranks.
    """
    xpus = call.xpus[0]
    by_pair = np.broadcast_to(sizes, (call.ranks, call.ranks))
    straight = []
    to_relays = []
    from_relays = []
    inside = []
    for domain, own_ranks in enumerate(domains):
        own = xpus[own_ranks]
        parts = by_pair[own_ranks]
        relays = relays_in(domain)
        is_stranger = np.ones(call.ranks, bool)
        is_stranger[own_ranks] = False
        # These three are by source and target.
        is_relay = relays == np.array(own_ranks)[:, None]
        goes_straight = is_stranger & (is_relay | (relays == NO_RELAY))
        is_relayed = is_stranger & ~goes_straight
        relayed = np.where(is_relayed, parts, 0.0)
        by_relay = is_relay.T.astype(float)
        straight.append(between(own[:, None], xpus, parts, counts=goes_straight))
        to_relays.append(summed(own[:, None], own, relayed @ by_relay, is_relayed @ by_relay))
        from_relays.append(summed(xpus[relays], xpus, relayed.sum(axis=0), is_relayed.sum(axis=0)))
        inside.append(between(own[:, None], own, parts[:, own_ranks]))
    # A rank sends a relay one part for each other domain in turn, and the relay passes each on as it comes.
    pieces = max(1, len(domains) - 1)
    second_hop = Exchange(joined(from_relays), bunching=pieces)
    if are_neighbours_last:
        branches = [[Exchange(joined(to_relays)), second_hop], [Exchange(joined(inside))]]
    else:
        branches = [[Exchange(joined(to_relays + inside)), second_hop]]
    return [*branches, [Exchange(joined(straight))]], pieces
