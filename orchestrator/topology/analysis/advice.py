"""Settings that run, but do not work together as their user would hope."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fabriclab.core.units import format_size
from fabriclab.link.fec import frame_loss
from fabriclab.model.routes import Routing
from fabriclab.orchestrator.topology.analysis.unused import unused_settings
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import fitting_burst
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers

_NOTABLE_LOSS = 0.01
_FINDINGS_SHOWN = 8


def advice_on(topology: Topology) -> Iterator[str]:
    yield from topology.notes
    yield from _on_bring_up(topology)
    yield from _on_links(topology)
    yield from _on_marking(topology)
    yield from unused_settings(topology)
    transport = topology.keys.transport
    switches = set(topology.switches.values())
    if (
        transport.recovery == "go-back-n"
        and transport.paths == "spray"
        and Routing(topology.wiring).has_choices(range(len(topology.wiring.names)))
    ):
        yield "transport.paths: spraying reorders frames, which go-back-n takes for losses; use ecmp"
    if transport.burst not in (1, "auto") and int(transport.burst) > (most := fitting_burst(topology)):
        yield f"transport.burst: few fit a queue or window, so times may be far off; use {most}, or auto"
    if transport.congestion in ("dcqcn", "nscc") and any(switch.ecn == () for switch in switches):
        yield f"switch.ecn: {transport.congestion} steers by marks, and there are none; leave ecn out"
    if transport.congestion == "hpcc" and transport.telemetry is False:
        yield "transport.telemetry: hpcc steers by it, and so will not steer; leave it out"
    is_lossless = all(link.flow_control != "none" for link in topology.links)
    if not is_lossless and any(switch.ecn and switch.ecn[0] >= switch.buffer for switch in switches):
        yield "switch.ecn: queues are full before they reach its minimum, so nothing is marked; lower it"
    if is_lossless and any(switch.trim for switch in switches):
        yield "switch.trim: frames from lossless links are never trimmed; turn one of the two off"


def _on_bring_up(topology: Topology) -> Iterator[str]:
    for kind, group in itertools.groupby(topology.survey.findings, lambda each: each.kind):
        lines = [f"{kind}: {each.what}" for each in group if kind != "discovered"]
        # Someone has to walk to every miswired cable, so none is left out.
        shown = len(lines) if kind == "miswired" else _FINDINGS_SHOWN
        yield from lines[:shown]
        if len(lines) > shown:
            yield f"{kind}: {len(lines) - shown:,} more; a run's timeline has them"


def _on_marking(topology: Topology) -> Iterator[str]:
    """Two senders make the least congestion, so marks should start within what those can queue."""
    layers = LinkLayers(topology)
    for address, switch in topology.switches.items():
        held = layers.least_held_for_a_port(address) if switch.ecn else None
        if switch.ecn and held and switch.ecn[0] >= 2 * held:
            yield (
                f"switch.ecn: {topology.wiring.names[address]} stops each sender at {format_size(held)}, so "
                f"it takes {switch.ecn[0] // held + 1} at once to queue the {format_size(switch.ecn[0])} at "
                "which marking starts, and fewer are paused but never marked; lower it, or leave it out"
            )
            return


def _on_links(topology: Topology) -> Iterator[str]:
    layers = LinkLayers(topology)
    keys = topology.keys.transport
    wiring = topology.wiring
    found: dict[str, str] = {}
    for channel, link in enumerate(topology.links):
        if (
            link.flow_control == "pfc"
            and link.headroom is not None
            and link.headroom < (needed := layers.headroom_needed(channel))
        ):
            found.setdefault(
                "links.headroom",
                f"{format_size(link.headroom)} is less than the {format_size(needed)} that can arrive on "
                f"{wiring.channel_name(channel)} after a pause is sent, so PFC may drop; "
                "raise it or leave it out",
            )
        if (
            link.ber
            and link.fec == "none"
            and (loss := frame_loss("none", link.ber, keys.mtu)) > _NOTABLE_LOSS
        ):
            found.setdefault("links.fec", f"without it, bit errors lose {loss:.0%} of full frames; use rs544")
    yield from (f"{key}: {problem}" for key, problem in found.items())
