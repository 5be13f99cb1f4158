"""A random job, as the keys of a drill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fabriclab.model.trees import trees_for
from fabriclab.nodes.collectives.choice import ALGORITHMS, COLLECTIVES, REDUCING, ROOTED
from fabriclab.numerics.arithmetic import OPS
from fabriclab.numerics.dtypes import FLOATS, REDUCIBLE
from fabriclab.orchestrator.experiments.chaos.draws import Dice
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.jobs.collectives import usable_size
from fabriclab.orchestrator.topology.loading.load import Topology

_PROGRAMS = ("memory", "groups", "elastic")
_SIZES = (0, 8, 1000, 8200, 40_000, 40_000, 100_000)


def draw_job(
    dice: Dice, topology: Topology, asked: dict[str, Any], collectives: Sequence[str]
) -> dict[str, Any]:
    """`asked` has the keys that the user has fixed."""
    if "program" in asked:
        return dict(asked)
    room = topology.wiring.xpus - int(asked.get("spares", 0))
    ranks = int(asked.get("ranks") or min(room, 2 + dice.below(dice.pick((3, 5, 7, 7, 15)))))
    if len(collectives) == len(COLLECTIVES) and "algo" not in asked and dice.chance(0.3):
        name = dice.pick(_PROGRAMS)
        spares = {"spares": min(room - ranks, dice.below(3))} if name == "elastic" else {}
        return {"program": str(catalog.DRILLS / "programs" / f"{name}.py"), "ranks": ranks, **spares, **asked}
    name = "allreduce" if "allreduce" in collectives and dice.chance(0.25) else dice.pick(collectives)
    algos = [algo for algo, module in ALGORITHMS.items() if hasattr(module, name)]
    if "switch" in algos:
        algos = algos + ["switch"] * len(algos) if trees_for(topology.engines, range(ranks)) else algos[1:]
    job: dict[str, Any] = {
        "collective": name,
        "algo": dice.pick(algos),
        "size": dice.pick(_SIZES),
        "iters": 1 + dice.below(6),
    }
    job["dtype"] = dice.pick(FLOATS if name == "combine" else list(REDUCIBLE))
    job["size"] = usable_size(name, job["size"], job["dtype"], ranks)
    if name == "barrier":
        del job["dtype"]
    job |= {"op": dice.pick(["sum", *OPS])} if name in REDUCING else {}
    job |= {"root": dice.below(ranks)} if name in ROOTED else {}
    return {**job, "ranks": ranks, **asked}
