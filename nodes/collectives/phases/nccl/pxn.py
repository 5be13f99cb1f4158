"""The phases of the library's alltoall."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.plan import SendPlan
from fabriclab.nodes.collectives.nccl.pxn import has_rails_to_change
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.forwarded import alltoall_hops
from fabriclab.nodes.collectives.phases.nccl.lanes import library_of, work
from fabriclab.nodes.collectives.phases.phase import Exchange, Phase, between
from fabriclab.nodes.collectives.phases.relayed import in_pieces


def alltoall(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    nccl, layout = library_of(call)
    plan = SendPlan(nccl, layout.spread)
    inside = plan.pace_of(call.chunk, leaves_node=False)
    outside = plan.pace_of(call.chunk, leaves_node=True)

    def in_all_groups(hop: Exchange) -> Exchange:
        """The hop's ends are ranks."""
        senders, receivers, _, counts = hop.flows
        leaves_node = layout.node_of[senders] != layout.node_of[receivers]
        sizes = np.where(leaves_node, outside.on_the_wire(call.chunk), inside.on_the_wire(call.chunk))
        delays = np.where(leaves_node, outside.across, inside.hop)
        flows = between(call.xpus[:, senders], call.xpus[:, receivers], sizes, counts)
        return hop._replace(flows=flows, delays=np.tile(delays, len(call.xpus)))

    ranks = np.arange(call.ranks)
    yield work(call, plan.copy_time(call.chunk))
    if has_rails_to_change(layout.spread):
        branches, pieces = alltoall_hops(replace(call, xpus=ranks[None]), layout.rails)
        yield in_pieces([list(map(in_all_groups, branch)) for branch in branches], pieces)
    else:
        yield in_all_groups(Exchange(between(ranks[:, None], ranks, call.chunk)))
    yield work(call, plan.last_copy_time(call.size - call.chunk, longest=call.chunk))
