"""The collectives and algorithms that there are, and their names."""

from __future__ import annotations

from types import ModuleType

from fabriclab.core.errors import ConfigError, suggest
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


def parse_collective(spelling: str) -> str:
    names = {name.replace("_", ""): name for name in COLLECTIVES}
    name = names.get(spelling.lower().removesuffix("_perf").replace("_", "").replace("-", ""))
    if name is None:
        raise ConfigError(f"'{spelling}' is not a collective; {suggest(spelling, COLLECTIVES)}")
    return name


def named_algorithm(collective: str, wanted: object, *, has_engine: bool) -> str:
    offered = [name for name, module in ALGORITHMS.items() if hasattr(module, collective)]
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
