"""HTML and SVG as trees, so that text is always escaped. A page has no script and loads nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

Child = Element | str | None

# A file that starts with this is one of ours, and so may be overwritten.
PAGE_START = "<!DOCTYPE html>\n<!-- A report of fabriclab. -->\n"
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b5b00", "#555555"
FAULT_COLOUR = "#d00020"
FINDING_COLOUR = "#e69f00"
FAINT = "#d5d9de"
_STYLE = """
body {font: 15px/1.45 system-ui, sans-serif; color: #1c2128}
body {max-width: 1040px; margin: 24px auto; padding: 0 16px}
h1 {font-size: 22px; margin: 0 0 4px} h2 {font-size: 17px; margin: 26px 0 6px} p {margin: 4px 0}
h1, p, td {overflow-wrap: anywhere}
svg {width: 100%; display: block} svg text {font: 12px system-ui, sans-serif; fill: #39414b}
svg .heading {font-weight: 600; font-size: 13px} svg .fault {fill: #d00020}
table {border-collapse: collapse; margin: 6px 0; font-variant-numeric: tabular-nums}
th, td {text-align: left; vertical-align: top; padding: 3px 18px 3px 0; border-bottom: 1px solid #e4e7eb}
th, td:first-child {white-space: nowrap}
.verdict {color: #fff; background: #57606a; border-radius: 5px; padding: 1px 9px; margin-right: 10px}
.ok {background: #1a7f37} .FAILED {background: #d00020} .note {color: #57606a; font-size: 13px}
.finding {border-left: 4px solid #e69f00; background: #fff8e8; padding: 4px 12px; margin: 6px 0}
.path {margin-top: 14px; font-weight: 600} .hops {width: 100%; font-size: 13px} .hops td {white-space: nowrap}
.bars {width: 30%; padding-right: 0} .bars div {display: flex; height: 12px; margin-top: 3px}
.legend {display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 13px}
.legend i {display: inline-block; width: 16px; height: 9px; margin-right: 5px}
"""


def tag(name: str, /, *children: Child | Iterable[Child], **attributes: object) -> Element:
    """`_` in an attribute's name stands for `-`, and is dropped at its end."""
    written = {
        key.rstrip("_").replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for key, value in attributes.items()
    }
    element = Element(name, written)
    for child in _flattened(children):
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            # ElementTree keeps text that follows an element as that element's tail.
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def _flattened(children: Iterable[Child | Iterable[Child]]) -> Iterator[Child]:
    for child in children:
        if child is None or isinstance(child, Element | str):
            yield child
        else:
            yield from child


def section(heading: str, *children: Child | Iterable[Child]) -> Element:
    return tag("section", tag("h2", heading), *children)


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> Element:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", (tag("th", each) for each in headings)), body)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Each entry is a colour and its meaning."""
    keys = (tag("span", tag("i", style=f"background: {colour}"), text) for colour, text in entries)
    return tag("div", keys, class_="legend")


def page(verdict: str, title: str, *children: Child | Iterable[Child]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'; img-src data:",
        ),
        # Without this, the browser would ask for an icon.
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{verdict}: {title}"),
        tag("style", _STYLE),
    )
    body = tag("body", tag("h1", tag("span", verdict, class_=f"verdict {verdict}"), title), *children)
    text = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    # A program's error may hold control characters, or surrogates that UTF-8 cannot encode.
    return PAGE_START + re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]", "\ufffd", text) + "\n"
