"""The library's alltoall, of sends and receives. A part for another node first changes to its rail: PXN."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabriclab.nodes.collectives import direct, forwarded
from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.lane import library_of, posting_scope
from fabriclab.nodes.collectives.nccl.layout import Spread
from fabriclab.nodes.collectives.nccl.plan import SendPlan
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


def has_rails_to_change(spread: Spread) -> bool:
    return 1 < spread.nodes < spread.ranks


async def alltoall(group: Group, xs: list[Array], state: Choice) -> list[Array]:
    nccl, layout = library_of(group)
    plan = SendPlan(nccl, layout.spread)
    scope = posting_scope(
        group, "sends", lambda size, leaves_node: plan.pace_of(size, leaves_node=leaves_node)
    )
    exchange = forwarded.alltoall if has_rails_to_change(layout.spread) else direct.alltoall
    await pass_time(plan.copy_time(xs[group.rank].nbytes))
    ys = await exchange(scope, xs, None)
    received = [y.nbytes for peer, y in enumerate(ys) if peer != group.rank]
    await pass_time(plan.last_copy_time(sum(received), longest=max(received, default=0)))
    return ys
