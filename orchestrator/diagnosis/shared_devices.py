"""Makes one finding of those on most cables of one switch or NIC."""

from __future__ import annotations

from collections import defaultdict

from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

# What is said of cables that each have a finding with this cause.
_IN_WORDS = {
    Cause.LINK_DOWN: "are down",
    Cause.FLAPPING_LINK: "went down and came back",
    Cause.SLOW_LINK: "are slow",
    Cause.MTU_MISMATCH: "discard long frames",
    Cause.LOSSY_LINK: "have errors",
    Cause.DYING_OPTIC: "have a high pre-FEC BER",
}
# A cable shows these even if it carries nothing.
_SHOWN_WHEN_IDLE = (Cause.LINK_DOWN, Cause.FLAPPING_LINK)


def with_cables_merged(view: View, findings: list[Finding]) -> list[Finding]:
    """The one finding stands where the first of them stood."""
    ends_of = {cable.name: cable.ends for cable in view.plan.cables}
    shared = defaultdict(list)
    for finding in findings:
        for end in ends_of.get(finding.where, ()) if finding.cause in _IN_WORDS else ():
            shared[end, finding.cause].append(finding)
    in_use = view.cables_in_use()
    replaced: dict[Finding, Finding] = {}
    for (name, cause), group in sorted(shared.items(), key=lambda item: -len(item[1])):
        own = [finding for finding in group if finding not in replaced]
        cables = view.cables_at(name) if cause in _SHOWN_WHEN_IDLE else view.cables_at(name) & in_use
        if len(own) <= max(1, len(cables) / 2):
            continue
        first = own[0]
        which = "cables" if cause in _SHOWN_WHEN_IDLE else "cables in use"
        share = f"{len(own)} of {name}'s {max(len(own), len(cables))} {which} {_IN_WORDS[cause]}"
        neighbours = {end for finding in own for end in ends_of[finding.where]} - {name}
        if view.is_nic(name):
            advice = f"look first at what they share, which is {name} and its connector; then {first.advice}"
            merged = first._replace(evidence=f"{first.evidence}; {share}", advice=advice)
        elif len(neighbours) > 1:
            evidence = f"{share}; on {first.where}, {first.evidence}"
            advice = "check its pipeline, line cards, cooling and port settings; drain it meanwhile"
            merged = Finding(Cause.DEGRADED_SWITCH, name, evidence, advice)
        else:
            continue  # Cables that all lead to one neighbour say as much against that neighbour.
        replaced |= dict.fromkeys(own, merged)
    by_cause_and_place: dict[tuple[Cause, str], Finding] = {}
    for finding in (replaced.get(each, each) for each in findings):
        by_cause_and_place.setdefault((finding.cause, finding.where), finding)
    return list(by_cause_and_place.values())
