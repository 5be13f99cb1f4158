"""Rules about single cables."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator

from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.view import View

# Even a cable that loses a third of its frames seldom loses this many in a row.
_SURE_GAP = 12
_SHORT_GAP = 3
# One error is forgiven, as long as it is rarer than this among full frames.
_FORGIVEN_RATE = 1e-3
# Errors on more cables than this, and on most, are the fabric's rather than one cable's.
_MANY = 4


def outages(view: View, *, in_use: bool) -> Iterator[Finding]:
    """Of the cables that carried something, or of the others."""
    found = []
    for number, cable in enumerate(view.plan.cables):
        port = max(view.ports[2 * number : 2 * number + 2], key=lambda each: (each.outages, each.is_dark))
        if in_use != any(each.sent_bytes for each in view.ports[2 * number : 2 * number + 2]):
            continue
        if not port.outages or not cable.in_service or view.has_died.intersection(cable.ends):
            continue
        seen = f"the port of {view.sender(port.channel)} "
        if port.is_dark and port.outages == 1:
            evidence = f"{seen}lost its light, and is still dark"
            finding = Finding("link-down", cable.name, evidence, "replace the cable or its optics")
        else:
            dark = format_time(min(port.dark_time, view.time))
            times = f"once, for {dark}" if port.outages == 1 else f"{port.outages:,} times, for {dark} in all"
            evidence = f"{seen}lost its light {times}"
            advice = "take it out of service, or let manager.damping do so; then clean or replace the optics"
            finding = Finding("flapping-link", cable.name, evidence, advice)
        found.append((-port.dark_time, finding))
    return (finding for _, finding in sorted(found))


def _holes(view: View) -> dict[int, str]:
    """By cable, the evidence."""
    tested = {each.where for each in view.told("detected") if each.what.endswith("loses every frame")}
    holes = {}
    for port in sorted(view.ports, key=lambda each: -each.longest_gap):
        gap = port.longest_gap
        is_tested = view.cable_name(port.channel) in tested
        is_all = gap == port.lost and gap >= _SHORT_GAP and not port.damaged
        if port.channel >> 1 not in holes and (is_tested or is_all or gap >= max(_SURE_GAP, port.lost / 2)):
            signs = [f"{gap:,} frames in a row vanished on {view.direction(port.channel)}"] * (gap > 1)
            signs += ["the manager's test frames did not cross it"] * is_tested
            holes[port.channel >> 1] = ", and ".join(signs) + ", while both ports had light"
    return holes


def black_holes(view: View) -> Iterator[Finding]:
    holes = _holes(view)
    losing = holes.keys() | {port.channel >> 1 for port in view.ports if port.lost}
    for name in sorted(view.channels_from, key=lambda each: -len(view.channels_from[each])):
        own = {channel >> 1 for channel in view.channels_from[name]}
        used = {
            c >> 1
            for c in view.channels_from[name]
            if view.ports[c].sent_bytes or view.ports[c ^ 1].sent_bytes
        }
        if (
            own & holes.keys()
            and len(own & losing) > 1
            and (losing <= own or len(own & losing) > len(used) / 2)
        ):
            first = next(holes[cable] for cable in holes if cable in own)
            evidence = f"{len(own & losing)} of its {len(own)} cables lose frames: {first}"
            yield Finding("black-hole", name, evidence, "drain and restart it")
            holes = {cable: text for cable, text in holes.items() if cable not in own}
    for cable, evidence in holes.items():
        yield Finding(
            "black-hole", view.plan.cables[cable].name, evidence, "shut the port, so that routes leave it"
        )


def losses(view: View) -> Iterator[Finding]:
    holes = _holes(view)
    in_a_hole = {each.where for each in black_holes(view)} if holes else set()
    erring = {port.channel >> 1 for port in view.ports if port.lost or port.damaged}
    used = {port.channel >> 1 for port in view.ports if port.sent_bytes}
    for port in sorted(view.ports, key=lambda each: -each.lost - each.damaged):
        errors = port.lost + port.damaged
        cable = view.plan.cables[port.channel >> 1]
        is_forgiven = errors == 1 and view.plan.frame < _FORGIVEN_RATE * port.sent_bytes
        if errors and not is_forgiven and port.channel >> 1 not in holes and in_a_hole.isdisjoint(cable.ends):
            evidence = (
                f"of {format_size(port.sent_bytes)} on {view.direction(port.channel)}, frames lost: "
                f"{port.lost:,}; with a bad FCS: {port.damaged:,}; replayed by the link: {port.replays:,}"
            )
            advice = "clean or replace the optics" + (
                "" if port.replays else "; links.retry hides it meanwhile"
            )
            if len(erring) > max(_MANY, len(used) / 2):
                evidence += (
                    f"; it is the worst, but {len(erring):,} of {len(used):,} cables in use have errors"
                )
                yield Finding(
                    "lossy-link",
                    cable.name,
                    evidence,
                    "look for a cause that they share: the kind of optics, FEC, heat",
                )
                return
            yield Finding("lossy-link", cable.name, evidence, advice)


def slow(view: View) -> Iterator[Finding]:
    """Against the plan, and against the middle one of the cables of its kind."""
    kinds: dict[tuple[str | None, ...], list[tuple[int, int]]] = defaultdict(list)
    for channel in range(len(view.ports)):
        figures = view.planned_rate(channel), view.plan.cables[channel >> 1].delays[channel & 1]
        kinds[view.kind_of_cable(channel)].append(figures)
    usual = {
        kind: (
            statistics.median_low(rate for rate, _ in each),
            statistics.median_high(delay for _, delay in each),
        )
        for kind, each in kinds.items()
    }
    found = []
    for port in (each for each in view.ports if each.least_rate):
        name = view.cable_name(port.channel)
        way = view.direction(port.channel)
        planned = view.planned_rate(port.channel)
        own = planned, view.plan.cables[port.channel >> 1].delays[port.channel & 1]
        for whose, (rate, delay) in (
            ("the plan has", own),
            ("most of its kind have", usual[view.kind_of_cable(port.channel)]),
        ):
            if port.least_rate < rate:
                evidence = f"{way} ran at {format_rate(port.least_rate)}, where {whose} {format_rate(rate)}"
                found.append((port.least_rate / rate, name, evidence))
                break
            if port.most_delay > 2 * delay + view.plan.round_trip // 8:
                evidence = f"{way} took {format_time(port.most_delay)}, where {whose} {format_time(delay)}"
                found.append((delay / port.most_delay, name, evidence))
                break
    for _, name, evidence in sorted(found):
        yield Finding(
            "slow-link", name, evidence, "reseat or replace it, or shut it if there is another path"
        )
