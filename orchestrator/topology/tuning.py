"""The figures by which algorithms are chosen. They are rough, and need no routes."""

from __future__ import annotations

from fabriclab.core.settings import Tuning
from fabriclab.core.units import SECOND, US
from fabriclab.orchestrator.topology.load import Topology

_TCP_KERNEL_LATENCY = 10 * US


def kernel_latency(topology: Topology) -> int:
    keys = topology.keys.transport
    return (
        _TCP_KERNEL_LATENCY * (keys.congestion == "tcp")
        if keys.kernel_latency is None
        else keys.kernel_latency
    )


def tuning_of(topology: Topology) -> Tuning:
    host, switches = topology.keys.host, topology.switches.values()
    least = min((each.reduce_efficiency for each in switches if each.reduce_slots), default=1)
    # A step's cost is fitted to a library's own choices, which take to the ring early.
    return Tuning(
        least if least < 1 or host.offload_cost else None, 0 if host.step_cost else _bytes_in_a_step(topology)
    )


def _bytes_in_a_step(topology: Topology) -> int:
    wiring = topology.wiring
    cables = 2 if topology.keys.shape.kind == "single-tier" else 4
    flight = max((link.flight for link in topology.links), default=0)
    pipeline = max((switch.latency for switch in topology.switches.values()), default=0)
    step = (
        2 * (topology.keys.host.latency + kernel_latency(topology))
        + cables * flight
        + (cables - 1) * pipeline
    )
    return min(
        2**50, step * sum(topology.links[each].rate for each in wiring.channels_from(0)) // (8 * SECOND)
    )
