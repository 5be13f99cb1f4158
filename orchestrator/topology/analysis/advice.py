"""Warnings about settings that run, but do not work together as their user would hope."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fabriclab.core.units import format_size
from fabriclab.link.fec import frame_loss
from fabriclab.model.addresses import NetworkId
from fabriclab.model.routes import Routing
from fabriclab.model.settings import Fec, FlowControl, PathChoice
from fabriclab.orchestrator.topology.analysis.tuning_advice import tuning_advice
from fabriclab.orchestrator.topology.analysis.unused import unused_settings
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind
from fabriclab.orchestrator.topology.keys.sections import AUTO_BURST, LossRecovery
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import fitting_burst
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers
from fabriclab.transport.congestion.choice import traits_of

_NOTABLE_LOSS = 0.01
_FINDINGS_SHOWN = 8


def advice_on(topology: Topology) -> Iterator[str]:
    yield from topology.notes
    yield from _on_bring_up(topology)
    yield from _on_links(topology)
    yield from _on_marking(topology)
    yield from unused_settings(topology)
    yield from tuning_advice(topology)
    yield from _on_transport(topology)
    yield from _on_queues(topology)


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


def _on_transport(topology: Topology) -> Iterator[str]:
    keys = topology.keys.transport
    traits = traits_of(keys.congestion)
    sprays_go_back_n = keys.recovery is LossRecovery.GO_BACK_N and keys.paths and keys.paths.is_by_frame
    if sprays_go_back_n and Routing(topology.wiring).is_multipath:
        how = "adaptive routing" if keys.paths is PathChoice.ADAPTIVE else "spraying"
        yield (
            f"transport.paths: {how} reorders frames, which go-back-n takes for losses; use ecmp, "
            "or set transport.recovery to selective for NICs that place frames in any order"
        )
    if keys.burst not in (1, AUTO_BURST):
        most = fitting_burst(topology, NetworkId.SCALE_OUT)
        if int(keys.burst) > most:
            yield f"transport.burst: few fit a queue or window, so times may be far off; use {most}, or auto"
    if traits.steers_by_marks and any(switch.ecn == () for switch in topology.switches.values()):
        yield f"switch.ecn: {keys.congestion} steers by marks, and there are none; leave ecn out"
    if traits.needs_telemetry and keys.telemetry is False:
        yield f"transport.telemetry: {keys.congestion} steers by it, and so will not steer; leave it out"


def _on_queues(topology: Topology) -> Iterator[str]:
    switches = set(topology.switches.values())
    is_lossless = all(link.flow_control != FlowControl.NONE for link in topology.links)
    if not is_lossless and any(switch.ecn and switch.ecn[0] >= switch.queue_limit() for switch in switches):
        yield "switch.ecn: queues are full before they reach its minimum, so nothing is marked; lower it"
    if is_lossless and any(switch.trim for switch in switches):
        yield "switch.trim: frames from lossless links are never trimmed; turn one of the two off"


def _on_marking(topology: Topology) -> Iterator[str]:
    """Congestion starts with two senders, so Kmin should be within what flow control lets two queue."""
    layers = LinkLayers(topology, NetworkId.SCALE_OUT)
    for address, switch in topology.switches.items():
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


def _on_links(topology: Topology) -> Iterator[str]:
    """At most one warning for each key, about the first link that calls for it."""
    layers = LinkLayers(topology, NetworkId.SCALE_OUT)
    problems: dict[str, str] = {}
    for channel, link in enumerate(topology.links):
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
            loss = frame_loss(Fec.NONE, link.ber, topology.keys.transport.mtu)
            if loss > _NOTABLE_LOSS:
                problem = f"without it, bit errors lose {loss:.0%} of full frames; use rs544"
                problems.setdefault("links.fec", problem)
    for key, problem in problems.items():
        yield f"{key}: {problem}"
