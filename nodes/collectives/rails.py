"""Where a group's ranks lie on a fabric with two networks: in which domain, and on which rail.

It follows from the wiring and the members alone, so every rank works out the same, whatever has failed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.model.settings import FabricPlan


class Seat(NamedTuple):
    """An xPU's place in its domain. Those with the same seat in different domains are on one rail."""

    # A domain of several servers has several xPUs on each rail. This counts those before this one.
    turn: int
    place_in_server: int


class Rails:
    """A group uses as many rails as its smallest domain has ranks. Each has a *head* in every domain.

    More rails would gain nothing, since that domain's NICs must carry the whole tensor between them.
    """

    def __init__(self, domain_of: Sequence[int], seats: Sequence[Seat]) -> None:
        """Both arguments are by rank."""
        by_number: dict[int, list[int]] = {}
        for rank, number in enumerate(domain_of):
            by_number.setdefault(number, []).append(rank)
        index_of = {number: index for index, number in enumerate(by_number)}
        # The ranks of each domain. Domains are in the order of their lowest ranks.
        self.domains = list(by_number.values())
        # By rank, an index into `domains`.
        self.domain_of = [index_of[number] for number in domain_of]
        self.count = min(map(len, self.domains))
        self._seats = seats
        self._seated = [{seats[rank]: rank for rank in ranks} for ranks in self.domains]
        taken = Counter(seats)
        most_taken = sorted(taken, key=lambda seat: (-taken[seat], seat))[: self.count]
        # By domain and rail.
        self.heads = [_heads_among(seated, most_taken) for seated in self._seated]

    def neighbours(self, rank: int) -> list[int]:
        """The ranks of its domain, itself among them."""
        return self.domains[self.domain_of[rank]]

    def rail_of(self, rank: int) -> int | None:
        """The rail that this rank is a head of, if any."""
        heads = self.heads[self.domain_of[rank]]
        return heads.index(rank) if rank in heads else None

    def on_rail(self, rail: int) -> list[int]:
        return [heads[rail] for heads in self.heads]

    def on_rail_of(self, rank: int, domain: int) -> int | None:
        """The rank of a domain that has the same seat as this one, if any."""
        return self._seated[domain].get(self._seats[rank])

    def exit_for(self, source: int, target: int) -> int:
        """The rank that sends a part to another domain: the source's neighbour on the target's rail."""
        return self._seated[self.domain_of[source]].get(self._seats[target], source)

    def entry_to(self, domain: int, source: int) -> int:
        """The rank that takes the source's tokens into a domain: the one on its rail, if there is one."""
        seat = self._seats[source]
        if seat in self._seated[domain]:
            return self._seated[domain][seat]
        ranks = self.domains[domain]
        return ranks[source % len(ranks)]


def _heads_among(seated: dict[Seat, int], wanted: list[Seat]) -> list[int]:
    """A rank that is on none of the rails stands in where a rail's own seat is empty."""
    stand_ins = (seated[seat] for seat in sorted(seated) if seat not in wanted)
    return [seated[seat] if seat in seated else next(stand_ins) for seat in wanted]


def _seats_of(fabric: FabricPlan) -> list[Seat]:
    """By xPU."""
    if Seat not in fabric.worked_out:
        in_server: Counter[int] = Counter()
        on_rail: Counter[tuple[int, int]] = Counter()
        seats = []
        for xpu, server in enumerate(fabric.server_of or fabric.domain_of):
            place = in_server[server]
            domain = fabric.domain_of[xpu]
            seats.append(Seat(turn=on_rail[domain, place], place_in_server=place))
            in_server[server] += 1
            on_rail[domain, place] += 1
        fabric.worked_out[Seat] = seats
    known: list[Seat] = fabric.worked_out[Seat]
    return known


def rails_for(fabric: FabricPlan, members: Sequence[int]) -> Rails:
    """The ranks of a group that are in one process share the answer."""
    key = (Rails, tuple(members))
    if key not in fabric.worked_out:
        seats = _seats_of(fabric)
        fabric.worked_out[key] = Rails(
            domain_of=[fabric.domain_of[member] for member in members],
            seats=[seats[member] for member in members],
        )
    rails: Rails = fabric.worked_out[key]
    return rails
