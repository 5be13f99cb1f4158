"""The paths of sprayed flows, which are split at each NIC and switch.

A path has three stretches: the *head* from the source into the switches, the *trunk* across them, and the
*tail* out to the target. A trunk is worked out once for all flows that enter the switches alike and go to one
site, so the cost follows the leaves and not the flows.
"""

from __future__ import annotations

import heapq
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fabriclab.flow.connections import Legs, Paths
from fabriclab.flow.memo import PairMemo
from fabriclab.flow.network import NOTHING, FlowNetwork
from fabriclab.flow.port_groups import PortGroups
from fabriclab.flow.segments import Segments
from fabriclab.model.channels import reverse_of
from fabriclab.numerics.dtypes import Array

# Where a flow is after a stretch: each address, with the share of the bytes that is there.
_Front = tuple[tuple[int, float], ...]
# Shares that differ only by rounding must make the same front.
_SHARE_DIGITS = 9
_FIELDS = ("segment", "front", "latency", "byte_time", "longest_payload", "is_paused")
_STRETCH = np.dtype([(name, np.float64) for name in _FIELDS])


class Sprayer:
    """For one set of routes, in one state of the links. Stretches and fronts are known by their numbers."""

    def __init__(self, network: FlowNetwork, segments: Segments, groups: PortGroups) -> None:
        self._network = network
        self._wiring = network.wiring
        self._segments = segments
        self._groups = groups
        self._is_whole = bool(np.isinf(network.longest_payloads).all() and not network.is_paused.any())
        self._stretches = array("d")
        self._fronts: list[_Front] = []
        self._front_numbers: dict[_Front, int] = {}
        self._heads = PairMemo(self._head)
        self._trunks = PairMemo(self._trunk)
        self._tails = PairMemo(self._tail)

    def paths(self, legs: Legs, first_groups: Array) -> Paths:
        heads = self._look_up(self._heads.many(legs.sources, first_groups))
        sites = self._groups.site_of[legs.targets]
        trunks = self._look_up(self._trunks.many(heads["front"].astype(np.int64), sites))
        tails = self._look_up(self._tails.many(trunks["front"].astype(np.int64), legs.targets))

        def of_all(name: str) -> Array:
            return np.array([heads[name], trunks[name], tails[name]])

        return Paths(
            rows=of_all("segment").astype(np.int64).T,
            latencies=of_all("latency").sum(axis=0),
            byte_times=of_all("byte_time").sum(axis=0),
            is_broken=of_all("longest_payload").min(axis=0) < legs.payloads,
            is_paused=np.asarray(of_all("is_paused").any(axis=0)),
            first_channels=np.zeros(len(heads), np.int64),
        )

    def _look_up(self, stretches: Array) -> Array:
        return np.frombuffer(self._stretches, _STRETCH).take(stretches)

    def _head(self, source: int, first_group: int) -> int:
        group = self._groups.groups[first_group]
        shares = dict(zip(group.channels, group.shares, strict=True))
        arriving: dict[int, float] = defaultdict(float)
        for channel, share in shares.items():
            arriving[self._wiring.receiver(channel)] += share
        return self._add(shares, self._slowest(shares), arriving, int(self._network.from_host[source]))

    def _trunk(self, front: int, site: int) -> int:
        """From these switches on, farthest first, as far as those that the site's addresses hang off."""
        network = self._network
        distances = self._groups.routing.distances_to(site)
        arriving = defaultdict(float, self._fronts[front])
        times = dict.fromkeys(arriving, (0.0, 0.0))
        waiting = sorted((-distances.get(address, 0), address) for address in arriving)
        shares: dict[int, float] = {}
        exits = {}
        while waiting:
            _, here = heapq.heappop(waiting)
            group = self._groups.to_site(here, site) if self._wiring.is_switch(here) else None
            if group is None:
                exits[here] = arriving[here]
                continue
            latency, byte_time = times[here]
            for channel, share in zip(group.channels, group.shares, strict=True):
                far = self._wiring.receiver(channel)
                if far not in arriving:
                    heapq.heappush(waiting, (-distances[far], far))
                shares[channel] = arriving[here] * share
                arriving[far] += shares[channel]
                there = (latency + network.latencies[channel], byte_time + network.byte_times[channel])
                times[far] = max(times.get(far, there), there)
        return self._add(shares, max(times[address] for address in exits), exits, host_channel=None)

    def _tail(self, front: int, target: int) -> int:
        shares: dict[int, float] = {}
        for address, arriving in self._fronts[front]:
            if address != target:
                group = self._groups.to_address(address, target)
                for channel, share in zip(group.channels, group.shares, strict=True):
                    shares[channel] = arriving * share
        return self._add(shares, self._slowest(shares), {}, int(self._network.to_host[target]))

    def _slowest(self, channels: Mapping[int, float]) -> tuple[float, float]:
        """The latency and the time of a byte, on the slowest of some cables side by side."""
        network = self._network
        return max(((network.latencies[each], network.byte_times[each]) for each in channels), default=(0, 0))

    def _add(
        self,
        shares: dict[int, float],
        times: tuple[float, float],
        arriving: Mapping[int, float],
        host_channel: int | None,
    ) -> int:
        """The host link before or after a stretch is part of its segment, which keeps rows short."""
        network = self._network
        longest_payload = math.inf
        is_paused = False
        if shares and not self._is_whole:
            channels = list(shares)
            longest_payload = network.longest_payloads[channels].min()
            is_paused = bool(network.is_paused[channels].any())
            if network.longest_payloads[list(map(reverse_of, channels))].min() == NOTHING:
                # Acknowledgements are lost there, which the sender cannot tell from the loss of data.
                longest_payload = NOTHING
        if host_channel is not None:
            shares = shares | {host_channel: 1}
        segment = self._segments.number(shares) if shares else self._segments.padding
        self._stretches.extend((segment, self._front(arriving), *times, longest_payload, is_paused))
        return len(self._stretches) // len(_FIELDS) - 1

    def _front(self, arriving: Mapping[int, float]) -> int:
        front = tuple(sorted((address, round(share, _SHARE_DIGITS)) for address, share in arriving.items()))
        if front not in self._front_numbers:
            self._front_numbers[front] = len(self._fronts)
            self._fronts.append(front)
        return self._front_numbers[front]
