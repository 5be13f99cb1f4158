"""The collectives and algorithms that there are, and which one runs when none is asked for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import ModuleType

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.settings import Tuning
from fabriclab.nodes.collectives import direct, halving_doubling, hierarchical, ring, switch, tree

COLLECTIVES = (
    *("allreduce", "reduce", "broadcast", "gather", "scatter", "allgather"),
    *("reduce_scatter", "alltoall", "barrier", "dispatch", "combine"),
)
REDUCING = ("allreduce", "reduce", "reduce_scatter")
ROOTED = ("reduce", "broadcast", "gather", "scatter")
# What an algorithm's file is called with, between the group and the state.
ARGUMENTS = {
    "allreduce": "x, op, ",
    "reduce": "x, root, op, ",
    "reduce_scatter": "x, op, ",
    "broadcast": "x, root, ",
    "gather": "x, root, ",
    "scatter": "x, root, ",
    "allgather": "x, ",
    "alltoall": "xs, ",
    "barrier": "",
    "dispatch": "tokens, experts, num_experts, ",
    "combine": "outputs, got, weights, ",
}
ALGORITHMS: dict[str, ModuleType] = {
    "switch": switch,
    "ring": ring,
    "tree": tree,
    "halving-doubling": halving_doubling,
    "direct": direct,
    "hierarchical": hierarchical,
}

# A step's bytes outweigh its latency from this many on, and if they last this many times as long.
_LARGE_PIECE, _STEPS_IN_A_PIECE = 32 * 2**10, 3
_FEW_RANKS = 16
# How much faster than a ring priced engines must stream, to pay for their longer start.
_WORTH_AN_OFFLOAD = 1.1


def parse_collective(spelling: str) -> str:
    names = {name.replace("_", ""): name for name in COLLECTIVES}
    name = names.get(spelling.lower().removesuffix("_perf").replace("_", "").replace("-", ""))
    if name is None:
        raise ConfigError(f"'{spelling}' is not a collective; {suggest(spelling, COLLECTIVES)}")
    return name


def is_file(algo: object) -> bool:
    return isinstance(algo, str | os.PathLike) and str(algo).endswith(".py")


def spans_hosts(host_of: Sequence[int], members: Sequence[int]) -> bool:
    """Whether a group has both members that share a host, and members that do not."""
    return 1 < len({host_of[member] for member in members}) < len(members)


def choose_algorithm(
    collective: str, wanted: object, size: int, ranks: int, has_engine: bool, has_tiers: bool, tuning: Tuning
) -> str:
    """`size` is the whole buffer in bytes, and must be the same on every rank."""
    offered = [name for name, module in ALGORITHMS.items() if hasattr(module, collective)]
    if wanted is None and has_tiers and "hierarchical" in offered:
        return "hierarchical"
    if wanted is None:
        # A barrier stays on the hosts, where it needs no particular switch to be reachable.
        in_switch = has_engine and "switch" in offered and collective != "barrier"
        if (efficiency := tuning.engine_efficiency) is not None:
            # They are then worth it only where they save bytes enough to make up for their rate.
            in_switch &= (
                collective == "allreduce" and 2 * (ranks - 1) / ranks * efficiency > _WORTH_AN_OFFLOAD
            )
        return "switch" if in_switch else _on_hosts(collective, size, ranks, tuning)
    algo = str(wanted).lower().replace("_", "-")
    if algo not in ALGORITHMS:
        raise ConfigError(f"'{wanted}' is neither an algorithm nor a .py file; {suggest(algo, offered)}")
    if algo not in offered:
        raise ConfigError(f"'{algo}' has no {collective}; choose from {', '.join(offered)}")
    if algo == "switch" and not has_engine:
        raise ConfigError(
            "'switch' needs engines (reduce_slots above 0) in a switch that every rank is cabled to, or in "
            "their leaves and one spine above them all, since trees have two tiers at most; "
            f"use '{offered[1]}', or leave the choice out"
        )
    return algo


def _on_hosts(collective: str, size: int, ranks: int, tuning: Tuning) -> str:
    if collective in ("alltoall", "gather", "scatter", "dispatch", "combine"):
        return "direct"
    # A chain streams through its steps, and a ring waits for each.
    if (
        size
        >= max(_LARGE_PIECE, _STEPS_IN_A_PIECE * tuning.bytes_in_a_step * (collective not in ROOTED)) * ranks
    ):
        return "ring"
    if ranks <= _FEW_RANKS and collective != "barrier" and (size < _LARGE_PIECE or collective not in ROOTED):
        return "direct"
    return "tree" if collective in ROOTED and size < _LARGE_PIECE else "halving-doubling"
