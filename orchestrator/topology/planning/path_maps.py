"""Makes the map of a topology's paths, from which devices derive each connection's defaults."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from fabriclab.core.units import wire_time
from fabriclab.model.path_map import SWITCH_CHOICE, Hop, PathFigures, PathMap, worst_of
from fabriclab.model.settings import LinkSettings
from fabriclab.orchestrator.topology.loading.load import Topology


def path_map_of(
    topology: Topology, links: Sequence[LinkSettings] | None = None, avoided: Collection[int] = ()
) -> PathMap:
    """`links` stand in for the topology's own. `avoided` are cables, as are those that bring-up has shut."""
    wiring = topology.wiring
    settings = topology.links if links is None else links
    unused = {*avoided, *topology.survey.shut}
    transport = topology.keys.transport

    def hops_from(address: int, least_address: int) -> dict[int, Hop]:
        cables = {
            far: tuple((settings[each], settings[each ^ 1]) for each in channels if each >> 1 not in unused)
            for far, channels in wiring.neighbours[address].items()
            if far >= least_address
        }
        return {
            far: _hop(each, transport.full_frame + transport.header) for far, each in cables.items() if each
        }

    places: dict[tuple[tuple[int, Hop], ...], int] = {}
    place_of = [
        places.setdefault(tuple(hops_from(nic, 0).items()), len(places)) for nic in range(wiring.xpus)
    ]
    return PathMap(
        place_of=place_of,
        access=[dict(place) for place in places],
        trunks={switch: hops_from(switch, wiring.xpus) for switch in wiring.switches},
        switches={
            address: PathFigures(
                rtt_ps=2 * switch.latency,
                latency=2 * switch.latency,
                largest_buffer=switch.buffer,
                trims=switch.trim,
            )
            for address, switch in topology.switches.items()
        },
    )


@functools.lru_cache(maxsize=1024)
def _hop(cables: tuple[tuple[LinkSettings, LinkSettings], ...], frame_and_ack: int) -> Hop:
    """Each cable is given as its two directions."""
    worst = SWITCH_CHOICE if len(cables) > 1 else PathFigures()
    for directions in cables:
        rate = min(link.rate for link in directions)
        delay = sum(link.flight + link.jitter for link in directions)
        rtt = delay + wire_time(frame_and_ack, rate)
        worst = worst_of(
            worst, PathFigures(cables=1, rtt_ps=rtt, latency=delay, slowest_rate=rate, fastest_rate=rate)
        )
    return Hop(sum(min(link.usable_rate for link in directions) for directions in cables), worst)
