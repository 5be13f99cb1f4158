"""Sizes and cables the switches above one plane's leaves, so that they do not block."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fabriclab.model.wiring import CableRole, Wiring


class Tier(NamedTuple):
    """Switches that are each cabled to every switch of a group below them."""

    switches: int
    parallel: int

    @property
    def uplinks(self) -> int:
        """Those of each switch below."""
        return self.switches * self.parallel


_NO_TIER = Tier(switches=0, parallel=1)


@dataclass(frozen=True)
class SpineTiers:
    """A pod is some leaves and their spines. The nth spines of all pods share a group of cores."""

    leaves: int
    leaves_per_pod: int
    spines_of_a_pod: Tier
    cores_of_a_group: Tier = _NO_TIER

    @property
    def spines(self) -> int:
        return math.ceil(self.leaves / self.leaves_per_pod) * self.spines_of_a_pod.switches

    @property
    def cores(self) -> int:
        return self.spines_of_a_pod.switches * self.cores_of_a_group.switches

    @property
    def cables(self) -> int:
        return self.leaves * self.spines_of_a_pod.uplinks + self.spines * self.cores_of_a_group.uplinks

    def cable_leaf(self, wiring: Wiring, leaf: int, index: int, spines: range) -> None:
        """`index` is the leaf's place among those of its plane, whose spines are `spines`."""
        _cable(wiring, leaf, spines, self.spines_of_a_pod, group=index // self.leaves_per_pod)

    def cable_spines(self, wiring: Wiring, spines: range, cores: range) -> None:
        for index, spine in enumerate(spines):
            _cable(wiring, spine, cores, self.cores_of_a_group, group=index % self.spines_of_a_pod.switches)


def one_cable_to_each(leaves: int, spines: int) -> SpineTiers:
    return SpineTiers(leaves, leaves_per_pod=leaves, spines_of_a_pod=Tier(spines, parallel=1))


def non_blocking(leaves: int, downlinks: int, radix: int) -> SpineTiers | None:
    """With an uplink for each of a leaf's `downlinks`. None if three tiers of that radix are too few."""
    if leaves == 1:
        return one_cable_to_each(leaves, spines=0)
    half = radix // 2
    if leaves <= radix:
        return SpineTiers(leaves, leaves, _fewest(below=leaves, uplinks=downlinks, radix=radix))
    pods = math.ceil(leaves / half)
    if pods > radix:
        return None
    return SpineTiers(
        leaves,
        leaves_per_pod=half,
        spines_of_a_pod=Tier(switches=downlinks, parallel=1),
        cores_of_a_group=_fewest(below=pods, uplinks=half, radix=radix),
    )


def _fewest(below: int, uplinks: int, radix: int) -> Tier:
    """There are two switches at least, unless there is one uplink, so that the tier survives losing one."""
    for switches in range(2, uplinks):
        tier = Tier(switches, parallel=math.ceil(uplinks / switches))
        if below * tier.parallel <= radix and uplinks + tier.uplinks <= radix:
            return tier
    return Tier(switches=uplinks, parallel=1)


def _cable(wiring: Wiring, lower: int, upper: range, tier: Tier, group: int) -> None:
    first = group * tier.switches
    for switch, _ in itertools.product(upper[first : first + tier.switches], range(tier.parallel)):
        wiring.add_cable(lower, switch, CableRole.UPLINKS)
