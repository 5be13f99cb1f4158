"""Rules about single cables."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.model.channels import cable_of, channels_of
from fabriclab.model.readings import PortReading
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.diagnosis import switches
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

# A *gap* is a run of frames that were lost in a row. Even a cable that loses a third of its frames seldom has
# a gap as long as the first figure. The second is enough where the cable has lost nothing else.
_SURE_GAP = 12
_SHORT_GAP = 3
# A single error is forgiven, as long as it is rarer than this among full frames.
_FORGIVEN_ERROR_RATE = 1e-3
# Errors on more cables than this, and on most of those in use, are the fabric's and not one cable's.
_MANY_CABLES = 4


def outages(view: View, *, in_use: bool) -> Iterator[Finding]:
    """Finds cables that lost their light, among those that carried something or else among the others."""
    found = []
    for number, cable in enumerate(view.plan.cables):
        ports = [view.ports[channel] for channel in channels_of(number)]
        port = max(ports, key=lambda each: (each.outages, each.is_dark))
        if in_use != any(each.sent_bytes for each in ports):
            continue
        if port.outages and cable.in_service and view.has_died.isdisjoint(cable.ends):
            found.append((-port.dark_time, _outage(view, port)))
    return (finding for _, finding in sorted(found))


def _outage(view: View, port: PortReading) -> Finding:
    name = view.cable_name(port.channel)
    lost_light = f"the port of {view.sender(port.channel)} lost its light"
    if port.is_dark and port.outages == 1:
        return Finding(
            Cause.LINK_DOWN, name, f"{lost_light}, and is still dark", "replace the cable or its optics"
        )
    dark = format_time(min(port.dark_time, view.time))
    times = f"once, for {dark}" if port.outages == 1 else f"{port.outages:,} times, for {dark} in all"
    advice = "take it out of service, or let manager.damping do so; then clean or replace the optics"
    return Finding(Cause.FLAPPING_LINK, name, f"{lost_light} {times}", advice)


def black_holes(view: View) -> Iterator[Finding]:
    """Names a device where several of its cables lose frames, and otherwise the cable."""
    holes = _black_hole_cables(view)
    losing = holes.keys() | {cable_of(port.channel) for port in view.ports if port.lost}
    in_use = view.cables_in_use()
    for name in sorted(view.channels_from, key=lambda each: -len(view.channels_from[each])):
        own = view.cables_at(name)
        # A NIC has so few cables that chance loss on a second one is no sign against the NIC.
        own_losing = own.intersection(holes if view.is_nic(name) else losing)
        if own.isdisjoint(holes) or len(own_losing) <= 1:
            continue
        if losing <= own or len(own_losing) > len(own & in_use) / 2:
            first = next(holes[cable] for cable in holes if cable in own)
            evidence = f"{len(own_losing)} of its {len(own)} cables lose frames: {first}"
            yield Finding(Cause.BLACK_HOLE, name, evidence, "drain and restart it")
            holes = {cable: text for cable, text in holes.items() if cable not in own}
    for cable, evidence in holes.items():
        yield Finding(
            Cause.BLACK_HOLE, view.plan.cables[cable].name, evidence, "shut the port, so that routes leave it"
        )


def _black_hole_cables(view: View) -> dict[int, str]:
    """The cables that lose every frame, the worst first, each with the evidence."""
    tested = {news.where for news in view.told(EventKind.DETECTED) if news.what.endswith("loses every frame")}
    holes = {}
    for port in sorted(view.ports, key=lambda each: -each.longest_gap):
        cable = cable_of(port.channel)
        gap = port.longest_gap
        failed_the_test = view.cable_name(port.channel) in tested
        has_only_that_gap = gap == port.lost and gap >= _SHORT_GAP and not port.damaged
        has_long_gap = gap >= max(_SURE_GAP, port.lost / 2)
        if cable in holes or not (failed_the_test or has_only_that_gap or has_long_gap):
            continue
        signs = []
        if gap > 1:
            signs.append(f"{gap:,} frames in a row vanished on {view.direction(port.channel)}")
        if failed_the_test:
            signs.append("the manager's test frames did not cross it")
        holes[cable] = ", and ".join(signs) + ", while both ports had light"
    return holes


def wrong_mtus(view: View) -> Iterator[Finding]:
    """Finds ports that discard giants. A healthy one has none, so a single one is enough."""
    for port in sorted(view.ports, key=lambda each: -each.giants):
        if port.giants:
            evidence = f"frames discarded as too long for {view.direction(port.channel)}: {port.giants:,}"
            advice = "raise its MTU to that of the NICs, or lower transport.mtu"
            yield Finding(Cause.MTU_MISMATCH, view.cable_name(port.channel), evidence, advice)


def losses(view: View) -> Iterator[Finding]:
    """Finds cables that lose or damage some frames, or the switch or fabric that they have in common."""
    holes = set(_black_hole_cables(view))
    for finding in black_holes(view) if holes else ():
        holes |= view.cables_at(finding.where) if finding.where in view.channels_from else set()
    ports = [
        port for port in view.ports if (port.lost or port.damaged) and cable_of(port.channel) not in holes
    ]
    ports.sort(key=lambda each: -each.lost - each.damaged)
    erring = {cable_of(port.channel) for port in ports}
    in_use = view.cables_in_use()
    lossy_switches = list(switches.lossy(view, erring))
    # One bad switch may have most of a small fabric's cables, and one more cable may have a fault of its own.
    has_one_source = bool(lossy_switches) and len(erring - lossy_switches[0].cables) <= 1
    if len(erring) > max(_MANY_CABLES, len(in_use) / 2) and not has_one_source:
        worst = _lossy_link(view, ports[0])
        share = f"{len(erring):,} of {len(in_use):,}"
        yield worst._replace(
            evidence=f"{worst.evidence}; it is the worst, but {share} cables in use have errors",
            advice="look for a cause that they share: the kind of optics, FEC, heat",
        )
        return
    for switch in lossy_switches:
        erring -= switch.cables
        yield switch.finding
    for port in ports:
        is_forgiven = port.lost + port.damaged == 1 and view.frame < _FORGIVEN_ERROR_RATE * port.sent_bytes
        if cable_of(port.channel) in erring and not is_forgiven:
            yield _lossy_link(view, port)


def _lossy_link(view: View, port: PortReading) -> Finding:
    evidence = (
        f"of {format_size(port.sent_bytes)} on {view.direction(port.channel)}, frames lost: "
        f"{port.lost:,}; with a bad FCS: {port.damaged:,}; replayed by the link: {port.replays:,}"
    )
    advice = "clean or replace the optics"
    if not port.replays:
        advice += "; links.retry hides it meanwhile"
    if switches.could_be_the_sender(view, port):
        advice += f"; {view.sender(port.channel)} sent too little on its other cables to be ruled out"
    return Finding(Cause.LOSSY_LINK, view.cable_name(port.channel), evidence, advice)


class _Expected(NamedTuple):
    rate: int
    delay: int
    # Whose figures these are, in words.
    whose: str


class _Shortfall(NamedTuple):
    # The share of the expected speed that the link had.
    share: float
    cable: str
    evidence: str


def slow(view: View) -> Iterator[Finding]:
    """Holds each link against its plan, and then against the median of the cables of its kind."""
    usual = _usual_by_kind(view)
    found = []
    for port in view.ports:
        if not port.least_rate:
            continue  # It has sent nothing.
        planned = _Expected(view.planned_rate(port.channel), view.planned_delay(port.channel), "the plan has")
        of_its_kind = usual[view.kind_of_cable(port.channel)]
        if shortfall := _shortfall(view, port, planned) or _shortfall(view, port, of_its_kind):
            found.append(shortfall)
    for _, name, evidence in sorted(found):
        yield Finding(
            Cause.SLOW_LINK, name, evidence, "reseat or replace it, or shut it if there is another path"
        )


def _usual_by_kind(view: View) -> dict[tuple[str | None, ...], _Expected]:
    channels_by_kind = defaultdict(list)
    for channel in range(len(view.ports)):
        channels_by_kind[view.kind_of_cable(channel)].append(channel)
    return {
        kind: _Expected(
            rate=statistics.median_low(map(view.planned_rate, channels)),
            delay=statistics.median_high(map(view.planned_delay, channels)),
            whose="most of its kind have",
        )
        for kind, channels in channels_by_kind.items()
    }


def _shortfall(view: View, port: PortReading, expected: _Expected) -> _Shortfall | None:
    name = view.cable_name(port.channel)
    direction = view.direction(port.channel)
    if port.least_rate < expected.rate:
        rates = f"{format_rate(port.least_rate)}, where {expected.whose} {format_rate(expected.rate)}"
        return _Shortfall(port.least_rate / expected.rate, name, f"{direction} ran at {rates}")
    # A longer delay counts only if it is more than double, and also adds noticeably to the fabric's RTT.
    if port.most_delay > 2 * expected.delay + view.rtt_ps // 8:
        delays = f"{format_time(port.most_delay)}, where {expected.whose} {format_time(expected.delay)}"
        return _Shortfall(expected.delay / port.most_delay, name, f"{direction} took {delays}")
    return None
