"""The variables that torchrun would give a rank."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fabriclab.nodes.program.xpu import Xpu

if TYPE_CHECKING:
    from fabriclab.nodes.script.program import ScriptProgram


def _node_of_each_rank(program: ScriptProgram, xpu: Xpu) -> list[int]:
    if program.nodes.are_servers:
        server_of = xpu._services.context.fabric.server_of
        assert server_of
        return [server_of[member] for member in xpu._members]
    return [rank // program.nodes.ranks_each for rank in range(xpu.size)]


def local_rank_of(program: ScriptProgram, xpu: Xpu) -> int:
    node_of = _node_of_each_rank(program, xpu)
    return node_of[: xpu.rank].count(node_of[xpu.rank])


def environment_of(program: ScriptProgram, xpu: Xpu, restarts: int, error_file: Path) -> dict[str, str]:
    """They lie on top of the caller's environment."""
    launcher = program.launcher
    node_of = _node_of_each_rank(program, xpu)
    node = node_of[xpu.rank]
    nodes = list(dict.fromkeys(node_of))
    of_torchrun = {
        "RANK": xpu.rank,
        "LOCAL_RANK": 0 if launcher.virtual_local_rank else local_rank_of(program, xpu),
        "GROUP_RANK": nodes.index(node),
        "ROLE_RANK": xpu.rank,
        "WORLD_SIZE": xpu.size,
        "LOCAL_WORLD_SIZE": node_of.count(node),
        "GROUP_WORLD_SIZE": len(nodes),
        "ROLE_WORLD_SIZE": xpu.size,
        "ROLE_NAME": launcher.role,
        "MASTER_ADDR": launcher.master_addr,
        "MASTER_PORT": launcher.master_port,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": program.max_restarts,
        "TORCHELASTIC_RUN_ID": launcher.rdzv_id,
        "TORCHELASTIC_ERROR_FILE": error_file,
        # With True, PyTorch would leave it to an agent to serve a store at any port that a script names.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "CUDA_VISIBLE_DEVICES": "",
    }
    unless_set = {"OMP_NUM_THREADS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    environment = unless_set | program.environment | {"PYTHONHASHSEED": "0"}
    # A script's asserts are its checks, so they stay in.
    environment.pop("PYTHONOPTIMIZE", None)
    return environment | {key: str(value) for key, value in of_torchrun.items()}
