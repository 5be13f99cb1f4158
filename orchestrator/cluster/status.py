"""The cluster's state as a document. It is read on the control thread, so it copies whatever it walks."""

from __future__ import annotations

import os
import time
from typing import Any

import msgspec

from fabriclab.core.units import US
from fabriclab.model.counters import total
from fabriclab.orchestrator.cluster.cluster import Cluster
from fabriclab.orchestrator.cluster.disclosure import error_for
from fabriclab.orchestrator.cluster.jobs import ClusterJob
from fabriclab.orchestrator.topology.faults.fault import CableState

VERSION = 1


def status_of(cluster: Cluster, name: str, role: str) -> dict[str, Any]:
    workers = cluster.workers
    fabric = cluster.fabric
    wiring = cluster.topology.wiring
    dead = set[int]()
    cables = dict[int, str]()
    if not cluster.is_without_faults:
        dead = cluster.live.dead()
        cables = cluster.live.cable_states(with_built_in=fabric is None)
    if fabric:
        dead = set(fabric.devices.dead)
        cables = cables | fabric.links.cable_states()
    if cluster.is_up:
        dead |= wiring.with_partners(
            device for worker in workers.absent() for device in workers.groups[worker]
        )
    for device in dead:
        cables |= dict.fromkeys(wiring.cables_at(wiring.address_of(device)), CableState.DOWN.value)
    counters = total([cluster.counters, *(list(fabric.clock.counters.values()) if fabric else ())])
    waiting_for = workers.pool.waiting_for if workers.pool and cluster.is_up else workers.absent()
    return {
        "version": VERSION,
        "cluster": name,
        "topology": cluster.topology.name,
        "state": "starting" if not cluster.is_up else "running" if cluster.event_log.job else "idle",
        "pid": os.getpid(),
        "time_us": cluster.event_log.now / US,
        "virtual_us_per_s": _pace(cluster),
        "waiting_for": [workers.names[worker] for worker in sorted(waiting_for)],
        "devices": _devices(cluster, dead),
        "links": [
            {"name": wiring.cable_name(cable), "state": cables.get(cable, CableState.UP.value)}
            for cable in range(wiring.cables)
        ],
        "faults": [live.written for live in cluster.live.in_force + cluster.live.armed],
        "faults_of_every_job": cluster.topology.written.get("faults") or [],
        "without_faults": cluster.is_without_faults,
        "jobs": [_job(record, role) for record in cluster.jobs.all()],
        "jobs_ended": cluster.jobs.ended,
        "counters": msgspec.structs.asdict(counters),
    }


def _pace(cluster: Cluster) -> float:
    """Over the last two seconds or so."""
    now = time.monotonic()
    recent = [each for each in list(cluster.pace) if time.monotonic() - each[0] < 3]
    return (
        round((cluster.event_log.now - recent[0][1]) / US / max(now - recent[0][0], 1e-3), 3) if recent else 0
    )


def _devices(cluster: Cluster, dead: set[int]) -> list[dict[str, Any]]:
    workers = cluster.workers
    wiring = cluster.topology.wiring
    worker_of = {device: worker for worker, group in enumerate(workers.groups) for device in group}
    devices = []
    for device in range(wiring.devices):
        pid = os.getpid()
        host = None
        if workers.pool and workers.supervisor:
            pid = workers.pool.pids.get(worker_of[device], 0)
            host = workers.supervisor.host_of(worker_of[device])
        state = "dead" if device in dead else "up" if pid else "starting"
        devices.append({"name": wiring.device_name(device), "state": state, "pid": pid or None, "host": host})
    return devices


def _job(record: ClusterJob, role: str) -> dict[str, Any]:
    view = record.view
    return {
        "id": view.number,
        "what": record.what,
        "state": view.state,
        "steps": view.steps,
        "start_us": None if record.start is None else record.start / US,
        "end_us": None if record.end is None else record.end / US,
        "digest": view.digest,
        "error": view.error and {"type": view.error_type, "message": error_for(role, view)},
    }
