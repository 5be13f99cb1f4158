"""The way that data takes from one xPU to another: over which network, and through which neighbours.

Inside a network the switches choose the *path*. A *way* is the xPUs' own choice, and has one or more *legs*,
each over one network. An xPU between two legs is a *relay*: it takes the data in from one NIC and sends it on
by another, as NCCL's PXN does.

A way of one leg is always taken if there is one, and the scale-up network comes first. Otherwise the relays
are neighbours in the domain of the sender, of the receiver, or of both. Only if none of those helps does the
data go out to another domain, cross it, and come back on another rail. With two networks, the last resort is
the shortest chain of relays that there is, so two xPUs have a way whenever anything connects them.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec

from fabriclab.model.addresses import NetworkId

# A way that looks healthy may still carry nothing, and it takes `transport.give_up` to find that out. After
# this many such tries a peer is given up, so that the error does not wait for every relay to have been tried.
MOST_GIVE_UPS = 4


class Connectivity(msgspec.Struct, frozen=True):
    """Which NICs of one network can exchange frames. Each is known by the index of its xPU.

    Only switches forward. They fall into *islands*, their connected components, and two NICs have a path if
    they are cabled to each other or to a common island.
    """

    # By xPU.
    islands: list[frozenset[int]]
    # The pairs of NICs with a cable of their own. Here and below, the lower comes first.
    cabled: frozenset[tuple[int, int]] = frozenset()
    dead: frozenset[int] = frozenset()
    # The pairs between which a connection has given up. It stays closed for the rest of the job.
    given_up: frozenset[tuple[int, int]] = frozenset()
    # The same with the cables that are up, but are avoided since they have been flapping. None if none is.
    with_damped: Connectivity | None = None

    def joins(self, one: int, other: int) -> bool:
        """A NIC that is alive is joined to itself, since it loops such messages back."""
        if one in self.dead or other in self.dead:
            return False
        pair = pair_of(one, other)
        if pair in self.given_up:
            return False
        return one == other or pair in self.cabled or not self.islands[one].isdisjoint(self.islands[other])


def pair_of(one: int, other: int) -> tuple[int, int]:
    return (one, other) if one < other else (other, one)


class Leg(NamedTuple):
    network: int
    sender: int
    receiver: int


Way = tuple[Leg, ...]


def way_back(way: Way) -> Way:
    return tuple(Leg(leg.network, leg.receiver, leg.sender) for leg in reversed(way))


class Ways:
    """The ways that are open in one view of the networks."""

    def __init__(self, networks: Sequence[Connectivity], domain_of: Sequence[int]) -> None:
        self._networks = networks
        self._domain_of = domain_of
        # By network and xPU: how many connections with that NIC have given up.
        self._give_ups = Counter(
            (number, xpu)
            for number, network in enumerate(networks)
            for pair in network.given_up
            for xpu in pair
        )

    def is_open(self, way: Way) -> bool:
        return all(self._networks[leg.network].joins(leg.sender, leg.receiver) for leg in way)

    def best_leg(self, sender: int, receiver: int) -> Leg | None:
        for number in reversed(range(len(self._networks))):
            if self._networks[number].joins(sender, receiver):
                return Leg(number, sender, receiver)
        return None

    def find(self, sender: int, receiver: int, barred: Collection[int] = ()) -> Way | None:
        """The best open way, which has none of the `barred` xPUs as a relay."""
        if leg := self.best_leg(sender, receiver):
            return (leg,)
        if sender == receiver or not (self._is_attached(sender) and self._is_attached(receiver)):
            return None
        for candidates in self._relays_to_try(sender, receiver, barred):
            ways = [way for relays in candidates if (way := self._through(sender, *relays, receiver))]
            if ways:
                return min(ways, key=self._cost)
        return self._shortest_chain(sender, receiver, barred) if len(self._networks) > 1 else None

    def _shortest_chain(self, sender: int, receiver: int, barred: Collection[int]) -> Way | None:
        """A breadth-first search. It takes each xPU off its islands once reached, and so is linear."""
        unreached: dict[tuple[int, int], list[int]] = {}
        cabled_to: dict[int, list[int]] = {}
        for number, network in enumerate(self._networks):
            for xpu, islands in enumerate(network.islands):
                if xpu not in network.dead and xpu not in barred:
                    for island in islands:
                        unreached.setdefault((number, island), []).append(xpu)
            for one, other in sorted(network.cabled):
                cabled_to.setdefault(one, []).append(other)
                cabled_to.setdefault(other, []).append(one)
        way_to: dict[int, Way] = {sender: ()}
        frontier = deque([sender])
        while frontier and receiver not in way_to:
            here = frontier.popleft()
            near = [xpu for xpu in cabled_to.get(here, ()) if xpu not in barred]
            for number, network in enumerate(self._networks):
                for island in sorted(network.islands[here]):
                    left = [xpu for xpu in unreached.get((number, island), ()) if xpu not in way_to]
                    unreached[number, island] = left
                    near += left
            for xpu in near:
                if xpu not in way_to and (leg := self.best_leg(here, xpu)):
                    way_to[xpu] = (*way_to[here], leg)
                    frontier.append(xpu)
        return way_to.get(receiver)

    def _is_attached(self, xpu: int) -> bool:
        """It saves searching all domains for a way to an xPU that has lost every NIC or cable."""
        return any(
            xpu not in network.dead and (network.islands[xpu] or network.cabled) for network in self._networks
        )

    def _relays_to_try(
        self, sender: int, receiver: int, barred: Collection[int]
    ) -> Iterator[Iterable[tuple[int, ...]]]:
        """Sets of candidates, each of which is looked at only if those before it hold no open way."""

        def relays_in(domain: int) -> list[int]:
            members = [
                xpu for xpu in self._members[domain] if xpu not in barred and xpu not in (sender, receiver)
            ]
            # Of equal ways the first is taken, so this spreads the pairs of xPUs over the relays.
            start = (sender + receiver) % max(1, len(members))
            return members[start:] + members[:start]

        near = relays_in(self._domain_of[sender])
        far = relays_in(self._domain_of[receiver])
        single = [(relay,) for relay in (*near, *far)]
        if self._give_ups:
            # A way with more legs may be the only one that avoids a NIC which has failed to answer.
            yield itertools.chain(single, itertools.product(near, far))
        else:
            yield single
            yield itertools.product(near, far)
        for domain in self._members:
            yield itertools.permutations(relays_in(domain), 2)

    def _through(self, *xpus: int) -> Way | None:
        legs = []
        for sender, receiver in itertools.pairwise(xpus):
            leg = self.best_leg(sender, receiver) if sender != receiver else None
            if leg is None:
                return None
            legs.append(leg)
        return tuple(legs)

    def _cost(self, way: Way) -> tuple[int, int, int]:
        """Trying a NIC that has hung costs another `give_up`, which is more than any number of legs."""
        give_ups = sum(self._give_ups[leg.network, xpu] for leg in way for xpu in (leg.sender, leg.receiver))
        scale_out_legs = [leg for leg in way if leg.network == NetworkId.SCALE_OUT]
        return give_ups, len(scale_out_legs), len(way)

    @cached_property
    def _members(self) -> dict[int, list[int]]:
        """The xPUs of each domain."""
        members: dict[int, list[int]] = {}
        for xpu, domain in enumerate(self._domain_of):
            members.setdefault(domain, []).append(xpu)
        return members


class Views(NamedTuple):
    """The ways by the state that their cables are in, best first."""

    healthy: Ways
    # With the cables that are up, but are avoided since they have been flapping.
    usable: Ways
    # Those that would be open if every cable were mended.
    mendable: Ways


def views_of(
    present: Sequence[Connectivity], planned: Sequence[Connectivity], domain_of: Sequence[int]
) -> Views:
    """`present` and `planned` are by network."""
    healthy = Ways(present, domain_of)
    usable = healthy
    if any(each.with_damped for each in present):
        usable = Ways([each.with_damped or each for each in present], domain_of)
    mended = [
        msgspec.structs.replace(plan, dead=now.dead, given_up=now.given_up)
        for now, plan in zip(present, planned, strict=True)
    ]
    return Views(healthy, usable, mendable=Ways(mended, domain_of))
