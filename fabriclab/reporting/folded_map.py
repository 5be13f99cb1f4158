"""The map of a fabric that has too many cables to draw: a bar for each tier of devices, and a band for the
links between two tiers.

A band is cut into slices from left to right, in the order of the plan. Each has the shade of its busiest
link, so that one hot cable among thousands still shows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from fabriclab.core.wording import count
from fabriclab.orchestrator.results.observation import Plan
from fabriclab.orchestrator.results.tiers import HOST_LINKS, SCALE_UP, Tier
from fabriclab.reporting.charts import WIDTH
from fabriclab.reporting.fabric_map import DEVICE_COLOUR, cross, map_legend, shade_of
from fabriclab.reporting.markup import FINDING_COLOUR, note, tag
from fabriclab.reporting.subject import Subject

_MOST_XPUS_DRAWN = 1024
_MOST_CABLES_DRAWN = 5000
_SLICES = 160
_LEFT = 220
_BAR_HEIGHT = 22
_BAND_HEIGHT = 46
_GAP = 3


def needs_folding(plan: Plan) -> bool:
    return plan.xpus > _MOST_XPUS_DRAWN or len(plan.cables) > _MOST_CABLES_DRAWN


class FoldedMap:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._suspects = {each.where for each in subject.findings[:1]}
        # Where the next bar or band goes.
        self._y = _GAP

    def drawn(self) -> Iterator[Element]:
        parts = list(self._from_the_top_down())
        yield tag("svg", parts, viewBox=f"0 0 {WIDTH} {self._y}", role="img", aria_label="Topology by tier")
        yield note("Folded by tier. Each slice of a band has the load of the busiest link in it.")
        yield map_legend()

    def _from_the_top_down(self) -> Iterator[Element]:
        tiers = self._subject.tiers
        plan = self._subject.observation.plan
        named = {tier.name: tier for tier in tiers.all if tier.levels is None}
        for level in reversed(range(len(tiers.levels))):
            yield from self._bar(tiers.titles[level], tiers.levels[level])
            for tier in reversed(tiers.all):
                if tier.levels and tier.levels[1] == level:
                    yield from self._band(tier)
        if HOST_LINKS in named:
            yield from self._band(named[HOST_LINKS])
        yield from self._bar("xPU", plan.xpu_names)
        if SCALE_UP in named:
            yield from self._band(named[SCALE_UP])
            in_scale_out = set[str]().union(*tiers.levels)
            yield from self._bar(
                "scale-up switch", [each for each in plan.switches if each not in in_scale_out]
            )

    def _bar(self, title: str, names: list[str]) -> Iterator[Element]:
        if not names:
            return
        box = {"x": _LEFT, "y": self._y, "width": WIDTH - _LEFT - 1, "height": _BAR_HEIGHT}
        yield tag("rect", **box, rx=3, fill="#eef1f5", stroke=DEVICE_COLOUR)
        words = f"{title} ({len(names):,}): {names[0]} to {names[-1]}"
        yield tag("text", words, x=(_LEFT + WIDTH) / 2, y=self._y + 15, text_anchor="middle")
        yield from self._marks(names, _BAR_HEIGHT)
        self._y += _BAR_HEIGHT + _GAP

    def _band(self, tier: Tier) -> Iterator[Element]:
        links = tier.links
        yield tag("text", f"{tier.name}: {count(len(links), 'link')}", x=0, y=self._y + 19, class_="heading")
        yield tag("text", f"mean {tier.mean_load:.0%}, busiest {tier.busiest.load:.0%}", x=0, y=self._y + 35)
        in_a_slice = math.ceil(len(links) / _SLICES)
        for first in range(0, len(links), in_a_slice):
            own = links[first : first + in_a_slice]
            busiest = max(own)
            yield tag(
                "rect",
                tag("title", f"{own[0].name} to {own[-1].name}; {busiest.direction}: {busiest.load:.0%}"),
                x=_x_of(first / len(links)),
                y=self._y,
                width=(WIDTH - _LEFT) * len(own) / len(links) - 0.5,
                height=_BAND_HEIGHT,
                fill=shade_of(busiest.load),
            )
        yield from self._marks([link.name for link in links], _BAND_HEIGHT)
        self._y += _BAND_HEIGHT + _GAP

    def _marks(self, names: Sequence[str], height: int) -> Iterator[Element]:
        """The faults and the first finding. Crosses that would overlap are drawn as one."""
        crosses = set()
        for number, name in enumerate(names):
            x = _x_of((number + 0.5) / len(names))
            if name in self._suspects:
                line = f"M{x:.1f} {self._y}v{height}"
                yield tag("path", tag("title", name), d=line, stroke=FINDING_COLOUR, stroke_width=7)
            if name in self._subject.struck:
                crosses.add(min(WIDTH - 6, round(x / 12) * 12))
        for x in sorted(crosses):
            yield cross((x, self._y + height / 2))


def _x_of(share: float) -> float:
    return _LEFT + (WIDTH - _LEFT) * share
