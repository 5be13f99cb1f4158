"""The sends of jobs that stand for a framework, which makes them through its collective library."""

from __future__ import annotations

from fabriclab.nodes.program.group import Group
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.numerics.dtypes import Array


async def send_between_ranks(group: Group, peer: int, x: Array, tag: int) -> None:
    """The peer calls `recv`. `nodes/all_ranks/subgroups.py` has the same for flows."""
    pair = (group._members[group.rank], group._members[peer])
    await pass_time(group._services.networks.call_cost(pair))
    await group.send(peer, x, tag)
