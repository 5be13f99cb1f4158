"""The topology by tier, with cables coloured by their load."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fabriclab.orchestrator.results.observation import Plan
from fabriclab.reporting.charts import WIDTH, Point
from fabriclab.reporting.markup import FAINT, FAULT_COLOUR, FINDING_COLOUR, legend, tag
from fabriclab.reporting.subject import Subject

# From idle to full, in fifths.
_SHADES = FAINT, "#a6d8c0", "#5ec0c4", "#2f8fc0", "#2a55a4", "#1a1a5e"
_MARGIN = 92
_TIER_HEIGHT = 104
_EDGE = 26
_LETTER_WIDTH = 7
_MOST_TOOLTIPS = 5000
_MOST_MARKS = 64


def tiers_of(plan: Plan) -> dict[int, list[str]]:
    """By hops from the NICs, which are tier 0. A host's own scale-up switches go below them."""
    near: dict[str, set[str]] = defaultdict(set)
    for cable in plan.cables:
        near[cable.ends[0]].add(cable.ends[1])
        near[cable.ends[1]].add(cable.ends[0])
    inside = {end for cable in plan.cables if cable.role == "scale_up" for end in cable.ends}
    tiers = {0: [f"nic{number}" for number in range(plan.xpus)]}
    place = dict[str, float]()
    for level in range(len(plan.switches) + 1):
        place |= {name: number / len(tiers[level]) for number, name in enumerate(tiers[level])}
        reached = {far for name in tiers[level] for far in near[name] if far not in place}
        if not reached:
            break
        # Above the middle of what it serves, so that few cables cross.
        middle = {
            name: statistics.fmean(place[far] for far in near[name] if far in place) for name in reached
        }
        tiers[level + 1] = sorted(reached, key=lambda name: (round(middle[name], 6), len(name), name))
    tiers[-1] = [name for name in tiers.get(1, ()) if name in inside]
    tiers[1] = [name for name in tiers.get(1, ()) if name not in inside]
    tiers[max(tiers) + 1] = [name for name in plan.switches if name not in place]
    return {level: names for level, names in sorted(tiers.items(), reverse=True) if names}


