"""Firmware on a standing cluster: the versions that live rollouts have installed last from job to job.

They reach each job as further entries under its topology's `devices`, so its record repeats it exactly.
"""

from __future__ import annotations

from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.orchestrator.cluster.event_log import EventLog
from fabriclab.orchestrator.cluster.live_drains import channels_cut_in_next_job
from fabriclab.orchestrator.cluster.live_faults import LiveFault, LiveFaults
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.faults.drained_parts import channels_in
from fabriclab.orchestrator.topology.firmware.fleet import Versions
from fabriclab.orchestrator.topology.firmware.rollout_plan import (
    Rehearsal,
    RolloutOutcome,
    RolloutPlan,
    rehearse,
)
from fabriclab.orchestrator.topology.loading.load import Topology


class ClusterFirmware:
    def __init__(self, topology: Topology, live: LiveFaults) -> None:
        self._fleet = topology.fleet
        self._wiring = topology.wiring
        self._live = live
        # These are replaced and never changed, since `status` reads them from another thread.
        self._installed: Versions = {}
        self.versions = topology.fleet.versions
        self.ruling = topology.survey.ruling

    def laid_over(self, written: dict[str, Any]) -> dict[str, Any]:
        """The keys of a topology, with the versions that have been installed since the cluster came up."""
        names_by_version: dict[str, list[str]] = {}
        for address, version in sorted(self._installed.items()):
            names_by_version.setdefault(version, []).append(self._wiring.names[address])
        own = written.get("devices") or []
        entries = [{"match": names, "firmware": version} for version, names in names_by_version.items()]
        if not entries or own[-len(entries) :] == entries:
            return written
        return written | {"devices": [*own, *entries]}

    def keep(self, installed: Versions) -> None:
        if installed:
            self._installed = {**self._installed, **installed}
            self.versions = {**self.versions, **installed}
            self.ruling = self._fleet.ruling(self.versions)

    def require_possible(self, live: LiveFault, control_plane: ControlPlane | None) -> None:
        """Refuses a rollout that would cut the fabric apart as it now is."""
        if live.fault.rollout:
            versions = control_plane.firmware.versions if control_plane else self.versions
            self._rehearse(live.fault.rollout, versions, has_job=bool(control_plane) or live.waits_for_a_job)
            if self._live.is_manager_dead() and not live.waits_for_a_job:
                raise ConfigError(
                    "upgrade: the manager is dead, so it can judge no device; try restart=manager"
                )

    def _rehearse(self, plan: RolloutPlan, versions: Versions, *, has_job: bool) -> Rehearsal:
        out = channels_cut_in_next_job(self._live, self._wiring) | channels_in(self._live.drained_parts())
        with option("upgrade"):
            return rehearse(plan, self._fleet, versions, out=out, dead=self._dead(), has_job=has_job)

    def _dead(self) -> set[int]:
        return self._wiring.addresses_of(self._live.dead())

    def roll_out_with_no_job(self, plan: RolloutPlan, event_log: EventLog) -> str:
        """With no traffic to move or measure, only the reboots take time. Says how it has ended."""
        rehearsal = self._rehearse(plan, self.versions, has_job=False)
        dead = self._dead()
        names = self._wiring.names

        def reboot(addresses: list[int], event: EventKind, versions: Versions) -> None:
            event_log.now += plan.reboot
            for address in addresses:
                if address not in dead:
                    event_log.write(event, f"{names[address]} to {versions.get(address, 'its old firmware')}")

        for batch in rehearsal.batches:
            reboot(batch.addresses, EventKind.UPGRADED, rehearsal.versions)
        due = [address for batch in rehearsal.batches for address in batch.addresses]
        if rehearsal.quarantine:
            outcome = RolloutOutcome.ROLLED_BACK if plan.may_roll_back else RolloutOutcome.STOPPED
            reason = f"after {rehearsal.batches[-1].name}, {rehearsal.quarantine}"
        else:
            skipped = [names[address] for address in due if address in dead]
            outcome, reason = plan.completion(skipped)
        if outcome is RolloutOutcome.ROLLED_BACK:
            for batch in reversed(rehearsal.batches):
                reboot(batch.addresses, EventKind.ROLLED_BACK, self.versions)
        else:
            self.keep({address: plan.firmware for address in due if address not in dead})
        ending = f"to {plan.firmware} {outcome}: {reason}"
        event_log.write(EventKind.ROLLOUT, ending)
        return f"rollout {ending}"
