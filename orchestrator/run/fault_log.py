"""What befell the fabric in a run, and what was done about it, as it stands in the result."""

from __future__ import annotations

from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.control.scheduler import Event
from fabriclab.orchestrator.results.recovery import Effect, Firing, Recovery
from fabriclab.orchestrator.results.result import EventRecord, FaultRecord
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.faults.entries import Fault
from fabriclab.orchestrator.topology.loading.load import Topology

# Every other kind of fault is an outage.
_EFFECTS = {
    "degrade": Effect.SLOWDOWN,
    "miswire": Effect.SLOWDOWN,
    "drop": Effect.MOMENT,
    "miscompute": Effect.MOMENT,
    "restart": Effect.MOMENT,
    "up": Effect.MOMENT,
}


def fault_records(
    fabric: ControlPlane, topology: Topology, end: int
) -> tuple[list[FaultRecord], list[str], list[Firing]]:
    """The records, a warning for each fault that never fired, and when each of the others did."""
    records = []
    warnings = []
    firings = []
    for number, fault in enumerate(topology.faults):
        fired = fabric.faults.fired.get(number)
        # A drop may hit one of the acknowledgements that follow the end.
        if fired is not None and (fired <= end or fault.kind == "drop"):
            records.append(FaultRecord({fault.kind: fault.target, "fired_us": fired / US}))
            firings.append(Firing(fired, _EFFECTS.get(fault.kind, Effect.OUTAGE)))
        else:
            records.append(FaultRecord({fault.kind: fault.target, "fired_us": None}))
            reason = _why_not(fault, fabric.faults.armed.get(number, end + 1) <= end, end)
            warnings.append(f"the fault '{fault.kind}: {fault.target}' never fired: {reason}")
    for death in fabric.deaths.log:
        names = [topology.wiring.device_name(device) for device in death.devices]
        records.append(
            FaultRecord(
                kill=names[0] if len(names) == 1 else names, fired_us=death.time / US, cause=death.how
            )
        )
        firings.append(Firing(death.time, Effect.OUTAGE))
    return records, warnings, firings


def struck_in(fabric: ControlPlane) -> list[str]:
    wiring = fabric.wiring
    faults = [fabric.topology.faults[number] for number in fabric.faults.fired]
    devices = set[int]().union(
        *(each.devices for each in faults), *(each.devices for each in fabric.deaths.log)
    )
    cables = {channel >> 1 for each in faults for channel in each.channels}
    return [*map(wiring.device_name, sorted(devices)), *map(wiring.cable_name, sorted(cables))]


def _why_not(fault: Fault, was_armed: bool, end: int) -> str:
    if was_armed and fault.kind == "drop":
        return f"fewer than {fault.entry.nth} frames passed"
    if was_armed and fault.kind == "miscompute":
        return "that engine gave no result from then on"
    if was_armed:
        return f"nothing happened to fail in {format_time(end)}; shorten mtbf"
    return f"the job ended at {format_time(end)}" + (
        f", too soon after step {fault.entry.step} or before it" if fault.entry.step else ""
    )


def timeline_records(
    events: list[Event], recoveries: list[Recovery], step_ends: set[int]
) -> list[EventRecord]:
    recovered = [
        Event(time, "recovered", "a step has ended" if time in step_ends else "the job has ended")
        for time in {each.ended for each in recoveries}
        if time is not None
    ]
    return [
        EventRecord(time_us=event.time / US, event=event.kind, what=event.what)
        for event in sorted(events + recovered, key=lambda each: each.time)
    ]
