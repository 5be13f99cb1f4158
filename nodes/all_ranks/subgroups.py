"""Calls on parts of a job: the collectives of equal groups side by side, and sends between pairs.

These calls keep no clocks. Each is told when its ranks start, and says when they end, so any number can be in
flight at once. They then share the fabric as any flows do.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.model.settings import FabricPlan
from fabriclab.nodes.all_ranks.calls import LikeGroups, call_cost
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.collective import Buffer, Collective
from fabriclab.nodes.collectives.phases.phase import Flows
from fabriclab.nodes.collectives.rails import rails_for
from fabriclab.nodes.services.sendrecv.send import EAGER_BYTES
from fabriclab.numerics.dtypes import Array


class Shared(NamedTuple):
    """What all the calls of one job have in common."""

    traffic: Traffic
    engines: EngineTimes
    # No call moves it on, so each can start from a copy.
    idle_timeline: Timeline
    # The collectives that were called, each with the algorithm that ran it.
    algorithms: set[tuple[str, str]]


class _Batch(NamedTuple):
    """The groups that one description serves."""

    rows: Array
    algo: str
    groups: LikeGroups


class Groups:
    """Groups of equal size, of which no two have an xPU in common."""

    def __init__(self, shared: Shared, xpus: Array) -> None:
        """`xpus` is by group and rank."""
        self.xpus = xpus
        self._shared = shared
        self._shapes = [_shape_of(shared.traffic.fabric, members) for members in xpus.tolist()]
        self._batches: dict[Hashable, list[_Batch]] = {}

    async def collective(
        self,
        kind: Collective,
        size: int,
        algo: str | None,
        *,
        starts: float | Array,
        dtype: str = "uint8",
        op: str = "sum",
        root: int = 0,
        share: float = 1,
    ) -> Array:
        """Gives when each rank ends, by group and rank as `starts` is. It returns once the last has ended.

        `size` is one group's whole buffer in bytes. A start may lie in the past, or in the future. With a
        `share`, only that much of the call is left to do, by the algorithm of the whole.
        """
        timeline = self._shared.idle_timeline.trial()
        timeline.ready[self.xpus] = starts
        ends: Array = timeline.ready[self.xpus]
        if self.xpus.shape[1] == 1:
            await self._shared.traffic.until(ends.max())
            return ends

        async def run(batch: _Batch, own: Timeline) -> None:
            xpus = batch.groups.xpus
            # The description must see the engines as they are when the call starts.
            await self._shared.traffic.until(own.ready[xpus].min())
            call = batch.groups.call(round(share * size), batch.algo, dtype=dtype, op=op, root=root)
            await batch.groups.run(own, kind, batch.algo, call)
            ends[batch.rows] = own.ready[xpus]

        batches = self._batches_for(kind, size, algo)
        if len(batches) == 1:
            await run(batches[0], timeline)
        else:
            await asyncio.gather(*(run(batch, timeline.branch()) for batch in batches))
        return ends

    def _batches_for(self, kind: Collective, size: int, wanted: str | None) -> list[_Batch]:
        key = (kind, size, wanted)
        if key not in self._batches:
            shared = self._shared
            fabric = shared.traffic.fabric
            rows_of: dict[tuple[str, Hashable], list[int]] = {}
            for row, members in enumerate(self.xpus.tolist()):
                algo = chooser_for(fabric, members).choose(kind, 0 if kind.is_uneven else size, wanted)
                shared.algorithms.add((kind.name, algo))
                company = row if _describes_one_group(kind, algo) else self._shapes[row]
                rows_of.setdefault((algo, company), []).append(row)
            self._batches[key] = [
                _Batch(np.array(rows), algo, LikeGroups(shared.traffic, shared.engines, self.xpus[rows]))
                for (algo, _), rows in rows_of.items()
            ]
        return self._batches[key]


def _describes_one_group(kind: Collective, algo: str) -> bool:
    """Whether the algorithm's description looks only at the first group of a call."""
    return kind.buffer is Buffer.TOKENS or (algo == "hierarchical" and kind.is_personalised)


def _shape_of(fabric: FabricPlan, members: list[int]) -> Hashable:
    """All that a description may take from the first group, and apply to the others."""
    network = fabric.network_among(members)
    domain_of = fabric.domains_in(network)
    numbers: dict[int, int] = {}
    domains = tuple(numbers.setdefault(domain_of[xpu], len(numbers)) for xpu in members)
    spans_two_networks = fabric.has_two_networks and network is NetworkId.SCALE_OUT
    heads = rails_for(fabric, members).heads if spans_two_networks else []
    return network, domains, tuple(map(tuple, heads))


async def send_between_xpus(shared: Shared, flows: Flows, starts: Array) -> Array:
    """Sends as a collective library makes them. Gives when each has arrived, and returns once all have.

    `starts` are when both ends are ready. `nodes/job_kinds/sends.py` has the same for frames.
    """
    traffic = shared.traffic
    fabric = traffic.fabric
    networks = shared.idle_timeline.networks_of(flows)
    starts = starts + np.array([call_cost(fabric, network) for network in fabric.network_ids])[networks]
    await traffic.until(starts.min())
    # A long message waits until its receiver has answered its header.
    there = traffic.route(flows.senders, flows.receivers).latencies
    back = traffic.route(flows.receivers, flows.senders).latencies
    messages = traffic.messages(flows, starts + np.where(flows.sizes > EAGER_BYTES, there + back, 0))
    await traffic.run(messages)
    await traffic.until(messages.arrivals.max())
    return messages.arrivals
