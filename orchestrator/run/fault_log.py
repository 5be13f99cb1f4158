"""The parts of a result that tell of faults: which fired, what they hit, and the timeline."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.units import US, format_time
from fabriclab.model.channels import cable_of
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.control.timeline import Event, EventKind
from fabriclab.orchestrator.results.recovery import Firing, Recovery
from fabriclab.orchestrator.results.result import EventRecord, FaultRecord
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.faults.drained_parts import parts_of
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault
from fabriclab.orchestrator.topology.loading.load import Topology


def fault_records(
    control_plane: ControlPlane, topology: Topology, end: int
) -> tuple[list[FaultRecord], list[str], list[Firing]]:
    """A record of each fault and crash, a warning for each fault that never fired, and when the rest did."""
    injector = control_plane.faults
    records = []
    warnings = []
    firings = []
    for number, fault in enumerate(topology.faults):
        fired_at = injector.fired.get(number)
        if fired_at is not None and (fired_at <= end or fault.may_fire_after_the_job):
            records.append(FaultRecord({fault.key: fault.target, "fired_us": fired_at / US}))
            firings.append(Firing(fired_at, fault.effect))
        else:
            records.append(FaultRecord({fault.key: fault.target, "fired_us": None}))
            reason = _why_never_fired(fault, armed_at=injector.armed.get(number), end=end)
            if number in injector.refused:
                reason = f"it was refused, since {injector.refused[number]}"
            warnings.append(f"the fault '{fault.key}: {fault.target}' never fired: {reason}")
    for death in control_plane.crash_log.log:
        names = [topology.wiring.device_name(device) for device in death.devices]
        killed = names[0] if len(names) == 1 else names
        records.append(FaultRecord(kill=killed, fired_us=death.time / US, cause=death.how))
        firings.append(Firing(death.time, Effect.OUTAGE))
    return records, warnings, firings


def idle_drains(control_plane: ControlPlane, records: list[FaultRecord], end: int) -> Iterator[str]:
    """Warns of each drain that moved no traffic, since a run that then loses nothing has shown nothing."""
    timeline = control_plane.control_queue.timeline
    drained = {event.where for event in timeline if event.kind is EventKind.DRAINED and event.time <= end}
    for fault, record in zip(control_plane.topology.faults, records, strict=False):
        if not fault.drains or record.fired_us is None or fault.entry.standing:
            continue
        parts = parts_of(control_plane.wiring, fault.channels, fault.devices)
        if drained.isdisjoint(part.name for part in parts):
            yield (
                f"the fault 'drain: {fault.target}' moved no traffic, since it or the job ended first; "
                "a drain takes manager.converge or more, and a manager that is alive"
            )


def unnoticed_faults(topology: Topology, job_set: JobSet, records: list[FaultRecord]) -> Iterator[str]:
    """For a run that has succeeded, warns of each fault whose effect it could not have shown."""
    computing = {xpu for job in job_set.jobs if job.program.may_compute for xpu in job.xpus}
    for fault, record in zip(topology.faults, records, strict=False):
        if record.fired_us is None:
            continue
        subject = f"the fault '{fault.key}: {fault.target}'"
        if fault.spoils_results:
            yield f"{subject} made an addition wrong, and no rank noticed; the job's results may be wrong"
        if fault.speed and computing.isdisjoint(fault.devices):
            yield (
                f"{subject} slowed nothing, since no job computes there; "
                "try --workload training, or give a script --compute-rate"
            )


def _why_never_fired(fault: Fault, armed_at: int | None, end: int) -> str:
    if armed_at is not None and armed_at <= end:
        return fault.why_never_fired(end)
    reason = f"the job ended at {format_time(end)}"
    if fault.entry.step:
        reason += f", too soon after step {fault.entry.step} or before it"
    return reason


def struck_in(control_plane: ControlPlane) -> list[str]:
    """The names of the devices and cables that a fault or a crash has hit."""
    wiring = control_plane.wiring
    devices: set[int] = set()
    cables: set[int] = set()
    host_links: set[str] = set()
    for number in control_plane.faults.fired:
        fault = control_plane.topology.faults[number]
        devices.update(fault.devices)
        cables.update(map(cable_of, fault.channels))
        host_links.update(wiring.host_link_name(wiring.nic_at(each)) for each in fault.host_channels)
    for death in control_plane.crash_log.log:
        devices.update(death.devices)
    return [
        *map(wiring.device_name, sorted(devices)),
        *map(wiring.cable_name, sorted(cables)),
        *sorted(host_links),
    ]


def timeline_records(
    events: list[Event], recoveries: list[Recovery], step_ends: set[int]
) -> list[EventRecord]:
    recovered = [
        Event(time, EventKind.RECOVERED, "a step has ended" if time in step_ends else "the job has ended")
        for time in {each.ended for each in recoveries}
        if time is not None
    ]
    return [
        EventRecord(time_us=event.time / US, event=event.kind.value, what=event.what)
        for event in sorted(events + recovered, key=lambda each: each.time)
    ]
