"""A collective call of one group, or of several of one shape side by side, with what software adds to it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.model.settings import FabricPlan
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.phase_runner import PhaseRunner
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import COMBINE
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.catalogue import phases_of
from fabriclab.numerics.arithmetic import addend_type, wide_type
from fabriclab.numerics.dtypes import Array, dtype_named


def call_cost(fabric: FabricPlan, network: NetworkId) -> int:
    """For a group that this network serves. A call that may use both networks pays the dearer."""
    used = [fabric.networks[network]] if network is NetworkId.SCALE_UP else fabric.networks
    return max(each.software.call for each in used)


class LikeGroups:
    """Groups that one network serves, and whose ranks are spread alike over its domains."""

    def __init__(self, traffic: Traffic, engines: EngineTimes, xpus: Array) -> None:
        """`xpus` is by group and rank."""
        fabric = traffic.fabric
        first = xpus[0].tolist()
        self.xpus = xpus
        self._traffic = traffic
        self._engines = engines
        self._network = fabric.networks[fabric.network_among(first)]
        domain_of = fabric.domains_in(self._network.id)
        self._domains = np.array([domain_of[xpu] for xpu in first])

    def call(
        self, size: int, algo: str, *, dtype: str = "uint8", op: str = "sum", root: int = 0
    ) -> FabricCall:
        element = dtype_named(dtype)
        if op == "avg" and algo != IN_SWITCH:
            # xPUs add up a mean in a wider type, and send it in that type.
            size = size // element.itemsize * addend_type(element).itemsize
            element = addend_type(element)
            op = "sum"
        return FabricCall(
            xpus=self.xpus,
            size=size,
            root=root,
            domains=self._domains,
            fabric=self._traffic.fabric,
            engines=self._traffic.fluid.network.engines,
            widening=wide_type(element, op).itemsize / element.itemsize,
        )

    async def run(self, timeline: Timeline, kind: Collective, algo: str, call: FabricCall) -> None:
        """Returns once the last rank has ended the call. The timeline says when each did."""
        traffic = self._traffic
        runner = PhaseRunner(traffic, self._engines, timeline)

        async def catch_up() -> None:
            await traffic.until(timeline.ready[self.xpus].max())

        async def run(call: FabricCall) -> None:
            await runner.run(phases_of(call, kind, algo))
            await catch_up()

        timeline.ready[self.xpus] += call_cost(traffic.fabric, self._network.id)
        if algo != IN_SWITCH:
            await run(call)
            return
        timeline.ready[self.xpus] += self._offload_costs(kind, call)
        await catch_up()
        if await traffic.in_engines([self._network.id], run(call)) is not None:
            # Whatever the engines had done is lost, and the xPUs start again from their inputs.
            timeline.ready[self.xpus] = traffic.now
            await run(replace(call, abandoned=self._network.id))

    def _offload_costs(self, kind: Collective, call: FabricCall) -> Array:
        """One for all ranks, except that each rank's buffer in a combine is its own experts' outputs."""
        software = self._network.software
        sizes = call.tokens.row_bytes * call.tokens.rows_held() if kind is COMBINE else [call.size]
        return np.array([software.of(software.offload, int(size)) for size in sizes])
