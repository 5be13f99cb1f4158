"""Leaves out the findings that an earlier one explains, so that one fault is one finding."""

from __future__ import annotations

from collections import defaultdict

from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

_STOPS = {Cause.DEAD_DEVICE, Cause.HUNG_DEVICE, Cause.STRAGGLER, Cause.PFC_STORM}
_SLOWS = {Cause.SLOW_LINK, Cause.DEGRADED_SWITCH, Cause.FIRMWARE_MISMATCH}
_CUTS = {Cause.LINK_DOWN, Cause.FLAPPING_LINK, Cause.BLACK_HOLE, Cause.MTU_MISMATCH}
# By the cause of a finding: the causes that explain it if they are at the same device, at a cable of it, or
# at the switch in front of a NIC.
_EXPLAINED_NEARBY = {
    Cause.SLOW_LINK: {Cause.FIRMWARE_MISMATCH},
    Cause.LINK_DOWN: {Cause.FIRMWARE_MISMATCH},
    Cause.SHORT_HEADROOM: {Cause.HUNG_DEVICE, Cause.STRAGGLER},
    Cause.STRAGGLER: {Cause.SLOW_XPU},
    Cause.MISSING_RANK: {Cause.STRAGGLER},
    Cause.INCAST: _STOPS | _SLOWS | _CUTS,
}
# And those that explain it wherever they are.
_EXPLAINED_ANYWHERE = {
    Cause.MISSING_RANK: {Cause.HUNG_DEVICE},
    Cause.INCAST: {Cause.SHORT_HEADROOM},
    Cause.RANK_ORDER: {Cause.MISWIRED},
    Cause.STARVED_CLASS: {Cause.QOS_MISCLASSIFIED},
}


def without_consequences(view: View, findings: list[Finding]) -> list[Finding]:
    ends_of = {cable.name: cable.ends for cable in view.plan.cables}

    def is_near(one: str, other: str) -> bool:
        if view.is_nic(other) and one in view.plan.switches:
            return one in map(view.receiver, view.channels_from[other])
        return one == other or one in ends_of.get(other, ()) or other in ends_of.get(one, ())

    def explains(earlier: Finding, later: Finding) -> bool:
        return earlier.cause in _EXPLAINED_ANYWHERE.get(later.cause, ()) or is_near(
            earlier.where, later.where
        )

    kept: list[Finding] = []
    by_cause: dict[Cause, list[Finding]] = defaultdict(list)
    for finding in findings:
        causes = _EXPLAINED_ANYWHERE.get(finding.cause, set()) | _EXPLAINED_NEARBY.get(finding.cause, set())
        if not any(explains(earlier, finding) for cause in causes for earlier in by_cause[cause]):
            kept.append(finding)
            by_cause[finding.cause].append(finding)
    return kept
