"""Rules about devices, and about what the manager found at bring-up."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator

from fabriclab.core.units import format_time
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.view import View

# A rank lags if it computes for this many times the median, and for this share of the run beyond it.
_LAG_FACTOR = 2
_LAG_SHARE = 0.25
_FIRMWARE = "firmware-mismatch", "bring it to a version that the compatibility matrix admits"
_AT_BRING_UP = {
    "miswired": ("miswired", "move the cable back to its planned port"),
    "quarantined": _FIRMWARE,
    "degraded": _FIRMWARE,
    "untrained": ("link-down", "clean or replace the optics, and check that both ends share a rate"),
    "unheard": ("link-down", "check that the cable is seated and both ends have power"),
    "slowed": ("slow-link", "clean or replace the optics, and check the rates of both ends"),
}


def dead(view: View, *, in_use: bool) -> Iterator[Finding]:
    """An xPU and its NIC die together, and go by the xPU's name."""
    for name in sorted(view.has_died, key=lambda each: (each not in view.absent, each)):
        is_switch = name in view.plan.switches
        if (name.startswith("nic") and not is_switch) or in_use != (is_switch or name in view.members):
            continue
        ports = view.channels_from[name if name in view.plan.switches else name.replace("xpu", "nic")]
        dark = sum(view.ports[channel ^ 1].outages > 0 for channel in ports)
        heard = [each.time for each in view.told("detected") if each.where == name]
        evidence = "it does not answer" if name in view.absent else "its counters have started again from 0"
        evidence += f"; cables of its that went dark at the far end: {dark} of {len(ports)}"
        evidence += f"; the manager found it dead at {format_time(heard[0])}" if heard else ""
        cure = "restart or replace it" if name in view.absent else "find out why it restarted"
        spare = ", and let the job shrink or take in a spare" * (name in view.members)
        yield Finding("dead-device", name, evidence, cure + spare)


def stalled(view: View) -> Iterator[Finding]:
    stalls = {name: max(life.reading.stall for life in lives) for name, lives in view.lives.items()}
    for name in sorted(filter(stalls.__getitem__, stalls), key=lambda each: -stalls[each]):
        evidence = (
            f"its work waited for up to {format_time(stalls[name])} to be taken up, "
            f"where a round trip takes {format_time(view.plan.round_trip)}"
        )
        yield Finding(
            "straggler", name, evidence, "look for throttling or a busy processor there, or drain it"
        )


def slow_to_compute(view: View) -> Iterator[Finding]:
    """Only among ranks that make the same collective calls, since others may differ by design."""
    alike: dict[tuple[tuple[str, int], ...], dict[str, int]] = {}
    for name, (life, *_) in view.lives.items():
        if (rank := life.reading.rank) and rank.latencies.keys() - {"window", "line up"}:
            calls = tuple(sorted((call, sum(each.buckets)) for call, each in rank.latencies.items()))
            alike.setdefault(calls, {})[name] = rank.computing
    for times in alike.values():
        usual = statistics.median_low(times.values())
        for name in sorted(times, key=lambda each: -times[each]):
            if times[name] > _LAG_FACTOR * usual and times[name] - usual > _LAG_SHARE * view.time:
                evidence = (
                    f"it spent {format_time(times[name])} outside the fabric's calls, and the median of "
                    f"{len(times)} ranks {format_time(usual)}, so the others waited for it"
                )
                yield Finding("straggler", name, evidence, "even out the work, or move the rank to a spare")


def found_at_bring_up(view: View) -> Iterator[Finding]:
    of_the_dead = {view.cable_name(channel) for name in view.has_died for channel in view.channels_from[name]}
    for event, (cause, advice) in _AT_BRING_UP.items():
        for news in view.told(event):
            if event != "unheard" or news.where not in of_the_dead:
                yield Finding(cause, news.where, f"at bring-up: {news.what}", advice)


def odd_firmware(view: View) -> Iterator[Finding]:
    """With no rule of the matrix to say so, a version is suspect if it is rare and can do less."""
    versions = Counter(version for name, version in view.plan.firmware.items() if view.is_nic(name))
    for news in view.told("limited") if versions else ():
        usual = versions.most_common(1)[0][0]
        own = view.plan.firmware.get(news.where)
        if own not in (None, usual):
            evidence = f"{news.what}; it runs {own}, and {versions[usual]} other NICs run {usual}"
            yield Finding("firmware-mismatch", news.where, evidence, f"bring it to {usual}")
