"""Puts an observation together, and leaves out what only the emulation knows."""

from __future__ import annotations

from pathlib import Path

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
)
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.loading.load import Topology

INJECTED = (EventKind.FAULT, EventKind.OVER)
_STEPS_KEPT = 200


def observe(fabric: ControlPlane, living: list[DeviceSummary], time: int) -> Observation:
    lives = [_life(each, has_died=True) for each in fabric.devices.final_summaries] + [
        _life(each) for each in living
    ]
    wiring = fabric.wiring
    events = sorted(fabric.control_queue.timeline, key=lambda each: each.time)
    return Observation(
        version=VERSION,
        plan=plan_of(fabric.topology, fabric.plan),
        job=describe_run(fabric.rank_table.job_set, fabric.topology),
        time=time,
        lives=sorted(lives, key=lambda each: each.name),
        absent=[wiring.device_name(number) for number in sorted(fabric.devices.dead)],
        news=[
            News(each.time, str(each.kind), each.what, each.where)
            for each in events
            if each.kind not in INJECTED
        ],
        members=list(map(wiring.device_name, fabric.rank_table.rank_of)),
    )


def _life(summary: DeviceSummary, has_died: bool = False) -> Life:
    steps = [span for span in summary.steps[:_STEPS_KEPT] if span]
    return Life(summary.name, summary.counters, summary.reading, has_died, steps)


def plan_of(topology: Topology, fabric: FabricPlan) -> Plan:
    wiring = topology.wiring
    transport = fabric.transport
    names = [each.name for each in topology.keys.qos.classes]
    return Plan(
        name=topology.name,
        shape=topology.keys.shape.kind,
        xpus=wiring.xpus,
        switches={wiring.names[address]: each.buffer for address, each in topology.switches.items()},
        cables=[_cable(topology, cable) for cable in range(wiring.cables)],
        classes=[
            QosClass((names[number:] and names[number]) or f"class {number}", each.priority)
            for number, each in enumerate(fabric.classes)
        ],
        round_trip=transport.rtt_ps,
        frame=transport.full_frame,
        congestion=Path(topology.keys.transport.congestion).name,
        firmware={wiring.names[address]: version for address, version in topology.survey.firmware.items()},
    )


def _cable(topology: Topology, cable: int) -> Cable:
    wiring = topology.wiring
    there, back = topology.links_of(cable)
    first, second = wiring.ends(cable)
    return Cable(
        wiring.cable_name(cable),
        (wiring.names[first], wiring.names[second]),
        (there.rate, back.rate),
        (there.flight, back.flight),
        wiring.roles.get(cable),
        cable not in topology.survey.shut,
    )
