"""Where each device is on the map: in tiers, with the scale-out network above and the scale-up one below."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from typing import NamedTuple

from fabriclab.model.addresses import NetworkId
from fabriclab.model.wiring import CableRole
from fabriclab.orchestrator.results.observation import Plan, ScaleUp
from fabriclab.reporting.charts import WIDTH, Point

_MARGIN = 104
_TIER_WIDTH = WIDTH - _MARGIN - 10
TIER_HEIGHT = 104
# From an xPU to each of its NICs, where they have rows of their own.
_NIC_DISTANCE = 26
_EDGE = 26
_ROOM_FOR_LABELS = 34


class Row(NamedTuple):
    title: str
    # For each device, from left to right, how far along the row it is, from 0 to 1.
    along: dict[str, float]
    # From the row above.
    distance: int = TIER_HEIGHT


class Layout:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._neighbours: dict[str, set[str]] = defaultdict(set)
        for cable in plan.cables:
            first, second = cable.ends
            self._neighbours[first].add(second)
            self._neighbours[second].add(first)
        # From the top down.
        self.rows = [row for row in self._rows() if row.along]
        self.at: dict[str, Point] = {}
        # Cables within the top or the bottom row are arcs, which need room beyond it.
        y = _EDGE + TIER_HEIGHT if self._has_arcs(self.rows[0]) else _EDGE
        y -= self.rows[0].distance
        for row in self.rows:
            y += row.distance
            self.at |= {name: (_MARGIN + _TIER_WIDTH * along, y) for name, along in row.along.items()}
        self.height = y + _ROOM_FOR_LABELS
        if plan.scale_up and self._has_arcs(self.rows[-1]):
            self.height += TIER_HEIGHT

    def room_in(self, row: Row) -> float:
        """The width that each of the row's devices can have."""
        places = sorted(row.along.values())
        gaps = [right - left for left, right in itertools.pairwise(places)]
        return _TIER_WIDTH * min(gaps, default=1)

    def span_of(self, nics: list[str]) -> tuple[float, float]:
        """The left and right edge of the stretch that these NICs take."""
        half = _TIER_WIDTH / self._plan.xpus / 2
        middles = [self.at[nic][0] for nic in nics]
        return min(middles) - half, max(middles) + half

    def box_of(self, name: str) -> str:
        """A host link is marked at its NIC. With one network, that box stands for the xPU too."""
        xpu, _, nic = name.partition("-")
        if self._plan.xpu_of.get(nic) == xpu:
            return nic
        return name if self._plan.scale_up else name.replace("xpu", "nic")

    def _has_arcs(self, row: Row) -> bool:
        return any(not self._neighbours[name].isdisjoint(row.along) for name in row.along)

    def _rows(self) -> list[Row]:
        """A host's own switches go below the xPUs, and switches that no NIC reaches go on top."""
        plan = self._plan
        nics, *tiers = self._tiers_from(plan.nics_in(NetworkId.SCALE_OUT))
        in_a_host = {end for cable in plan.cables if cable.role == CableRole.SCALE_UP for end in cable.ends}
        hosts_own = []
        if tiers:
            hosts_own = [name for name in tiers[0] if name in in_a_host]
            tiers[0] = [name for name in tiers[0] if name not in in_a_host]
        if plan.scale_up:
            lower = [
                Row("NICs", _spread(nics)),
                Row("xPUs", _spread(plan.xpu_names), _NIC_DISTANCE),
                *self._scale_up_rows(plan.scale_up),
            ]
        else:
            lower = [Row("xPUs", _spread(nics)), Row("scale-up", _spread(hosts_own))]
        placed = set[str]().union(*tiers, *(row.along for row in lower))
        tiers.append([name for name in plan.switches if name not in placed])
        upper = [Row(f"tier {level}", _spread(names)) for level, names in enumerate(tiers, 1)]
        return [*reversed(upper), *lower]

    def _scale_up_rows(self, scale_up: ScaleUp) -> list[Row]:
        """Each domain's switches go under its own xPUs."""
        nics = _spread(self._plan.nics_in(NetworkId.SCALE_UP))
        domains = defaultdict(list)
        for nic, domain in zip(nics, scale_up.domain_of, strict=True):
            domains[domain].append(nic)
        half = 0.5 / len(nics)
        by_level: dict[int, dict[str, float]] = defaultdict(dict)
        for members in domains.values():
            for level, names in enumerate(self._tiers_from(members)[1:], 1):
                by_level[level] |= _spread(
                    names, left=nics[members[0]] - half, right=nics[members[-1]] + half
                )
        tiers = [Row(f"up-tier {level}", along) for level, along in by_level.items()]
        return [Row("up-NICs", nics, _NIC_DISTANCE), *tiers]

    def _tiers_from(self, nics: list[str]) -> list[list[str]]:
        """These NICs, and then the devices at each number of hops from them, each from left to right."""
        tiers = [nics]
        # How far along its tier each device is.
        position: dict[str, float] = {}
        while True:
            position |= {name: number / len(tiers[-1]) for number, name in enumerate(tiers[-1])}
            reached = {far for name in tiers[-1] for far in self._neighbours[name] if far not in position}
            if not reached:
                return tiers
            # Each switch goes by the middle of what it serves, so that few cables cross.
            middle = {
                name: statistics.fmean(position[far] for far in self._neighbours[name] if far in position)
                for name in reached
            }
            tiers.append(sorted(reached, key=lambda name: (round(middle[name], 6), len(name), name)))


def _spread(names: list[str], *, left: float = 0, right: float = 1) -> dict[str, float]:
    return {name: left + (right - left) * (number + 0.5) / len(names) for number, name in enumerate(names)}
