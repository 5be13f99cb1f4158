"""The topology by tier, with a frame round each server, and cables coloured by their load."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of
from fabriclab.reporting.charts import WIDTH, Point
from fabriclab.reporting.map_layout import TIER_HEIGHT, Layout, Row
from fabriclab.reporting.markup import FAINT, FAULT_COLOUR, FINDING_COLOUR, legend, note, tag
from fabriclab.reporting.subject import Subject

# The first is for an idle cable, and each of the others for a fifth of its rate.
_SHADES = FAINT, "#a6d8c0", "#5ec0c4", "#2f8fc0", "#2a55a4", "#1a1a5e"
DEVICE_COLOUR = "#8793a1"
_SERVER_FILL = "#f6f7f9"
_SERVER_EDGE = "#b4bcc6"
_BOX_HEIGHT = 20
_CROSS_WIDTH = 10
_LETTER_WIDTH = 7
_MOST_TOOLTIPS = 5000
_MOST_CABLES_IN_A_TOOLTIP = 8
_MOST_MARKS = 64


class FabricMap:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._plan = subject.observation.plan
        self._layout = Layout(self._plan)
        self._at = self._layout.at
        self._suspects = {self._layout.box_of(each.where) for each in subject.findings[:1]}
        self._struck = set(map(self._layout.box_of, subject.struck))

    def drawn(self) -> Iterator[Element]:
        cables, marks = self._cables()
        yield tag(
            "svg",
            self._servers(),
            tag("g", cables, fill="none"),
            self._devices(),
            marks,
            viewBox=f"0 0 {WIDTH} {self._layout.height}",
            role="img",
            aria_label="Topology",
        )
        if self._plan.scale_up:
            yield note("The scale-out network is above the xPUs, and the scale-up network below them.")
        yield map_legend()

    def _course(self, ends: tuple[str, ...]) -> tuple[str, Point]:
        """A cable's SVG path, and its middle. Within a tier it is an arc, which bends away from the xPUs."""
        x1, y1 = self._at[ends[0]]
        x2, y2 = self._at[ends[1]]
        x = (x1 + x2) / 2
        y = (y1 + y2) / 2
        if y1 != y2:
            return f"M{x1:.1f} {y1}L{x2:.1f} {y2}", (x, y)
        rise = TIER_HEIGHT * (0.3 + 0.7 * (abs(x2 - x1) / WIDTH) ** 0.5)
        if self._plan.network_of(ends[0]) is NetworkId.SCALE_UP:
            rise = -rise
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
            lines.append(tag("path", title, d=course, stroke=shade_of(busiest), stroke_width=width))
            if names & self._suspects:
                highlights.insert(0, _finding_line(course, tip))
            if names & self._struck:
                highlights.append(_fault_line(course, tip, width))
                crosses.append(cross(middle))
        if len(crosses) > _MOST_MARKS:
            crosses = []
        return lines + highlights, crosses

    def _servers(self) -> Iterator[Element]:
        """A frame round each server. Where their names would touch, only some have one."""
        # With one network, the names under the frames would cover those of the xPUs.
        has_labels = self._plan.scale_up is not None
        labelled_up_to = 0.0
        for name, devices in self._plan.servers.items():
            boxes = [self._layout.box_of(device) for device in devices]
            nics = [device for device in devices if device in self._plan.xpu_of]
            if not nics:
                continue
            left, right = self._layout.span_of(nics)
            gap = min(2.0, (right - left) / 16)
            top = min(self._at[box][1] for box in boxes) - _BOX_HEIGHT * 0.75
            bottom = max(self._at[box][1] for box in boxes) + _BOX_HEIGHT * 0.75
            is_suspect = name in self._suspects
            yield tag(
                "rect",
                tag("title", name),
                x=left + gap / 2,
                y=top,
                width=right - left - gap,
                height=bottom - top,
                rx=4,
                fill=_SERVER_FILL,
                stroke=FINDING_COLOUR if is_suspect else _SERVER_EDGE,
                stroke_width=5 if is_suspect else 1,
                class_="server",
            )
            middle = (left + right) / 2
            half_a_name = _LETTER_WIDTH * (len(name) + 1) / 2
            if has_labels and labelled_up_to <= middle - half_a_name and middle + half_a_name < WIDTH:
                labelled_up_to = middle + half_a_name
                yield tag("text", name, x=middle, y=bottom + 14, text_anchor="middle")

    def _devices(self) -> Iterator[Element]:
        is_low = False
        for row in self._layout.rows:
            is_low = is_low or not row.along.keys().isdisjoint(self._plan.xpu_of)
            yield from self._row(row, may_label_below=is_low and not self._plan.scale_up)

    def _row(self, row: Row, *, may_label_below: bool) -> Iterator[Element]:
        """Each box holds its device's name if there is room. If not, some names may go under the boxes."""
        names = list(row.along)
        _, y = self._at[names[0]]
        yield tag("text", f"{row.title} ({len(names):,})", x=0, y=y + 4)
        room = self._layout.room_in(row)
        name_width = _LETTER_WIDTH * max(map(len, names)) + 10
        width = name_width if name_width + 2 <= room else max(0.5, min(0.8 * room, 20))
        has_name_inside = width == name_width
        label_every = int(name_width / max(room, 0.01)) + 1
        # Marks that are wider than a box would hide its neighbours.
        has_crosses = len(self._struck.intersection(names)) == 1 or room >= _CROSS_WIDTH
        highlights: list[Element] = []
        for number, name in enumerate(names):
            x, _ = self._at[name]
            box = {
                "x": x - width / 2,
                "y": y - _BOX_HEIGHT / 2,
                "width": width,
                "height": _BOX_HEIGHT,
                "rx": 3,
            }
            if has_name_inside:
                yield tag("rect", tag("title", name), **box, fill="#eef1f5", stroke=DEVICE_COLOUR)
                yield tag("text", name, x=x, y=y + 4, text_anchor="middle")
            else:
                yield tag("rect", tag("title", name), **box, fill=DEVICE_COLOUR, stroke="none")
                if may_label_below and number % label_every == 0 and x + name_width / 2 < WIDTH:
                    yield tag("text", name, x=x, y=y + 24, text_anchor="middle")
            if name in self._suspects:
                highlights.append(
                    tag("rect", **box, fill="none", stroke=FINDING_COLOUR, stroke_width=7, opacity="0.6")
                )
            if name in self._struck:
                highlights.append(tag("rect", **box, fill="none", stroke=FAULT_COLOUR, stroke_width=2))
                if has_crosses:
                    highlights.append(cross((x + width / 2, y - 12)))
        yield from highlights


def map_legend() -> Element:
    loads = ["idle", *(f"to {20 * fifth}%" for fifth in range(1, 6))]
    marks = [(FAULT_COLOUR, "struck by a fault"), (FINDING_COLOUR, "first finding")]
    return legend([*zip(_SHADES, loads, strict=True), *marks])


def _line_width(lines: int) -> float:
    if lines <= 100:
        return 2.0
    return 1.0 if lines <= 400 else 0.6


def shade_of(load: float) -> str:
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


def cross(at: Point) -> Element:
    x, y = at
    return tag(
        "path",
        d=f"M{x - 5:.1f} {y - 5:.1f}l10 10m0 -10l-10 10",
        stroke=FAULT_COLOUR,
        stroke_width=3,
        class_="struck",
    )
