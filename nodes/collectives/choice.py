"""The built-in algorithms by name, and which collectives each of them has."""

from __future__ import annotations

from types import ModuleType

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.nodes.collectives import direct, halving_doubling, hierarchical, ring, switch, tree
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import COLLECTIVES

# The one algorithm that runs in the switches' engines, as SHARP and NVLS do. The others run on the xPUs.
IN_SWITCH = "switch"

ALGORITHMS: dict[str, ModuleType] = {
    IN_SWITCH: switch,
    "ring": ring,
    "tree": tree,
    "halving-doubling": halving_doubling,
    "direct": direct,
    "hierarchical": hierarchical,
}


def algorithms_of(collective: Collective) -> list[str]:
    """The algorithms whose file has a function of the collective's name."""
    return [name for name, module in ALGORITHMS.items() if hasattr(module, collective.name)]


def normal_spelling(algo: object) -> str:
    return str(algo).lower().replace("_", "-")


def named_algorithm(collective: Collective, wanted: object, *, has_engine: bool) -> str:
    """The algorithm that a user asked for, if it can run the collective on this group."""
    offered = algorithms_of(collective)
    algo = normal_spelling(wanted)
    if algo not in ALGORITHMS:
        raise ConfigError(f"'{wanted}' is neither an algorithm nor a .py file; {suggest(algo, offered)}")
    if algo not in offered:
        raise ConfigError(f"'{algo}' has no {collective.name}; choose from {', '.join(offered)}")
    if algo == IN_SWITCH and not has_engine:
        raise ConfigError(
            "'switch' needs engines (reduce_slots above 0) in a switch that every rank is cabled to, or in "
            "their leaves and one spine above them all, since trees have two tiers at most; "
            f"use '{offered[1]}', or leave the choice out"
        )
    return algo


def _require_the_usual_algorithms() -> None:
    """The rules in `automatic.py` name these without asking whether they have the collective."""
    for collective in COLLECTIVES.values():
        usual = {"direct"} if collective.is_personalised else {"direct", "ring", "tree", "halving-doubling"}
        if missing := usual.difference(algorithms_of(collective)):
            raise TypeError(f"add 'async def {collective.heading}' to: {', '.join(sorted(missing))}")


_require_the_usual_algorithms()
