"""The phases of the library's double binary tree."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.layout import NO_PARENT, depths_in
from fabriclab.nodes.collectives.nccl.plan import plan_of_slices, tree_of_lane
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.nccl.lanes import Hops, forest_of, library_of, work
from fabriclab.nodes.collectives.phases.phase import Phase
from fabriclab.numerics.dtypes import Array


def allreduce(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    nccl, layout = library_of(call)
    plan = plan_of_slices(nccl, layout.spread, choice, call.size)
    lanes = [up_and_down(layout.tree(*tree_of_lane(layout.spread, lane))) for lane in range(plan.lanes)]
    yield work(call, plan.start)
    yield forest_of(call, plan, lanes, plan.parts)


def up_and_down(parents: Array) -> Hops:
    """A rank has one station on the way up and one on the way down. The root's are one and the same."""
    ranks = len(parents)
    children = np.flatnonzero(parents != NO_PARENT)
    above = parents[children]
    depths = depths_in(parents)[children]
    height = depths.max(initial=0)
    down_stations = np.where(parents == NO_PARENT, 0, ranks) + np.arange(ranks)
    return Hops(
        senders=np.concatenate([children, above]),
        receivers=np.concatenate([above, children]),
        levels=np.concatenate([height - depths, height + depths - 1]),
        sources=np.concatenate([children, down_stations[above]]),
        targets=np.concatenate([above, down_stations[children]]),
    )
