"""A job's flows, as things that can be awaited."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.flow.fluid import Fluid
from fabriclab.flow.router import Routed
from fabriclab.flow.transfers import Messages, Stream, Transfer, by_queue_pair
from fabriclab.model.addresses import NetworkId
from fabriclab.nodes.collectives.phases.phase import Flows
from fabriclab.numerics.dtypes import Array


class Costs(NamedTuple):
    """What the messages of some flows cost if nothing else is in the fabric. The arrays are by flow."""

    # How long the busiest channel on its path needs for all that crosses it.
    busy: Array
    # How long its bytes would take if it were the only flow.
    alone: Array
    # How long a message takes to arrive after its last byte has left, and how long an empty one takes.
    delays: Array
    latencies: Array
    # The time of a message's first frame on the slowest channel.
    frame_times: Array


@dataclass(eq=False)
class _EngineWork:
    networks: Collection[NetworkId]
    task: asyncio.Task[None]
    # The network whose engines have started afresh.
    lost_in: NetworkId | None = None
    # Whether a drain has moved the trees since it began.
    is_on_old_trees: bool = False


class Traffic:
    """Senders and receivers are xPUs or engines, and times are picoseconds."""

    def __init__(self, fluid: Fluid, barred: Collection[int]) -> None:
        """`barred` are the xPUs of other jobs, which do not relay for this one."""
        self.fluid = fluid
        self.fabric = fluid.network.fabric
        # Those that are under way, oldest first.
        self.transfers: dict[Transfer, None] = {}
        self._barred = barred
        self._engine_work: list[_EngineWork] = []

    @property
    def now(self) -> int:
        return self.fluid.now

    async def until(self, time: float) -> None:
        # Seconds are floats, so a long sleep may end a few picoseconds early.
        while (left := math.ceil(time) - self.now) > 0:
            await asyncio.sleep(left / SECOND)

    async def compute(self, xpus: Array, starts: float | Array, work: float | Array) -> float | Array:
        """Returns once all have computed, with when each did. `work` is the time at full speed."""
        speeds = self.fluid.network.speeds

        def ends() -> float | Array:
            if not speeds.paces:
                return starts + work
            own_starts, own_work = (np.broadcast_to(each, len(xpus)) for each in (starts, work))
            times: Array = np.add(own_starts, own_work, dtype=float)
            for place in np.flatnonzero(np.isin(xpus, list(speeds.paces))):
                pace = speeds.paces[xpus[place]]
                times[place] = pace.end_of(round(own_starts[place]), round(own_work[place]))
            return times

        await speeds.wait_until(lambda: math.ceil(np.max(ends())), lambda: self.now)
        return ends()

    def route(self, senders: Array, receivers: Array) -> Routed:
        return self.fluid.router.route(senders, receivers, self._barred)

    def costs(self, flows: Flows) -> Costs:
        """A channel that carries nothing at present counts as working. A flow that crosses it will wait."""
        routed = self.route(flows.senders, flows.receivers)
        rates = routed.rates_alone
        amounts = flows.counts * routed.with_headers(flows.sizes)
        network = self.fluid.network
        rows, shares = by_queue_pair(routed, self.fluid.segments, network)
        crossings = self.fluid.segments.crossings(rows)
        by_channel = crossings.loads((amounts * shares).ravel()) / network.rates[crossings.channels]
        busiest = -crossings.least_on_path(-by_channel).reshape(shares.shape).min(axis=0)
        alone = amounts / np.minimum(routed.limits(flows.totals), routed.link_rates)
        return Costs(
            busy=np.maximum(busiest, alone),
            alone=alone,
            delays=routed.delays(flows.sizes),
            latencies=routed.latencies,
            frame_times=np.minimum(flows.sizes, routed.mtus) / rates,
        )

    def messages(self, flows: Flows, starts: Array, *, own_queue_pairs: bool = False) -> Messages:
        """Flows that each go at their own rate, once they are given to `run`."""
        return Messages(
            flows.senders,
            flows.receivers,
            flows.totals,
            starts,
            self._barred,
            own_queue_pairs=own_queue_pairs,
        )

    def stream(self, flows: Flows, start: float, least_time: Callable[[Routed], float]) -> Stream:
        """Flows that move in step, once they are given to `run`."""
        return Stream(flows.senders, flows.receivers, flows.totals, start, least_time, self._barred)

    async def run(self, transfer: Transfer) -> None:
        """Returns once the last byte has left. It may not have arrived by then."""
        future = asyncio.get_running_loop().create_future()
        transfer.on_end = lambda: None if future.done() else future.set_result(None)
        self.transfers[transfer] = None
        self.fluid.add(transfer)
        try:
            await future
        finally:
            del self.transfers[transfer]
            self.fluid.remove(transfer)

    async def in_engines(
        self, networks: Collection[NetworkId], work: Coroutine[Any, Any, None]
    ) -> NetworkId | None:
        """Stops the work if the engines of one of these networks start afresh, and gives that network."""
        engine_work = _EngineWork(networks, asyncio.ensure_future(work))
        self._engine_work.append(engine_work)
        try:
            await engine_work.task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if engine_work.lost_in is None or (caller and caller.cancelling()):
                raise
        finally:
            self._engine_work.remove(engine_work)
        return engine_work.lost_in

    def on_trees_moving(self, network: NetworkId) -> None:
        for work in self._engine_work:
            work.is_on_old_trees |= network in work.networks

    @property
    def is_finishing(self) -> bool:
        return any(work.is_on_old_trees for work in self._engine_work)

    def on_new_generation(self, network: NetworkId) -> None:
        for work in self._engine_work:
            if network in work.networks and work.task.cancel():
                work.lost_in = network
