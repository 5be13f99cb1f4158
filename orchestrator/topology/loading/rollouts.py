"""Refuses a rollout before anything runs: for its image, or for what its plan would do to the fabric."""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.faults.keys import WrittenFault
from fabriclab.orchestrator.topology.firmware.fleet import Fleet
from fabriclab.orchestrator.topology.firmware.images import require_trusted
from fabriclab.orchestrator.topology.firmware.rollout_plan import rehearse


def check_rollouts(
    written: Sequence[WrittenFault], faults: Sequence[Fault], fleet: Fleet, trusted_keys: Sequence[str]
) -> None:
    """Each is rehearsed on the versions that those before it are meant to leave."""
    rollouts = [(each, fault.rollout) for each, fault in zip(written, faults, strict=True) if fault.rollout]
    versions = fleet.versions
    for each, plan in sorted(rollouts, key=lambda rollout: (rollout[0].entry.step or 0, rollout[0].entry.at)):
        with each.at("image"):
            require_trusted(plan.image, plan.firmware, trusted_keys)
        with each.at("upgrade"):
            rehearsal = rehearse(plan, fleet, versions)
        if not (rehearsal.quarantine and plan.may_roll_back):
            versions = rehearsal.versions
