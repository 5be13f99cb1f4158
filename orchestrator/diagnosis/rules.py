"""Runs the rules, and orders their findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from fabriclab.core.wording import one_of
from fabriclab.model.counters import Counters, total
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.schedule import Schedule
from fabriclab.orchestrator.diagnosis import (
    devices,
    host_links,
    links,
    optics,
    ranks,
    switches,
    traffic,
    tuning,
)
from fabriclab.orchestrator.diagnosis.consequences import without_consequences
from fabriclab.orchestrator.diagnosis.finding import FOUND_WITHOUT_FRAMES, Cause, Finding
from fabriclab.orchestrator.diagnosis.maintenance import without_planned_work
from fabriclab.orchestrator.diagnosis.shared_devices import with_cables_merged
from fabriclab.orchestrator.diagnosis.view import View
from fabriclab.orchestrator.results.observation import Observation

_Rule = Callable[[View], Iterator[Finding]]

_dead_in_use = partial(devices.dead, in_use=True)
_dead_and_unused = partial(devices.dead, in_use=False)
# These see the whole fabric, since xPUs and servers are on both networks. Every other rule is run once for
# each network, because one network's rates, RTT and traffic are no norm for the other's.
_OF_THE_WHOLE_FABRIC: set[_Rule] = {
    _dead_in_use,
    _dead_and_unused,
    devices.stalled,
    devices.found_at_bring_up,
    ranks.slow_to_compute,
    ranks.missing_from_reductions,
    ranks.needless_crossings,
    ranks.throttled,
    devices.dead_manager,
    switches.short_of_buffer,
    host_links.stalls,
}
# What is broken comes before what is merely slow, and that before the congestion which either causes.
# Each rule gives its own findings worst first.
_RULES: tuple[_Rule, ...] = (
    _dead_in_use,
    links.black_holes,
    links.wrong_mtus,
    partial(links.outages, in_use=True),
    host_links.stalls,
    devices.stalled,
    traffic.stuck_pauses,
    ranks.missing_from_reductions,
    links.losses,
    switches.short_of_buffer,
    devices.found_at_bring_up,
    devices.odd_firmware,
    links.slow,
    host_links.slow,
    ranks.throttled,
    optics.dying,
    devices.dead_manager,
    _dead_and_unused,
    partial(links.outages, in_use=False),
    ranks.slow_to_compute,
    tuning.short_headroom,
    tuning.small_windows,
    traffic.misclassified,
    tuning.starved_classes,
    ranks.needless_crossings,
    traffic.polarised,
    traffic.incasts,
    traffic.deadlocks,
    traffic.spreading_pauses,
)
# One setting shows in many places at once, so each of these gives one finding, which names the other places.
_OF_ONE_SETTING: set[_Rule] = {
    tuning.short_headroom,
    tuning.small_windows,
    tuning.starved_classes,
    traffic.misclassified,
    traffic.polarised,
    traffic.spreading_pauses,
}
_MAX_FINDINGS_OF_A_CAUSE = 16
_OTHER_PLACES_SHOWN = 3


def without_findings(observation: Observation) -> str:
    """What to say when no rule has anything."""
    if not observation.fidelity.has_frames:
        return "no finding among devices and links"
    counters = total([Counters(), *(life.counters for life in observation.lives)])
    harms = {
        "dropped at full queues": counters.congestion_drops,
        "trimmed": counters.trimmed,
        "retransmitted": counters.retransmitted,
    }
    seen = "; ".join(f"{what}: {frames:,}" for what, frames in harms.items() if frames)
    if not seen:
        return "no finding"
    return f"no finding, since no known cause matches. Frames {seen}"


def not_looked_for(observation: Observation) -> str | None:
    """The causes that this run's readings could not have shown."""
    if observation.fidelity.has_frames:
        return None
    causes = [str(cause) for cause in Cause if cause not in FOUND_WITHOUT_FRAMES]
    return f"with no frames, nothing can show {one_of(causes)}; run it again at fidelity {Fidelity.TIMING}"


def diagnose(observation: Observation) -> list[Finding]:
    """The findings, the likeliest cause first. Each cause is given once for each place."""
    whole = [View(observation)]
    plan = observation.plan
    by_network = [View(observation, network) for network in plan.networks] if plan.scale_up else whole
    found = dict[tuple[Cause, str], Finding]()
    for rule in _RULES:
        # The hostile schedule makes ranks slow on purpose.
        if rule is ranks.slow_to_compute and observation.schedule is Schedule.HOSTILE:
            continue
        # Whatever slows traffic makes pauses spread, so they are a finding only where nothing else is.
        if rule is traffic.spreading_pauses and found:
            continue
        for view in whole if rule in _OF_THE_WHOLE_FABRIC else by_network:
            for finding in _as_one(list(rule(view))) if rule in _OF_ONE_SETTING else rule(view):
                found.setdefault((finding.cause, finding.where), finding)
    has_frames = observation.fidelity.has_frames
    findings = [each for each in found.values() if has_frames or each.cause in FOUND_WITHOUT_FRAMES]
    for sift in (without_planned_work, without_consequences, with_cables_merged):
        findings = sift(whole[0], findings)
    return list(_first_of_each_cause(findings))


def _as_one(findings: list[Finding]) -> list[Finding]:
    """The first, with the places of the others in its evidence."""
    others = list(dict.fromkeys(each.where for each in findings))[1:]
    if not others:
        return findings[:1]
    places = ", ".join(others[:_OTHER_PLACES_SHOWN])
    if len(others) > _OTHER_PLACES_SHOWN:
        places += f" and {len(others) - _OTHER_PLACES_SHOWN:,} more"
    return [findings[0]._replace(evidence=f"{findings[0].evidence}; likewise at {places}")]


def _first_of_each_cause(findings: list[Finding]) -> Iterator[Finding]:
    counts = Counter[Cause]()
    for finding in findings:
        counts[finding.cause] += 1
        if counts[finding.cause] <= _MAX_FINDINGS_OF_A_CAUSE:
            yield finding