class FabricMap:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._plan = subject.observation.plan
        self._tiers = tiers_of(self._plan)
        self._suspects = {each.where.replace("xpu", "nic") for each in subject.findings[:1]}
        self._struck = {name.replace("xpu", "nic") for name in subject.struck}
        top = next(iter(self._tiers.values()))
        has_arcs = any(set(top).issuperset(cable.ends) for cable in self._plan.cables)
        self._top = _EDGE + _TIER_HEIGHT * has_arcs
        self._at: dict[str, Point] = {
            name: (
                _MARGIN + (WIDTH - _MARGIN - 10) * (number + 0.5) / len(names),
                self._top + row * _TIER_HEIGHT,
            )
            for row, names in enumerate(self._tiers.values())
            for number, name in enumerate(names)
        }

    def drawn(self) -> Iterator[Element]:
        height = self._top + _TIER_HEIGHT * (len(self._tiers) - 1) + _EDGE + 8
        cables, marks = self._cables()
        box = f"0 0 {WIDTH} {height}"
        yield tag(
            "svg",
            tag("g", cables, fill="none"),
            self._devices(),
            marks,
            viewBox=box,
            role="img",
            aria_label="Topology",
        )
        loads = ["idle", *(f"to {20 * fifth}%" for fifth in range(1, 6))]
        yield legend(
            [
                *zip(_SHADES, loads, strict=True),
                (FAULT_COLOUR, "struck by a fault"),
                (FINDING_COLOUR, "first finding"),
            ]
        )

    def _course(self, ends: tuple[str, ...]) -> tuple[str, Point]:
        """The path, and its middle. Within a tier it is an arc."""
        x1, y1 = self._at[ends[0]]
        x2, y2 = self._at[ends[1]]
        x = (x1 + x2) / 2
        y = (y1 + y2) / 2
        if y1 != y2:
            return f"M{x1:.1f} {y1}L{x2:.1f} {y2}", (x, y)
        rise = _TIER_HEIGHT * (0.3 + 0.7 * (abs(x2 - x1) / WIDTH) ** 0.5)
        return f"M{x1:.1f} {y1}Q{x:.1f} {y - 2 * rise:.0f} {x2:.1f} {y2}", (x, y - rise)

    def _cables(self) -> tuple[list[Element], list[Element]]:
        """Parallel cables are drawn as their busiest, and the busiest are drawn last."""
        bundles: dict[tuple[str, ...], list[tuple[float, str]]] = defaultdict(list)
        for number, cable in enumerate(self._plan.cables):
            load = max(self._subject.load(2 * number), self._subject.load(2 * number + 1))
            bundles[tuple(sorted(cable.ends))].append((load, cable.name))
        width = 2.0 if len(bundles) <= 100 else 1.0 if len(bundles) <= 400 else 0.6
        plain, marked, crosses = (list[Element]() for _ in range(3))
        for ends, cables in sorted(bundles.items(), key=lambda each: max(each[1])):
            course, middle = self._course(ends)
            names = {name for _, name in cables}
            load = max(cables)[0]
            tip = "; ".join(f"{name}: {each:.0%}" for each, name in cables[:8])
            title = tag("title", tip) if len(bundles) <= _MOST_TOOLTIPS else None
            shade = _SHADES[min(5, int(5 * load) + 1) if load else 0]
            plain.append(tag("path", title, d=course, stroke=shade, stroke_width=width))
            if names & self._suspects:
                marked.insert(
                    0,
                    tag(
                        "path",
                        tag("title", tip),
                        d=course,
                        stroke=FINDING_COLOUR,
                        stroke_width=6,
                        opacity="0.6",
                    ),
                )
            if names & self._struck:
                marked.append(
                    tag(
                        "path",
                        tag("title", tip),
                        d=course,
                        stroke=FAULT_COLOUR,
                        stroke_width=max(1.5, width),
                        stroke_dasharray="6 4",
                    )
                )
                crosses.append(_cross(middle))
        return plain + marked, crosses if len(crosses) <= _MOST_MARKS else []

    def _devices(self) -> Iterator[Element]:
        for level, names in self._tiers.items():
            room = (WIDTH - _MARGIN - 10) / len(names)
            y = self._at[names[0]][1]
            kind = "xPUs" if not level else "scale-up" if level < 0 else f"tier {level}"
            yield tag("text", f"{kind} ({len(names):,})", x=0, y=y + 4)
            needed = _LETTER_WIDTH * max(map(len, names)) + 10
            width = needed if needed + 2 <= room else max(0.5, min(0.8 * room, 20))
            marked = list[Element]()
            for number, name in enumerate(names):
                x = self._at[name][0]
                is_struck = name in self._struck
                box = {"x": x - width / 2, "y": y - 10, "width": width, "height": 20, "rx": 3}
                yield tag(
                    "rect",
                    tag("title", name),
                    **box,
                    fill="#eef1f5" if width == needed else "#8793a1",
                    stroke="#8793a1" if width == needed else "none",
                )
                if width == needed:
                    yield tag("text", name, x=x, y=y + 4, text_anchor="middle")
                elif level <= 0 and number % (int(needed / room) + 1) == 0 and x + needed / 2 < WIDTH:
                    yield tag("text", name, x=x, y=y + 24, text_anchor="middle")
                if name in self._suspects:
                    marked.append(
                        tag("rect", **box, fill="none", stroke=FINDING_COLOUR, stroke_width=7, opacity="0.6")
                    )
                if is_struck:
                    marked += [
                        tag("rect", **box, fill="none", stroke=FAULT_COLOUR, stroke_width=2),
                        _cross((x + width / 2, y - 12)),
                    ]
            yield from marked


def _cross(at: Point) -> Element:
    return tag(
        "path",
        d=f"M{at[0] - 5:.1f} {at[1] - 5:.1f}l10 10m0 -10l-10 10",
        stroke=FAULT_COLOUR,
        stroke_width=3,
        class_="struck",
    )
