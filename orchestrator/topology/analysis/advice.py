"""Warnings about settings that run, but do not work together as their user would hope."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.link.fec import frame_loss
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of
from fabriclab.model.routes import Routing, require_small_tables
from fabriclab.model.settings import Fec, FlowControl, PathChoice
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.tuning_advice import tuning_advice
from fabriclab.orchestrator.topology.analysis.unused import unused_settings
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind
from fabriclab.orchestrator.topology.keys.sections import AUTO_BURST, LossRecovery
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import fitting_burst
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers
from fabriclab.orchestrator.topology.schema import dotted_key
from fabriclab.transport.congestion.choice import traits_of

_NOTABLE_LOSS = 0.01
_FINDINGS_SHOWN = 8


def advice_on(topology: Topology) -> Iterator[str]:
    yield from topology.notes
    yield from _on_bring_up(topology)
    networks = topology.wiring.network_ids
    for network in networks:
        yield from _with_section(network, _on_links(topology, network))
        yield from _with_section(network, _on_marking(topology, network))
    yield from unused_settings(topology)
    yield from tuning_advice(topology)
    for network in networks:
        yield from _with_section(network, _on_transport(topology, network))
        yield from _with_section(network, _on_queues(topology, network))


def _with_section(network: NetworkId, warnings: Iterator[str]) -> Iterator[str]:
    """Each warning starts with a key of that network, to which this gives its whole path."""
    return (dotted_key(network, warning) for warning in warnings)


def _on_bring_up(topology: Topology) -> Iterator[str]:
    for kind, findings in itertools.groupby(topology.survey.findings, lambda each: each.kind):
        if kind is BringUpKind.DISCOVERED:
            continue
        lines = [f"{kind}: {each.what}" for each in findings]
        # Someone has to walk to every miswired cable, so none is left out.
        shown = len(lines) if kind is BringUpKind.MISWIRED else _FINDINGS_SHOWN
        yield from lines[:shown]
        if len(lines) > shown:
            yield f"{kind}: {len(lines) - shown:,} more; a run's timeline has them"


def _on_transport(topology: Topology, network: NetworkId) -> Iterator[str]:
    keys = topology.keys_of(network).transport
    traits = traits_of(keys.congestion)
    sprays_go_back_n = keys.recovery is LossRecovery.GO_BACK_N and keys.paths and keys.paths.is_by_frame
    if sprays_go_back_n and _is_multipath(topology.wiring, network):
        how = "adaptive routing" if keys.paths is PathChoice.ADAPTIVE else "spraying"
        recovery = dotted_key(network, "transport.recovery")
        yield (
            f"transport.paths: {how} reorders frames, which go-back-n takes for losses; use ecmp, "
            f"or set {recovery} to selective for NICs that place frames in any order"
        )
    if keys.burst not in (1, AUTO_BURST):
        most = fitting_burst(topology, network)
        if int(keys.burst) > most:
            yield f"transport.burst: few fit a queue or window, so times may be far off; use {most}, or auto"
    if traits.steers_by_marks and any(switch.ecn == () for switch in topology.switches_in(network)):
        yield f"switch.ecn: {keys.congestion} steers by marks, and there are none; leave ecn out"
    if traits.needs_telemetry and keys.telemetry is False:
        yield f"transport.telemetry: {keys.congestion} steers by it, and so will not steer; leave it out"


def _is_multipath(wiring: Wiring, network: NetworkId) -> bool:
    try:
        require_small_tables(wiring)
    except ConfigError:
        # Routing it would take hours, and a fabric of that size is refused before any frame could be sent.
        return False
    others = {cable for cable in range(wiring.cables) if wiring.network_of_cable(cable) is not network}
    return Routing(wiring.recabled({}, without=others)).is_multipath


def _on_queues(topology: Topology, network: NetworkId) -> Iterator[str]:
    switches = set(topology.switches_in(network))
    is_lossless = all(link.flow_control != FlowControl.NONE for link in topology.links_in(network))
    if not is_lossless and any(switch.ecn and switch.ecn[0] >= switch.queue_limit() for switch in switches):
        yield "switch.ecn: queues are full before they reach its minimum, so nothing is marked; lower it"
    if is_lossless and any(switch.trim for switch in switches):
        yield "switch.trim: frames from lossless links are never trimmed; turn one of the two off"


def _on_marking(topology: Topology, network: NetworkId) -> Iterator[str]:
    """Congestion starts with two senders, so Kmin should be within what flow control lets two queue."""
    layers = LinkLayers(topology, network)
    for address in topology.wiring.switches_in(network):
        switch = topology.switches[address]
        if not switch.ecn:
            continue
        kmin = switch.ecn[0]
        held = layers.least_held_for_a_port(address)
        if held and kmin >= 2 * held:
            yield (
                f"switch.ecn: {topology.wiring.names[address]} stops each sender at {format_size(held)}, so "
                f"it takes {kmin // held + 1} at once to queue the {format_size(kmin)} at "
                "which marking starts, and fewer are paused but never marked; lower it, or leave it out"
            )
            return


def _on_links(topology: Topology, network: NetworkId) -> Iterator[str]:
    """At most one warning for each key, about the first link that calls for it."""
    layers = LinkLayers(topology, network)
    problems: dict[str, str] = {}
    for channel in itertools.chain.from_iterable(map(channels_of, topology.wiring.cables_in(network))):
        link = topology.links[channel]
        if link.flow_control == FlowControl.PFC and link.headroom is not None:
            needed = layers.headroom_needed(channel)
            if link.headroom < needed:
                problems.setdefault(
                    "links.headroom",
                    f"{format_size(link.headroom)} is less than the {format_size(needed)} that can arrive on "
                    f"{topology.wiring.channel_name(channel)} after a pause is sent, so PFC may drop; "
                    "raise it or leave it out",
                )
        if link.ber and link.fec == Fec.NONE:
            loss = frame_loss(Fec.NONE, link.ber, topology.keys_of(network).transport.mtu)
            if loss > _NOTABLE_LOSS:
                problem = f"without it, bit errors lose {loss:.0%} of full frames; use rs544"
                problems.setdefault("links.fec", problem)
    for key, problem in problems.items():
        yield f"{key}: {problem}"
