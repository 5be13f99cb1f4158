"""The GPUs that `--as-gpu` shows a rank."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script.messages import Gpus

if TYPE_CHECKING:
    from fabriclab.nodes.script.program import ScriptProgram


def gpus_of(program: ScriptProgram, xpu: Xpu) -> Gpus:
    """A server has all its xPUs, whether or not each has a rank. Any other node has one for each rank."""
    count = program.nodes.ranks_each
    if program.launcher.virtual_local_rank:
        count = 1
    elif program.nodes.are_servers:
        server_of = xpu._services.context.fabric.server_of
        assert server_of
        count = server_of.count(server_of[xpu._members[xpu.rank]])
    return Gpus(count, program.xpu_memory)
