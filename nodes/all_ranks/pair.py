"""The operations of the benchmark between a job's first and last ranks."""

from __future__ import annotations

import numpy as np

from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.collectives.phases.phase import Flows
from fabriclab.numerics.dtypes import Array

_THERE = np.array([0, -1])
_BACK = np.array([-1, 0])


class Pair:
    def __init__(self, ranks: AllRanks, *, skips_dma: bool) -> None:
        """With `skips_dma`, messages take the short path of loads and stores over the host links."""
        self._ranks = ranks
        self._traffic = ranks.traffic
        self._saving = self._saved_by_short_path() if skips_dma else 0

    def _saved_by_short_path(self) -> int:
        network = self._traffic.fluid.network
        wiring = network.wiring
        xpus = self._ranks.xpus[_THERE].tolist()
        nics = [wiring.nic_of(xpu, wiring.network_among(xpus)) for xpu in xpus]
        links = [network.host_links[wiring.host_channels(nic)[0]] for nic in nics]
        return sum(link.latency - link.load_latency for link in links)

    def _flow(self, size: float, count: int, *, is_back: bool) -> Flows:
        sender, receiver = self._ranks.xpus[_BACK if is_back else _THERE, None]
        return Flows(sender, receiver, np.array([float(size)]), np.array([float(count)]))

    def empty_round_trip(self) -> float:
        flows = [self._flow(0, 1, is_back=is_back) for is_back in (False, True)]
        return sum(float(self._traffic.costs(flow).delays[0]) - self._saving for flow in flows)

    async def send(self, size: int, *, is_back: bool) -> None:
        """Returns once the message has arrived."""
        flow = self._flow(size, 1, is_back=is_back)
        starts = np.array([float(self._ranks.now)])
        sent = self._traffic.messages(flow, starts)
        await self._traffic.run(sent)
        await self._ranks.wait_until(sent.arrivals[0] - self._saving)

    async def stream(self, size: float, count: int, *, depth: int, is_back: bool, round_trips: int) -> Array:
        """When each of `count` operations ends, of which `depth` are in flight.

        Each takes `round_trips` empty round trips besides the time of its bytes.
        """
        flow = self._flow(size, count, is_back=is_back)
        start = self._ranks.now
        numbers = np.arange(count)

        def latency() -> float:
            costs = self._traffic.costs(flow)
            return round_trips * self.empty_round_trip() + float(costs.delays[0] - costs.latencies[0])

        def last_bytes() -> Array:
            """When each has left on an idle fabric. The later ones wait for the end of an earlier one."""
            on_cable = self._traffic.costs(flow).busy[0] / count
            idle_in_a_lap = max(0, latency() + on_cable - depth * on_cable)
            times: Array = (numbers + 1) * on_cable + numbers // depth * idle_in_a_lap
            return times

        stream = self._traffic.stream(flow, start, lambda _: float(last_bytes()[-1]))
        await self._traffic.run(stream)
        alone = last_bytes()
        ends: Array = start + alone * (stream.ends[0] - start) / alone[-1] + latency()
        await self._ranks.wait_until(ends[-1])
        return ends
