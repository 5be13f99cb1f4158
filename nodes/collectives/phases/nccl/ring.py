"""The phases of the library's rings."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.plan import plan_of_rings, plan_of_slices
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.nccl.lanes import Hops, forest_of, lane_flows, library_of, work
from fabriclab.nodes.collectives.phases.phase import Phase, Rings


def _rings(call: FabricCall, choice: Choice, laps: int) -> Iterator[Phase]:
    nccl, layout = library_of(call)
    plan = plan_of_rings(nccl, layout.spread, choice, call.size)
    orders = np.array([layout.ring(lane) for lane in range(plan.lanes)])
    messages = plan.parts * laps * (call.ranks - 1)
    flows, kernel = lane_flows(call, plan, orders.ravel(), np.roll(orders, -1, axis=1).ravel(), messages)
    yield work(call, plan.start)
    yield Rings(flows, kernel, ranks=call.ranks, loops=plan.parts)


def allreduce(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    return _rings(call, choice, laps=2)


def allgather(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    return _rings(call, choice, laps=1)


reduce_scatter = allgather


def _chains(call: FabricCall, choice: Choice, *, ends_at_root: bool) -> Iterator[Phase]:
    nccl, layout = library_of(call)
    plan = plan_of_slices(nccl, layout.spread, choice, call.size)
    places = np.arange(call.ranks - 1)
    lanes = []
    for lane in range(plan.lanes):
        order = layout.ring(lane)
        root_place = int(np.flatnonzero(order == call.root)[0])
        chain = np.roll(order, -(root_place + 1 if ends_at_root else root_place))
        lanes.append(Hops(chain[:-1], chain[1:], levels=places, sources=places, targets=places + 1))
    yield work(call, plan.start)
    yield forest_of(call, plan, lanes, plan.parts)


def broadcast(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    return _chains(call, choice, ends_at_root=False)


def reduce(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    return _chains(call, choice, ends_at_root=True)
