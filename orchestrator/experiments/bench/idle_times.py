"""What a sweep's calls take at `--fidelity flow`, without a run for each.

A fit asks for thousands of times. Most of a run's cost is finding its routes, and these keep theirs while the
library's figures change. Nothing else is in the fabric, so the timeline alone gives each time.
"""

from __future__ import annotations

from dataclasses import replace

import msgspec
import numpy as np

from fabriclab.core.units import US
from fabriclab.flow.fluid import Fluid
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.nccl import NcclCosts
from fabriclab.nodes.all_ranks.calls import LikeGroups
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases.catalogue import phases_of
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.orchestrator.run.launch import flow_network_of
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint


class IdleTimes:
    def __init__(self, topology: Topology, ranks: int) -> None:
        network = flow_network_of(topology, Blueprint(topology, seed=0, fidelity=Fidelity.FLOW))
        traffic = Traffic(Fluid(network), barred=())
        engines = EngineTimes(network, network.fabric.tenancy.key(0))
        self._fabric = network.fabric
        self._ranks = ranks
        self._idle = Timeline(traffic, engines)
        self._group = LikeGroups(traffic, engines, np.arange(ranks)[None])

    def of(self, program: CollectiveProgram, costs: NcclCosts) -> float:
        """The mean of its timed iterations, in microseconds."""
        assert program.algo and self._fabric.nccl
        fabric = msgspec.structs.replace(
            self._fabric, nccl=msgspec.structs.replace(self._fabric.nccl, costs=costs)
        )
        # The rings and trees do not depend on the costs.
        fabric.__dict__["worked_out"] = self._fabric.worked_out
        call = self._group.call(
            program.size, program.algo, dtype=program.dtype, op=program.op, root=program.root
        )
        phases = list(phases_of(replace(call, fabric=fabric), program.kind, program.algo))
        timeline = self._idle.trial()
        ends = [0.0]
        for _ in range(program.iters):
            timeline.ready[: self._ranks] += costs.launch
            timeline.follow(phases)
            ends.append(float(timeline.ready.max()))
        return (ends[-1] - ends[program.warmup]) / (program.iters - program.warmup) / US
