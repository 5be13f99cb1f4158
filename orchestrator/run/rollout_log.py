"""Firmware rollouts in a run: the refusal of a target that cannot be measured, and their records."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.units import US, format_time
from fabriclab.model.schedule import Schedule
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.faults.rollout import DeviceProgress
from fabriclab.orchestrator.results.result import RolloutCheckRecord, RolloutDeviceRecord, RolloutRecord
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.firmware.rollout_plan import RolloutOutcome


def require_measurable(fault: Fault, job_set: JobSet) -> None:
    target = fault.rollout.target if fault.rollout else None
    if target is None:
        return
    if job_set.schedule is Schedule.HOSTILE:
        raise ConfigError("slo: times mean nothing under the hostile schedule; leave one of them out")
    if not any(target.watches(job.name, is_background=job.background) for job in job_set.jobs):
        names = [job.name for job in job_set.jobs]
        raise ConfigError(f"slo.job: there is no job '{target.job:.60}'; {suggest(target.job, names)}")


def rollout_records(control_plane: ControlPlane, end: int) -> tuple[list[RolloutRecord], list[str]]:
    """A record of each `upgrade`, and a warning for each that began and is not done."""
    names = control_plane.wiring.names
    final_versions = control_plane.firmware.versions
    records = []
    warnings = []
    for number, fault in enumerate(control_plane.topology.faults):
        if fault.rollout is None:
            continue
        rollout = control_plane.rollouts.begun.get(number)
        outcome = rollout.outcome if rollout else RolloutOutcome.UNFINISHED
        reason = rollout.reason if rollout else "it had not begun"
        if outcome is RolloutOutcome.UNFINISHED:
            reason = f"when the job ended at {format_time(end)}, {reason}"
            if rollout and control_plane.manager_life.is_dead:
                reason += ", and the manager was dead"
        if rollout and outcome is not RolloutOutcome.DONE:
            remedy = "; a longer job gives it more time" if outcome is RolloutOutcome.UNFINISHED else ""
            warnings.append(f"the rollout '{fault}' is {outcome}: {reason}{remedy}")
        devices = [
            RolloutDeviceRecord(
                name=names[address],
                state=(rollout.progress[address] if rollout else DeviceProgress.UNTOUCHED).value,
                before=(rollout.versions_before if rollout else final_versions).get(address),
                firmware=final_versions.get(address),
            )
            for address in fault.rollout.addresses
        ]
        checks = [
            RolloutCheckRecord(
                devices=[names[address] for address in check.batch.addresses],
                time_us=check.time / US,
                job=check.measurement.job,
                steps=check.measurement.steps,
                percentile=check.measurement.percentile,
                measured_us=check.measurement.time / US,
                target_us=check.measurement.bound / US,
                met=check.measurement.is_met,
            )
            for check in (rollout.checks if rollout else ())
        ]
        records.append(
            RolloutRecord(
                upgrade=fault.target,
                firmware=fault.rollout.firmware,
                outcome=outcome.value,
                reason=reason,
                ended_us=None if rollout is None or rollout.ended_at is None else rollout.ended_at / US,
                devices=devices,
                checks=checks,
            )
        )
    return records, warnings
