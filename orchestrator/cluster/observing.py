"""What a standing cluster shows of a job that is running or has ended."""

from __future__ import annotations

from fabriclab.core.units import US
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.disclosure import is_private
from fabriclab.orchestrator.cluster.messages import JobView, Observed
from fabriclab.orchestrator.cluster.running import RunningJob
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.run.fault_log import struck_in
from fabriclab.orchestrator.run.observe import INJECTED, observe


def observe_running(job: RunningJob) -> Observation:
    fabric = job.coordinator.control_plane
    return observe(fabric, fabric.clock.read(fabric.control_queue.now), fabric.control_queue.now)


def seen_of_running(job: RunningJob) -> Observed:
    """Only while all workers stand at the same time, since it asks them."""
    fabric = job.coordinator.control_plane
    faults = [
        (each.time, str(each.kind), each.what)
        for each in fabric.control_queue.timeline
        if each.kind in INJECTED
    ]
    return Observed(job.record.view.number, observe_running(job), None, faults, struck_in(fabric))


def seen_of_ended(view: JobView) -> Observed | None:
    """None if the job has no result."""
    if view.outcome is None:
        return None
    outcome = packing.unpack(view.outcome)
    faults = [
        (round(each["time_us"] * US), each["event"], each["what"])
        for each in outcome.result.timeline
        if each["event"] in INJECTED
    ]
    return Observed(
        job=view.number,
        observation=outcome.observation,
        result=values.pack(outcome.result),
        faults=faults,
        struck=outcome.struck,
        is_private=is_private(view),
    )
