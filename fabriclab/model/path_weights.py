"""What the paths behind each port can carry to a site, for `transport.paths: weighted`.

A port's weight is the lesser of its own rate and of what the switch behind it can pass on. That is the sum of
the weights of that switch's ports, but no more than the switches at any later hop can pass on together, since
paths that part may meet again. In a Clos network this is the maximum flow, and elsewhere a bound on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fabriclab.core.units import NEVER


class Exit(NamedTuple):
    """A port, by where it leads and how fast."""

    far: int
    rate: int


class Capacities:
    """What each switch can pass on to one site."""

    def __init__(
        self,
        nearest_first: Sequence[int],
        *,
        exits_of: Callable[[int], Sequence[Exit]],
        last_hops: Mapping[int, int],
    ) -> None:
        """`last_hops` has the rate of the last cables, by the switch at which paths end."""
        self._capacity = dict(last_hops)
        # By switch: the switches that its paths have reached after one hop, after two, and so on.
        later_hops: dict[int, list[set[int]]] = {switch: [] for switch in last_hops}
        for switch in nearest_first:
            if switch in last_hops:
                continue
            exits = exits_of(switch)
            next_hop = {each.far for each in exits}
            onward = zip(*(later_hops[far] for far in next_hop), strict=False)
            later_hops[switch] = [next_hop, *(set().union(*reached) for reached in onward)]
            cuts = [sum(self._capacity[far] for far in hop) for hop in later_hops[switch]]
            self._capacity[switch] = min(sum(self.weights(exits)), *cuts)

    def weights(self, exits: Sequence[Exit]) -> tuple[int, ...]:
        """Parallel cables share what their switch can pass on, by their rates."""
        rate_to: dict[int, int] = {}
        for far, rate in exits:
            rate_to[far] = rate_to.get(far, 0) + rate
        return tuple(max(1, min(rate, self._capacity[far] * rate // rate_to[far])) for far, rate in exits)


def as_switches_see(last_hops: Mapping[int, int]) -> Mapping[int, int]:
    """A switch carries the traffic of many NICs, so their own cables count only where those are unlike."""
    are_alike = len(set(last_hops.values())) == 1
    return dict.fromkeys(last_hops, NEVER) if are_alike else last_hops


def is_uneven(weights: Sequence[int], exits: Sequence[Exit]) -> bool:
    """Whether plain spraying would give other shares, at a switch or at a NIC."""
    return len(set(weights)) > 1 or len({each.rate for each in exits}) > 1
