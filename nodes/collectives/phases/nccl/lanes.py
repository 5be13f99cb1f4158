"""The flows of a call's lanes, in all its groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.model.nccl import NcclSettings
from fabriclab.nodes.collectives.nccl.layout import Layout, layout_for
from fabriclab.nodes.collectives.nccl.plan import CallPlan
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.phase import Flows, Forest, Kernel, Setup, between
from fabriclab.numerics.dtypes import Array


def library_of(call: FabricCall) -> tuple[NcclSettings, Layout]:
    assert call.fabric.nccl
    return call.fabric.nccl, layout_for(call.fabric, call.members)


def work(call: FabricCall, duration: int) -> Setup:
    return Setup(call.xpus.ravel(), np.array(duration))


def lane_flows(
    call: FabricCall, plan: CallPlan, senders: Array, receivers: Array, count: int
) -> tuple[Flows, Kernel]:
    """`senders` and `receivers` are ranks. The flows are group by group, and in each in the order given."""
    _, layout = library_of(call)
    pace = plan.pace
    flows = between(call.xpus[:, senders], call.xpus[:, receivers], pace.on_the_wire(plan.message), count)
    leaves_node = layout.node_of[senders] != layout.node_of[receivers]
    delays = np.where(leaves_node, pace.across, pace.hop)
    kernel = Kernel(
        delays=np.tile(delays, len(call.xpus)),
        turn=pace.turn,
        copy=pace.copy,
        writing=pace.copy if pace.arrives_whole else 0,
    )
    return flows, kernel


class Hops(NamedTuple):
    """Those of one lane. The arrays are by hop."""

    senders: Array
    receivers: Array
    # As in a `Forest`. A lane numbers its stations from 0, and has up to two for each rank.
    levels: Array
    sources: Array
    targets: Array


def forest_of(call: FabricCall, plan: CallPlan, lanes: Sequence[Hops], slices: int) -> Forest:
    hops = Hops(*map(np.concatenate, zip(*lanes, strict=True)))
    flows, kernel = lane_flows(call, plan, hops.senders, hops.receivers, slices)
    lane_of = np.repeat(np.arange(len(lanes)), [len(lane.senders) for lane in lanes])
    lane_in_all_groups = np.arange(len(call.xpus))[:, None] * len(lanes) + lane_of
    first_stations = 2 * call.ranks * lane_in_all_groups
    return Forest(
        flows,
        kernel,
        levels=np.tile(hops.levels, len(call.xpus)),
        sources=(first_stations + hops.sources).ravel(),
        targets=(first_stations + hops.targets).ravel(),
    )
