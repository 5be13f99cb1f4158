"""Makes the map of a topology's paths, from which devices derive each connection's defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from fabriclab.core.units import wire_time
from fabriclab.model.channels import cable_of, reverse_of
from fabriclab.model.path_map import SWITCH_CHOICE, Hop, PathFigures, PathMap, worst_of
from fabriclab.model.settings import LinkSettings, PathChoice, SwitchSettings
from fabriclab.orchestrator.topology.loading.load import Topology


def path_map_of(
    topology: Topology,
    links: Sequence[LinkSettings] | None = None,
    avoided: Collection[int] = (),
    switches: Mapping[int, SwitchSettings] | None = None,
) -> PathMap:
    """Paths use no cable that is `avoided`, or that bring-up has shut.

    `links` and `switches` replace the topology's own.
    """
    wiring = topology.wiring
    settings = topology.links if links is None else links
    unused = {*avoided, *topology.survey.shut}
    frames_and_acks = [keys.transport.full_frame + keys.transport.header for keys in topology.keys.networks]

    def hops_from(address: int, leads_to: Callable[[int], bool] = lambda _: True) -> dict[int, Hop]:
        hops = {}
        for far, channels in wiring.neighbours[address].items():
            usable = [channel for channel in channels if cable_of(channel) not in unused]
            if usable and leads_to(far):
                cables = tuple((settings[channel], settings[reverse_of(channel)]) for channel in usable)
                hops[far] = _hop(cables, frames_and_acks[wiring.network_of(address)])
        return hops

    # NICs whose hops are equal share a place.
    places: dict[tuple[tuple[int, Hop], ...], int] = {}
    place_of = [places.setdefault(tuple(hops_from(nic).items()), len(places)) for nic in wiring.nics]
    return PathMap(
        place_of=place_of,
        access=[dict(place) for place in places],
        trunks={switch: hops_from(switch, leads_to=wiring.is_switch) for switch in wiring.switches},
        switches={
            address: PathFigures(
                rtt_ps=2 * switch.latency,
                latency=2 * switch.latency,
                # Under PFC, the frames of many ports in one queue can fill nearly all of a shared buffer.
                largest_buffer=switch.shared_buffer or switch.buffer,
                trims=switch.trim,
            )
            for address, switch in (switches or topology.switches).items()
        },
    )


def rates_to_weigh(topology: Topology) -> dict[int, int]:
    """The planned rate of each channel of the networks whose paths are weighted."""
    if all(keys.transport.paths is not PathChoice.WEIGHTED for keys in topology.keys.networks):
        return {}
    return {
        channel: link.usable_rate
        for channel, link in enumerate(topology.links)
        if topology.keys_at(channel).transport.paths is PathChoice.WEIGHTED
    }


@functools.lru_cache(maxsize=1024)
def _hop(cables: tuple[tuple[LinkSettings, LinkSettings], ...], frame_and_ack: int) -> Hop:
    """Each cable is given as its two directions."""
    worst = SWITCH_CHOICE if len(cables) > 1 else PathFigures()
    for directions in cables:
        rate = min(link.rate for link in directions)
        delay = sum(link.flight + link.jitter for link in directions)
        rtt = delay + wire_time(frame_and_ack, rate)
        figures = PathFigures(cables=1, rtt_ps=rtt, latency=delay, slowest_rate=rate, fastest_rate=rate)
        worst = worst_of(worst, figures)
    total_rate = sum(min(link.usable_rate for link in directions) for directions in cables)
    return Hop(total_rate, worst)
