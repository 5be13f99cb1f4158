"""The cluster's state as a document.

It is built on the control thread while the main thread runs on, so it copies whatever it iterates over.
"""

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
from fabriclab.orchestrator.cluster.live_drains import drain_states
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.faults.drained_parts import DrainedPart
from fabriclab.orchestrator.topology.faults.fault import CableState

VERSION = 1
# Older samples do not count towards the speed of virtual time, so a stalled clock shows 0.
_PACE_WINDOW_SECONDS = 3

_Drains = dict[DrainedPart, CableState]


def status_of(cluster: Cluster, name: str, role: str) -> dict[str, Any]:
    workers = cluster.workers
    wiring = cluster.topology.wiring
    # It is read once, since the main thread clears it when a job ends.
    control_plane = cluster.control_plane
    dead = _dead_devices(cluster, control_plane)
    drains = drain_states(cluster.live, wiring, control_plane)
    cables = _cable_states(cluster, control_plane, dead, drains)
    running_counters = list(control_plane.clock.counters.values()) if control_plane else []
    counters = total([cluster.counters, *running_counters])
    waiting_for = workers.pool.waiting_for if workers.pool and cluster.is_up else workers.absent()
    return {
        "version": VERSION,
        "cluster": name,
        "topology": cluster.topology.name,
        "state": _state(cluster),
        "pid": os.getpid(),
        "time_us": cluster.event_log.now / US,
        "virtual_us_per_s": _pace(cluster),
        "waiting_for": [workers.names[worker] for worker in sorted(waiting_for)],
        "manager": "dead" if _is_manager_dead(cluster, control_plane) else "up",
        "devices": _devices(cluster, control_plane, _device_states(cluster, control_plane, dead, drains)),
        "links": [
            {"name": wiring.cable_name(cable), "state": cables.get(cable, CableState.UP.value)}
            for cable in range(wiring.cables)
        ]
        + _troubled_host_links(cluster, control_plane),
        "faults": [live.written for live in cluster.live.in_force + cluster.live.armed],
        "faults_of_every_job": cluster.topology.written.get("faults") or [],
        "without_faults": cluster.is_without_faults,
        "jobs": [_job(record, role) for record in cluster.jobs.all()],
        "jobs_ended": cluster.jobs.ended,
        "counters": msgspec.structs.asdict(counters),
    }


def _state(cluster: Cluster) -> str:
    if not cluster.is_up:
        return "starting"
    return "running" if cluster.event_log.job else "idle"


def _dead_devices(cluster: Cluster, control_plane: ControlPlane | None) -> set[int]:
    """Those that are dead in the running job, or else those that the next job will find dead."""
    if control_plane:
        dead = set(control_plane.devices.dead)
    elif cluster.is_without_faults:
        dead = set()
    else:
        dead = cluster.live.dead()
    if cluster.is_up:
        for worker in cluster.workers.absent():
            dead |= cluster.topology.wiring.with_partners(cluster.workers.groups[worker])
    return dead


def _is_manager_dead(cluster: Cluster, control_plane: ControlPlane | None) -> bool:
    return control_plane.manager_life.is_dead if control_plane else cluster.live.is_manager_dead()


def _device_states(
    cluster: Cluster, control_plane: ControlPlane | None, dead: set[int], drains: _Drains
) -> dict[int, str]:
    """A device that is missing here is up."""
    wiring = cluster.topology.wiring
    degraded = set() if cluster.is_without_faults else cluster.live.degraded()
    if control_plane:
        degraded.update(control_plane.device_states.degraded())
    states = dict.fromkeys(degraded, CableState.DEGRADED.value)
    quarantined = (control_plane or cluster).firmware.ruling.quarantined
    states |= dict.fromkeys(map(wiring.device_number, quarantined), "quarantined")
    for part, state in drains.items():
        if part.address is not None:
            states[wiring.device_number(part.address)] = state.value
    return states | dict.fromkeys(dead, "dead")


def _cable_states(
    cluster: Cluster, control_plane: ControlPlane | None, dead: set[int], drains: _Drains
) -> dict[int, str]:
    """A cable that is missing here is up."""
    wiring = cluster.topology.wiring
    cables: dict[int, str] = {}
    if not cluster.is_without_faults:
        cables |= cluster.live.cable_states(with_built_in=control_plane is None)
    if control_plane:
        cables |= control_plane.links.cable_states()
    for part, state in drains.items():
        cables |= {cable: state.value for cable in part.cables if cables.get(cable) != CableState.DOWN}
    for device in dead:
        cables |= dict.fromkeys(wiring.cables_at(wiring.address_of(device)), CableState.DOWN.value)
    return cables


def _troubled_host_links(cluster: Cluster, control_plane: ControlPlane | None) -> list[dict[str, str]]:
    """A host link is listed only while it is not simply up."""
    states: dict[int, str] = {}
    if not cluster.is_without_faults:
        states |= cluster.live.host_link_states(with_built_in=control_plane is None)
    if control_plane:
        states |= control_plane.host_links.states()
    name_of = cluster.topology.wiring.host_link_name
    return [{"name": name_of(nic), "state": state} for nic, state in sorted(states.items())]


def _pace(cluster: Cluster) -> float:
    """Virtual microseconds for each second of wall time, over the last two seconds or so."""
    now = time.monotonic()
    recent = [each for each in list(cluster.pace) if now - each.wall_seconds < _PACE_WINDOW_SECONDS]
    if not recent:
        return 0
    virtual_us = (cluster.event_log.now - recent[0].virtual_ps) / US
    wall_seconds = max(now - recent[0].wall_seconds, 1e-3)
    return round(virtual_us / wall_seconds, 3)


def _devices(
    cluster: Cluster, control_plane: ControlPlane | None, states: dict[int, str]
) -> list[dict[str, Any]]:
    workers = cluster.workers
    wiring = cluster.topology.wiring
    worker_of = {device: worker for worker, group in enumerate(workers.groups) for device in group}
    versions = (control_plane or cluster).firmware.versions
    devices = []
    for device in range(wiring.devices):
        pid = os.getpid()
        host = None
        if workers.pool and workers.supervisor:
            pid = workers.pool.pids.get(worker_of[device], 0)
            host = workers.supervisor.host_of(worker_of[device])
        state = states.get(device, "up" if pid else "starting")
        firmware = None if wiring.is_xpu(device) else versions.get(wiring.address_of(device))
        name = wiring.device_name(device)
        devices.append({"name": name, "state": state, "pid": pid or None, "host": host, "firmware": firmware})
    return devices


def _job(record: ClusterJob, role: str) -> dict[str, Any]:
    view = record.view
    return {
        "id": view.number,
        "what": record.what,
        "state": view.state,
        "steps": view.steps,
        "start_us": None if record.start is None else record.start / US,
        # A job is still running while its record is being written, and so has no end yet.
        "end_us": record.end / US if record.has_ended and record.end is not None else None,
        "digest": view.digest,
        "error": view.error and {"type": view.error_type, "message": error_for(role, view)},
    }
