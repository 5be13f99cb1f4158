"""The parts of a run's report that come from FEC counters and from in-band telemetry."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fabriclab.link.fec_counters import pre_fec_ber
from fabriclab.orchestrator.diagnosis.optics import DYING_BER
from fabriclab.orchestrator.results.flow_paths import FlowPath, by_flow, flow_paths
from fabriclab.orchestrator.results.path_words import HOP_HEADINGS, describe_path, describe_watch, hop_rows
from fabriclab.reporting.markup import COLOURS, legend, note, section, table, tag
from fabriclab.reporting.subject import Subject

_MOST_LINKS = 8
_MOST_FLOWS = 4
_MOST_PATHS_OF_A_FLOW = 8
_PARTS_OF_A_HOP = (
    (COLOURS[2], "the switch's pipeline"),
    (COLOURS[1], "the wait in its queue"),
    (COLOURS[0], "the wire"),
)


def fec_section(subject: Subject) -> Element | None:
    erring = [port for port in subject.view.ports if port.fec_corrected or port.fec_uncorrectable]
    if not erring:
        return None
    erring.sort(key=lambda port: (pre_fec_ber(port) or 0, port.fec_symbols), reverse=True)
    rows = []
    for port in erring[:_MOST_LINKS]:
        ber = pre_fec_ber(port)
        counts = (port.fec_codewords, port.fec_corrected, port.fec_symbols, port.fec_uncorrectable)
        rows.append(
            [
                subject.view.direction(port.channel),
                "low" if ber is None else f"{ber:.1e}",
                *(f"{each:,}" for each in counts),
                " / ".join(f"{each:,}" for each in port.fec_histogram),
            ]
        )
    headings = [
        "",
        "pre-FEC BER",
        "codewords",
        "corrected",
        "symbols",
        "uncorrectable",
        "with 1 / 2 / ... bad",
    ]
    return section(
        "Error correction",
        table(headings, rows),
        note(
            f"{len(rows)} of {len(erring):,} directions with errors, the worst first. An optic is dying "
            f"from a BER of {DYING_BER:.0e}. Low means too few errors to infer one."
        ),
    )


def paths_section(subject: Subject) -> Element | None:
    telemetry = subject.observation.telemetry
    if telemetry is None:
        return None
    paths = flow_paths(subject.observation)
    flows = list(by_flow(paths).values())
    shown = [path for flow in flows[:_MOST_FLOWS] for path in flow[:_MOST_PATHS_OF_A_FLOW]]
    longest = max((path.latency_us for path in shown), default=0)
    more = f"{len(shown)} of {len(paths):,} paths, from the slowest flows. fabriclab paths has them all."
    return section(
        "Paths of flows",
        tag("p", f"{describe_watch(telemetry, paths)}."),
        legend(_PARTS_OF_A_HOP) if shown else None,
        (part for path in shown for part in _path(path, longest)),
        note(more) if len(shown) < len(paths) else None,
    )


def _path(path: FlowPath, longest_us: float) -> Iterator[Element]:
    """Each hop's bar starts where the one before ends, and all paths have one scale."""
    yield tag("p", describe_path(path), class_="path")
    hops = table([*HOP_HEADINGS, "mean time since launch"], hop_rows(path))
    hops.set("class", "hops")
    _, *rows = hops
    start_us = 0.0
    for row, hop in zip(rows, path.hops, strict=True):
        colours = ("none", *(colour for colour, _ in _PARTS_OF_A_HOP))
        times = (start_us, hop.switch_us, hop.wait_us, hop.wire_us)
        bars = (
            tag("i", style=f"background: {colour}; width: {time / (longest_us or 1):.2%}")
            for colour, time in zip(colours, times, strict=True)
        )
        row.append(tag("td", tag("div", bars), class_="bars"))
        start_us += hop.delay_us
    yield hops
