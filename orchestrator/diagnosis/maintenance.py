"""Tells planned work from failures: a part may go dark or restart while it is drained and empty.

A rollout may also reboot a device with no drain, and the manager's news then says so.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from fabriclab.core.units import NEVER
from fabriclab.model.channels import channels_of
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

_OUTAGES = (Cause.DEAD_DEVICE, Cause.LINK_DOWN, Cause.FLAPPING_LINK)


def without_planned_work(view: View, findings: list[Finding]) -> list[Finding]:
    """What a part did to frames before it was drained is still a finding."""
    reboots = Counter(news.where for news in view.told(EventKind.REBOOTING))
    reboots.subtract(news.where for news in view.told(EventKind.INTERRUPTED))
    findings = [each for each in findings if not _has_only_rebooted(view, each, reboots[each.where])]
    windows = _times_out_of_use(view)
    if not windows:
        return findings
    return [each for each in findings if not (each.cause in _OUTAGES and _is_planned(view, each, windows))]


def _has_only_rebooted(view: View, finding: Finding, reboots: int) -> bool:
    deaths = sum(life.has_died for life in view.lives.get(finding.where, ()))
    return finding.cause is Cause.DEAD_DEVICE and 0 < deaths <= reboots


def _times_out_of_use(view: View) -> dict[str, list[range]]:
    """By part: from when it was empty until it was put back or needed."""
    windows: dict[str, list[range]] = defaultdict(list)
    for news in view.news:
        own = windows.get(news.where)
        if news.event == EventKind.EMPTY:
            windows[news.where].append(range(news.time, NEVER))
        elif news.event in (EventKind.UNDRAINED, EventKind.NEEDED) and own and own[-1].stop == NEVER:
            own[-1] = range(own[-1].start, news.time)
    return windows


def _is_planned(view: View, finding: Finding, windows: dict[str, list[range]]) -> bool:
    name = finding.where
    cables = {number: each for number, each in enumerate(view.plan.cables) if name in (each.name, *each.ends)}
    # A cable is also out of use while the device at either end of it is.
    ends = [end for cable in cables.values() if cable.name == name for end in cable.ends]
    own = [window for part in (name, *ends) for window in windows.get(part, ())]
    ports = [view.ports[channel] for number in cables for channel in channels_of(number)]
    is_still_out = finding.cause is Cause.LINK_DOWN or name in view.absent
    if not own or (is_still_out and all(window.stop < NEVER for window in own)):
        return False
    detections = [news.time for news in view.told(EventKind.DETECTED) if news.where == name]
    if not detections:
        # The outage was too short or too recent for the manager to time it.
        return not any(port.lost for port in ports)
    return all(any(time in window for window in own) for time in detections)
