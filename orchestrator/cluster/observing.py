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
    """This reads the workers, so all of them must stand at the same time."""
    control_plane = job.control_plane
    now = control_plane.control_queue.now
    return observe(control_plane, control_plane.clock.read(now), now)


def seen_of_running(job: RunningJob) -> Observed:
    timeline = job.control_plane.control_queue.timeline
    faults = [(each.time, str(each.kind), each.what) for each in timeline if each.kind in INJECTED]
    return Observed(
        job=job.record.view.number,
        observation=observe_running(job),
        result=None,
        faults=faults,
        struck=struck_in(job.control_plane),
    )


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
