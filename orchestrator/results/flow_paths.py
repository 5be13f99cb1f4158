"""The paths of the watched flows, from what the ends of their frames have summed up."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fabriclab.core.units import US
from fabriclab.model.channels import cable_of, reverse_of, sending_end_of
from fabriclab.model.readings import HopReading, PathReading
from fabriclab.orchestrator.results.observation import Observation, Plan


@dataclass(frozen=True)
class Hop:
    """From a frame's arrival at one device until its arrival at the next. Figures are means over frames."""

    # Such as `leaf0->spine1`.
    link: str
    # What a frame found ahead of it in its queue.
    queue_bytes: float
    max_queue_bytes: int
    # These three add up to `delay_us`.
    switch_us: float
    wait_us: float
    wire_us: float
    max_wait_us: float
    delay_us: float
    max_delay_us: float


@dataclass(frozen=True)
class FlowPath:
    """One sequence of cables that frames of a flow took. A relayed flow has such paths for each leg."""

    source: str
    destination: str
    # The xPUs that relayed it, and which leg of that way this is, from 1.
    relays: list[str]
    leg: int
    # The part of the flow's payload that went this way, or of its frames if it had no payload.
    share: float
    frames: int
    payload_bytes: int
    latency_us: float
    max_latency_us: float
    # When its first and last frames arrived.
    first_us: float
    last_us: float
    has_bursts: bool
    hops: list[Hop]

    @property
    def flow(self) -> str:
        return f"{self.source}->{self.destination}"


def flow_paths(observation: Observation) -> list[FlowPath]:
    """The flow with the slowest frame comes first. A flow's paths are by way, by leg and then by share."""
    plan = observation.plan
    by_ends: dict[tuple[str, str], list[PathReading]] = defaultdict(list)
    for life in observation.lives:
        for path in life.reading.paths:
            source, *_, destination = _stops(plan, path)
            by_ends[source, destination].append(path)
    flows = sorted(by_ends.values(), key=lambda paths: -max(path.latency_most for path in paths))
    return [path for readings in flows for path in _of_one_flow(plan, readings)]


def by_flow(paths: Iterable[FlowPath]) -> dict[str, list[FlowPath]]:
    flows = defaultdict(list)
    for path in paths:
        flows[path.flow].append(path)
    return dict(flows)


def _of_one_flow(plan: Plan, readings: list[PathReading]) -> list[FlowPath]:
    has_payload = any(each.payload_bytes for each in readings)

    def amount(path: PathReading) -> int:
        return path.payload_bytes if has_payload else path.frames

    # Every leg of a way carries the same data, so a way counts once, by the leg that has carried most.
    by_way: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for each in readings:
        by_way[each.relayed][_leg(plan, each)] += amount(each)
    whole = sum(max(legs.values()) for legs in by_way.values())
    paths = [_path(plan, each, share=amount(each) / whole) for each in readings]
    return sorted(paths, key=lambda each: (each.relays, each.leg, -each.share))


def _sender(plan: Plan, channel: int) -> str:
    return plan.cables[cable_of(channel)].ends[sending_end_of(channel)]


def _ends(plan: Plan, path: PathReading) -> list[str]:
    """The xPUs, or the switches with engines, between which these frames went."""
    devices = (_sender(plan, path.hops[0].channel), _sender(plan, reverse_of(path.hops[-1].channel)))
    return [plan.xpu_of.get(device, device) for device in devices]


def _stops(plan: Plan, path: PathReading) -> list[str]:
    """The flow's source, its relays, and its destination."""
    return [f"xpu{xpu}" for xpu in path.relayed] if len(path.relayed) > 1 else _ends(plan, path)


def _leg(plan: Plan, path: PathReading) -> int:
    stops = _stops(plan, path)
    start, _ = _ends(plan, path)
    return stops.index(start) + 1 if start in stops else 1


def _path(plan: Plan, path: PathReading, share: float) -> FlowPath:
    source, *relays, destination = _stops(plan, path)
    return FlowPath(
        source=source,
        destination=destination,
        relays=relays,
        leg=_leg(plan, path),
        share=share,
        frames=path.frames,
        payload_bytes=path.payload_bytes,
        latency_us=path.latency_total / path.frames / US,
        max_latency_us=path.latency_most / US,
        first_us=path.first / US,
        last_us=path.last / US,
        has_bursts=path.has_bursts,
        hops=[_hop(plan, hop, path.frames) for hop in path.hops],
    )


def _hop(plan: Plan, hop: HopReading, frames: int) -> Hop:
    _, colon, parallel = plan.cables[cable_of(hop.channel)].name.partition(":")
    return Hop(
        link=f"{_sender(plan, hop.channel)}->{_sender(plan, reverse_of(hop.channel))}{colon}{parallel}",
        queue_bytes=hop.queue_total / frames,
        max_queue_bytes=hop.queue_most,
        switch_us=hop.pipeline_total / frames / US,
        wait_us=hop.wait_total / frames / US,
        wire_us=hop.wire_total / frames / US,
        max_wait_us=hop.wait_most / US,
        delay_us=(hop.pipeline_total + hop.wait_total + hop.wire_total) / frames / US,
        max_delay_us=hop.delay_most / US,
    )
