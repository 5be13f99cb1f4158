"""Which ways a run's data took, in words."""

from __future__ import annotations

from collections import Counter

from fabriclab.core.units import format_size
from fabriclab.core.wording import count
from fabriclab.model.addresses import NetworkId
from fabriclab.model.counters import Counters, total
from fabriclab.orchestrator.results.observation import Observation


def describe_networks(observation: Observation) -> str | None:
    """What the NICs of each network put on the wire. None if there is only one network."""
    plan = observation.plan
    if not plan.scale_up:
        return None
    sent = Counter[NetworkId]()
    for life in observation.lives:
        if life.name in plan.xpu_of:
            sent[plan.network_of(life.name)] += life.counters.wire_bytes
    sizes = [f"{format_size(sent[network])} on {network.title}" for network in reversed(plan.networks)]
    return f"NICs sent {' and '.join(sizes)}"


def describe_detours(observation: Observation) -> str | None:
    """None if all data went straight over the network that is meant for it."""
    counters = total([Counters(), *(life.counters for life in observation.lives)])
    detours = []
    if counters.relayed_bytes:
        relays = sorted({life.name for life in observation.lives if life.counters.relayed_bytes})
        who = relays[0] if len(relays) == 1 else count(len(relays), "xPU")
        detours.append(f"{who} relayed {format_size(counters.relayed_bytes)}")
    if counters.scale_out_fallback_bytes:
        size = format_size(counters.scale_out_fallback_bytes)
        detours.append(f"{size} for peers in the sender's domain fell back on scale-out")
    if counters.network_failovers:
        detours.append(f"data under way changed its way {count(counters.network_failovers, 'time')}")
    return "; ".join(detours) or None
