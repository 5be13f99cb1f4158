"""What a standing cluster shows of its running or latest job."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import US
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.cluster import Cluster
from fabriclab.orchestrator.cluster.disclosure import is_private
from fabriclab.orchestrator.cluster.messages import Observed
from fabriclab.orchestrator.cluster.running import RunningJob
from fabriclab.orchestrator.observing.gathering import INJECTED, observe
from fabriclab.orchestrator.observing.observation import Observation
from fabriclab.orchestrator.run.fault_log import struck_in


def observe_running(job: RunningJob) -> Observation:
    fabric = job.conductor.fabric
    return observe(fabric, fabric.clock.read(fabric.agenda.now), fabric.agenda.now)


def observed(cluster: Cluster) -> Observed:
    """As an errand, since it asks the workers."""
    if job := cluster.running:
        fabric = job.conductor.fabric
        faults = [each[:3] for each in fabric.agenda.timeline if each.kind in INJECTED]
        return Observed(job.record.view.number, observe_running(job), None, faults, struck_in(fabric))
    view = next((each.view for each in reversed(cluster.jobs.all()) if each.view.outcome), None)
    if view is None or view.outcome is None:
        raise ConfigError("no job has run yet, so there is nothing to see; start one with submit")
    timeline = packing.unpack(view.outcome).result.timeline
    faults = [
        (round(each.time_us * US), each.event, each.what) for each in timeline if each.event in INJECTED
    ]
    outcome = view.outcome
    return Observed(
        view.number, outcome.observation, outcome.result, faults, outcome.struck, is_private(view)
    )
