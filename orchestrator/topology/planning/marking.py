"""Where each switch port marks frames with ECN, when the topology leaves that to the defaults.

A port has one pair of thresholds for all the flows that cross it. They follow from the shortest of the paths
between two NICs that cross it, so a far site does not blunt the signal for the flows within a rack.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection

from fabriclab.core.units import SECOND
from fabriclab.model.path_map import PathMap
from fabriclab.model.settings import UserController
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers
from fabriclab.transport.congestion.choice import marking_bdps

# Ultra Ethernet's Kmin and Kmax, as shares of the bandwidth-delay product (BDP).
_KMIN_SHARE = 0.2
_KMAX_SHARE = 0.8


class DefaultMarking:
    def __init__(
        self,
        topology: Topology,
        paths: PathMap,
        layers: LinkLayers,
        controllers: Collection[str | UserController],
    ) -> None:
        """`controllers` are those that some pair of NICs agrees on."""
        self._controllers = controllers
        self._topology = topology
        self._paths = paths
        self._layers = layers
        self._nearest = _two_nearest_nics(paths)

    def thresholds(self, channel: int) -> tuple[int, int]:
        """Kmin and Kmax in bytes, for the port that sends on this channel."""
        topology = self._topology
        switch = topology.wiring.sender(channel)
        settings = topology.switches[switch]
        bdp = topology.links[channel].rate * self._shortest_rtt(channel) // (8 * SECOND)
        bdp = int(bdp * marking_bdps(self._controllers, trims=settings.trim))
        # Marks must come before flow control stops a sender, or the controller never gets its signal.
        depth = min(bdp, topology.assured_queue(switch), self._layers.least_held_for_a_port(switch) or bdp)
        return int(_KMIN_SHARE * depth), int(_KMAX_SHARE * depth)

    def _shortest_rtt(self, channel: int) -> int:
        """The least base RTT of the paths between two NICs that cross this channel, or 0 if none does."""
        paths = self._paths
        near = self._topology.wiring.sender(channel)
        far = self._topology.wiring.receiver(channel)
        hop = paths.hops_from(far).get(near)
        if hop is None:
            return 0
        beyond = self._nearest.get(far, {far: 0})
        rtts = (
            before + hop.figures.rtt_ps + after
            for source, before in self._nearest[near].items()
            for target, after in beyond.items()
            if source != target
        )
        return min(rtts, default=0)


def _two_nearest_nics(paths: PathMap) -> dict[int, dict[int, int]]:
    """For each switch, its two nearest NICs, each with the RTT from there up to and through the switch.

    One would not do, since the NIC that is nearest to one end of a cable may be nearest to the other too.
    """
    nearest: dict[int, dict[int, int]] = {switch: {} for switch in paths.switches}
    frontier = sorted(
        (hop.figures.rtt_ps + paths.switches[switch].rtt_ps, nic, switch)
        for nic in range(len(paths.place_of))
        for switch, hop in paths.hops_from(nic).items()
        if switch in paths.switches
    )
    while frontier:
        rtt, nic, switch = heapq.heappop(frontier)
        if len(nearest[switch]) == 2 or nic in nearest[switch]:
            continue
        nearest[switch][nic] = rtt
        for far, hop in paths.trunks[switch].items():
            heapq.heappush(frontier, (rtt + hop.figures.rtt_ps + paths.switches[far].rtt_ps, nic, far))
    return nearest
