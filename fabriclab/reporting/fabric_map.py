"""The topology by tier, with cables coloured by their load."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fabriclab.model.channels import channels_of
from fabriclab.model.wiring import CableRole
from fabriclab.orchestrator.results.observation import Plan
from fabriclab.reporting.charts import WIDTH, Point
from fabriclab.reporting.markup import FAINT, FAULT_COLOUR, FINDING_COLOUR, legend, tag
from fabriclab.reporting.subject import Subject

# The first is for an idle cable, and each of the others for a fifth of its rate.
_SHADES = FAINT, "#a6d8c0", "#5ec0c4", "#2f8fc0", "#2a55a4", "#1a1a5e"
_DEVICE_COLOUR = "#8793a1"
_MARGIN = 92
_TIER_WIDTH = WIDTH - _MARGIN - 10
_TIER_HEIGHT = 104
_EDGE = 26
_LETTER_WIDTH = 7
_MOST_TOOLTIPS = 5000
_MOST_CABLES_IN_A_TOOLTIP = 8
_MOST_MARKS = 64
_SCALE_UP_TIER = -1


def tiers_of(plan: Plan) -> dict[int, list[str]]:
    """The devices of each tier from left to right, with the top tier first.

    A device's tier is its hops from the NICs, which are tier 0. A host's own scale-up switches go below
    those, and switches that no NIC reaches go on top.
    """
    neighbours: dict[str, set[str]] = defaultdict(set)
    for cable in plan.cables:
        first, second = cable.ends
        neighbours[first].add(second)
        neighbours[second].add(first)
    tiers = {0: [f"nic{number}" for number in range(plan.xpus)]}
    # How far along its tier each device is, from 0 to 1.
    position: dict[str, float] = {}
    for level in range(len(plan.switches) + 1):
        position |= {name: number / len(tiers[level]) for number, name in enumerate(tiers[level])}
        reached = {far for name in tiers[level] for far in neighbours[name] if far not in position}
        if not reached:
            break
        # Each switch goes above the middle of what it serves, so that few cables cross.
        middle = {
            name: statistics.fmean(position[far] for far in neighbours[name] if far in position)
            for name in reached
        }
        tiers[level + 1] = sorted(reached, key=lambda name: (round(middle[name], 6), len(name), name))
    in_a_host = {end for cable in plan.cables if cable.role == CableRole.SCALE_UP for end in cable.ends}
    first_switches = tiers.get(1, [])
    tiers[_SCALE_UP_TIER] = [name for name in first_switches if name in in_a_host]
    tiers[1] = [name for name in first_switches if name not in in_a_host]
    tiers[max(tiers) + 1] = [name for name in plan.switches if name not in position]
    return {level: names for level, names in sorted(tiers.items(), reverse=True) if names}


class FabricMap:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._plan = subject.observation.plan
        self._tiers = tiers_of(self._plan)
        # An xPU and its NIC are drawn as one box, which has the NIC's name.
        self._suspects = {each.where.replace("xpu", "nic") for each in subject.findings[:1]}
        self._struck = {name.replace("xpu", "nic") for name in subject.struck}
        # Cables within the top tier are arcs, which need room above it.
        top_tier = set(next(iter(self._tiers.values())))
        has_arcs = any(top_tier.issuperset(cable.ends) for cable in self._plan.cables)
        self._top = _EDGE + _TIER_HEIGHT if has_arcs else _EDGE
        self._at: dict[str, Point] = {}
        for row, names in enumerate(self._tiers.values()):
            for number, name in enumerate(names):
                x = _MARGIN + _TIER_WIDTH * (number + 0.5) / len(names)
                self._at[name] = (x, self._top + row * _TIER_HEIGHT)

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
        """A cable's SVG path, and its middle. Within a tier it is an arc."""
        x1, y1 = self._at[ends[0]]
        x2, y2 = self._at[ends[1]]
        x = (x1 + x2) / 2
        y = (y1 + y2) / 2
        if y1 != y2:
            return f"M{x1:.1f} {y1}L{x2:.1f} {y2}", (x, y)
        rise = _TIER_HEIGHT * (0.3 + 0.7 * (abs(x2 - x1) / WIDTH) ** 0.5)
        return f"M{x1:.1f} {y1}Q{x:.1f} {y - 2 * rise:.0f} {x2:.1f} {y2}", (x, y - rise)

    def _bundles(self) -> dict[tuple[str, ...], list[tuple[float, str]]]:
        """For each pair of devices, the load and the name of each cable between them."""
        bundles: dict[tuple[str, ...], list[tuple[float, str]]] = defaultdict(list)
        for number, cable in enumerate(self._plan.cables):
            load = max(self._subject.load(channel) for channel in channels_of(number))
            bundles[tuple(sorted(cable.ends))].append((load, cable.name))
        return bundles

    def _cables(self) -> tuple[list[Element], list[Element]]:
        """The lines, and the crosses of faults. Parallel cables are drawn as their busiest."""
        bundles = self._bundles()
        width = _line_width(len(bundles))
        lines: list[Element] = []
        highlights: list[Element] = []
        crosses: list[Element] = []
        # The busiest are drawn last, and so lie on top.
        for ends in sorted(bundles, key=lambda ends: max(bundles[ends])):
            cables = bundles[ends]
            course, middle = self._course(ends)
            names = {name for _, name in cables}
            busiest = max(load for load, _ in cables)
            tip = "; ".join(f"{name}: {load:.0%}" for load, name in cables[:_MOST_CABLES_IN_A_TOOLTIP])
            title = tag("title", tip) if len(bundles) <= _MOST_TOOLTIPS else None
            lines.append(tag("path", title, d=course, stroke=_shade_of(busiest), stroke_width=width))
            if names & self._suspects:
                highlights.insert(0, _finding_line(course, tip))
            if names & self._struck:
                highlights.append(_fault_line(course, tip, width))
                crosses.append(_cross(middle))
        if len(crosses) > _MOST_MARKS:
            crosses = []
        return lines + highlights, crosses

    def _devices(self) -> Iterator[Element]:
        for level, names in self._tiers.items():
            yield from self._tier(level, names)

    def _tier(self, level: int, names: list[str]) -> Iterator[Element]:
        """Each box holds its device's name if there is room. If not, some names go under the lowest boxes."""
        _, y = self._at[names[0]]
        yield tag("text", f"{_tier_name(level)} ({len(names):,})", x=0, y=y + 4)
        room = _TIER_WIDTH / len(names)
        name_width = _LETTER_WIDTH * max(map(len, names)) + 10
        width = name_width if name_width + 2 <= room else max(0.5, min(0.8 * room, 20))
        has_name_inside = width == name_width
        label_every = int(name_width / room) + 1
        highlights: list[Element] = []
        for number, name in enumerate(names):
            x, _ = self._at[name]
            box = {"x": x - width / 2, "y": y - 10, "width": width, "height": 20, "rx": 3}
            if has_name_inside:
                yield tag("rect", tag("title", name), **box, fill="#eef1f5", stroke=_DEVICE_COLOUR)
                yield tag("text", name, x=x, y=y + 4, text_anchor="middle")
            else:
                yield tag("rect", tag("title", name), **box, fill=_DEVICE_COLOUR, stroke="none")
                if level <= 0 and number % label_every == 0 and x + name_width / 2 < WIDTH:
                    yield tag("text", name, x=x, y=y + 24, text_anchor="middle")
            if name in self._suspects:
                highlights.append(
                    tag("rect", **box, fill="none", stroke=FINDING_COLOUR, stroke_width=7, opacity="0.6")
                )
            if name in self._struck:
                highlights.append(tag("rect", **box, fill="none", stroke=FAULT_COLOUR, stroke_width=2))
                highlights.append(_cross((x + width / 2, y - 12)))
        yield from highlights


def _tier_name(level: int) -> str:
    if level == _SCALE_UP_TIER:
        return "scale-up"
    return "xPUs" if level == 0 else f"tier {level}"


def _line_width(lines: int) -> float:
    if lines <= 100:
        return 2.0
    return 1.0 if lines <= 400 else 0.6


def _shade_of(load: float) -> str:
    if not load:
        return _SHADES[0]
    fifth = min(5, int(5 * load) + 1)
    return _SHADES[fifth]


def _finding_line(course: str, tip: str) -> Element:
    return tag("path", tag("title", tip), d=course, stroke=FINDING_COLOUR, stroke_width=6, opacity="0.6")


def _fault_line(course: str, tip: str, width: float) -> Element:
    return tag(
        "path",
        tag("title", tip),
        d=course,
        stroke=FAULT_COLOUR,
        stroke_width=max(1.5, width),
        stroke_dasharray="6 4",
    )


def _cross(at: Point) -> Element:
    x, y = at
    return tag(
        "path",
        d=f"M{x - 5:.1f} {y - 5:.1f}l10 10m0 -10l-10 10",
        stroke=FAULT_COLOUR,
        stroke_width=3,
        class_="struck",
    )
