"""Rules about the links between xPUs and their NICs."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

from fabriclab.core.units import format_rate, format_time
from fabriclab.model.readings import HostLinkReading
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

_ADVICE = "check the width and speed to which PCIe has trained; reseat the card, or move the rank to a spare"


def readings_in(view: View) -> list[HostLinkReading]:
    """One for each direction, and for each life of the device that sends on it."""
    readings = [each for lives in view.lives.values() for life in lives for each in life.reading.host_links]
    # An xPU is in the view of each network, but a host link only in that of its NIC.
    return [each for each in readings if view.has(each.link.partition("-")[2])]


def stalls(view: View) -> Iterator[Finding]:
    readings = readings_in(view)
    in_use = {each.link for each in readings if each.sent_bytes}
    for each in sorted(readings, key=lambda each: -each.stalled_time):
        if each.stalls and each.link in in_use:
            stalled = format_time(min(each.stalled_time, view.time))
            times = (
                f"once, for {stalled}" if each.stalls == 1 else f"{each.stalls:,} times, for {stalled} in all"
            )
            evidence = f"the host link {each.direction} stalled {times}, and lost nothing"
            advice = "look for PCIe errors that make it retrain; reseat the card or its riser"
            yield Finding(Cause.FLAPPING_LINK, each.link, evidence, advice)


def slow(view: View) -> Iterator[Finding]:
    """Holds each direction against its own plan, and against the median of the others of its network."""
    by_kind = defaultdict(list)
    for each in readings_in(view):
        by_kind[re.sub(r"\d+", "", each.link)].append(each)
    found = []
    for readings in by_kind.values():
        usual_rate = statistics.median_high(each.planned_rate for each in readings)
        usual_delay = statistics.median_low(each.planned_delay for each in readings)
        for each in readings:
            if not each.least_rate:
                continue  # It has sent nothing.
            # A host link that keeps up with its NIC's cables holds nothing back, even if those are slow.
            rate = min(max(each.planned_rate, usual_rate), each.cable_rate)
            delay = min(each.planned_delay, usual_delay)
            if each.least_rate < rate:
                share = each.least_rate / rate
                evidence = f"ran at {format_rate(each.least_rate)}, where {format_rate(rate)} is usual"
                evidence += f", and was busy for {format_time(each.busy_time)} of {format_time(view.time)}"
            elif each.most_delay > 2 * delay + view.rtt_ps // 8:
                share = delay / each.most_delay
                evidence = f"took {format_time(each.most_delay)}, where {format_time(delay)} is usual"
            else:
                continue
            found.append((share, each.link, f"the host link {each.direction} {evidence}"))
    for _, link, evidence in sorted(found):
        yield Finding(Cause.SLOW_LINK, link, evidence, _ADVICE)
