"""Puts an observation together, and leaves out what only the emulation knows."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from fabriclab.model.addresses import NetworkId
from fabriclab.model.management import DeviceSummary
from fabriclab.model.settings import FabricPlan
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.jobs.descriptions import describe_run
from fabriclab.orchestrator.results.observation import (
    VERSION,
    Cable,
    Life,
    News,
    Observation,
    Plan,
    QosClass,
    ScaleUp,
    Telemetry,
)
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.loading.load import Topology

# An operator sees what a fault does, but not these events, with which it begins and ends.
INJECTED = (EventKind.FAULT, EventKind.OVER)
_STEPS_KEPT = 200


def observe(
    control_plane: ControlPlane, living: list[DeviceSummary], time: int, *, is_deadlocked: bool = False
) -> Observation:
    wiring = control_plane.wiring
    lives = [_life(each, has_died=True) for each in control_plane.devices.final_summaries]
    lives += [_life(each, has_died=False) for each in living]
    if not control_plane.plan.fidelity.has_frames:
        # As flows, a job's ranks take their steps together, so those of its first rank stand for all.
        firsts = {wiring.device_name(job.xpus[0]) for job in control_plane.rank_table.job_set.jobs}
        for life in lives:
            if life.name not in firsts:
                life.steps = []
    events = sorted(control_plane.control_queue.timeline, key=lambda each: each.time)
    telemetry = control_plane.topology.keys.telemetry
    firmware = _firmware_now(control_plane)
    return Observation(
        version=VERSION,
        plan=replace(plan_of(control_plane.topology, control_plane.plan), firmware=firmware),
        job=describe_run(control_plane.rank_table.job_set, control_plane.topology),
        time=time,
        lives=sorted(lives, key=lambda each: each.name),
        absent=[wiring.device_name(number) for number in sorted(control_plane.devices.dead)],
        news=[
            News(time=each.time, event=str(each.kind), what=each.what, where=each.where)
            for each in events
            if each.kind not in INJECTED
        ],
        members=[wiring.device_name(xpu) for xpu in control_plane.rank_table.rank_of],
        fidelity=control_plane.plan.fidelity,
        schedule=control_plane.rank_table.job_set.schedule,
        manager_outage=control_plane.manager_life.latest_outage,
        is_deadlocked=is_deadlocked,
        telemetry=Telemetry(telemetry.flows, telemetry.record_bytes) if telemetry.flows else None,
    )


def _firmware_now(control_plane: ControlPlane) -> dict[str, str]:
    """That of the devices which were heard at bring-up, or have been upgraded since."""
    topology = control_plane.topology
    return {
        control_plane.wiring.names[address]: version
        for address, version in sorted(control_plane.firmware.versions.items())
        if address in topology.survey.firmware or version != topology.fleet.versions.get(address)
    }


def _life(summary: DeviceSummary, *, has_died: bool) -> Life:
    steps = [span for span in summary.steps[:_STEPS_KEPT] if span]
    return Life(summary.name, summary.counters, summary.reading, has_died=has_died, steps=steps)


def plan_of(topology: Topology, fabric: FabricPlan) -> Plan:
    wiring = topology.wiring
    transport = fabric.networks[NetworkId.SCALE_OUT].transport
    class_names = {number: each.name for number, each in enumerate(topology.keys.qos.classes)}
    return Plan(
        name=topology.name,
        shape=topology.keys.shape.kind,
        xpus=wiring.xpus,
        switches={wiring.names[address]: each.queue_limit() for address, each in topology.switches.items()},
        cables=[_cable(topology, cable) for cable in range(wiring.cables)],
        classes=[
            QosClass(class_names.get(number) or f"class {number}", each.priority)
            for number, each in enumerate(fabric.classes)
        ],
        round_trip=transport.rtt_ps,
        frame=transport.full_frame,
        congestion=Path(topology.keys.transport.congestion).name,
        firmware={wiring.names[address]: version for address, version in topology.survey.firmware.items()},
        scale_up=_scale_up(topology, fabric) if wiring.has_two_networks else None,
        servers={
            f"host{number}": [wiring.device_name(device) for device in server]
            for number, server in enumerate(wiring.servers)
        },
    )


def _scale_up(topology: Topology, fabric: FabricPlan) -> ScaleUp:
    wiring = topology.wiring
    transport = fabric.networks[NetworkId.SCALE_UP].transport
    return ScaleUp(
        round_trip=transport.rtt_ps,
        frame=transport.full_frame,
        congestion=topology.keys_of(NetworkId.SCALE_UP).transport.congestion,
        switches=[wiring.names[address] for address in wiring.switches_in(NetworkId.SCALE_UP)],
        domain_of=wiring.domain_of,
    )


def _cable(topology: Topology, cable: int) -> Cable:
    wiring = topology.wiring
    there, back = topology.links_of(cable)
    first, second = wiring.ends(cable)
    return Cable(
        name=wiring.cable_name(cable),
        ends=(wiring.names[first], wiring.names[second]),
        rates=(there.rate, back.rate),
        delays=(there.flight, back.flight),
        role=wiring.roles.get(cable),
        in_service=cable not in topology.survey.shut,
    )
