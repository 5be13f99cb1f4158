"""A random job, as the keys of a drill."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.job_options import RaceOptions, is_python_file, options_in
from fabriclab.model.reach import Reach
from fabriclab.nodes.collectives.automatic import Chooser
from fabriclab.nodes.collectives.choice import IN_SWITCH, algorithms_of, normal_spelling
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLREDUCE, COLLECTIVES, parse_collective
from fabriclab.nodes.collectives.nccl.choice import names_for
from fabriclab.numerics.arithmetic import OPS
from fabriclab.orchestrator.experiments.chaos.draws import Dice
from fabriclab.orchestrator.experiments.repeated_scripts import names_a_script
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.jobs.msccl import msccl_file, options_settled_by
from fabriclab.orchestrator.jobs.programs import read_algorithm
from fabriclab.orchestrator.jobs.spare_servers import count_spare_servers, xpus_of_last_servers
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.tuning import facts_of

_PROGRAMS = ("memory", "groups", "elastic")
# Where xPUs relay, a change of way is what is most likely to lose, repeat or reorder something.
_RELAY_PROGRAMS = (*_PROGRAMS, "order", "order")
_SIZES = (0, 8, 1000, 8200, 40_000, 40_000, 100_000)
# A relay multiplies the frames, and scale-up networks have small ones. The largest size takes two bursts.
_RELAY_SIZES = (0, 8, 1000, 1000, 1000, 8200, 8200, 8200, 70_000)
_SHARE_OF_A_LIBRARY = 0.75
_SHARE_OF_WORKLOADS = 0.1


def collectives_for(asked: dict[str, Any]) -> list[Collective]:
    """Those that a campaign may draw: the one that the user asked for, or those that their algorithm has."""
    algo = asked.get("algo")
    if "collective" in asked:
        return [parse_collective(asked["collective"])]
    if msccl := msccl_file(algo):
        return [msccl.schedule.collective]
    if is_python_file(algo):
        source = read_algorithm(Path(str(algo)), []).source
        names = compile(source, str(algo), "exec", dont_inherit=True).co_names
        if defined := [each for each in COLLECTIVES.values() if each.name in names]:
            return defined
        raise ConfigError(f"{algo}:1: defines no collective; add 'async def {ALLREDUCE.heading}:'")
    name = normal_spelling(algo)
    offered = [each for each in COLLECTIVES.values() if name in (*algorithms_of(each), *names_for(each))]
    # A name that is no algorithm's is refused when the first job is made.
    return offered or list(COLLECTIVES.values())


def draw_job(
    dice: Dice, topology: Topology, asked: dict[str, Any], collectives: Sequence[Collective]
) -> dict[str, Any]:
    """`asked` has the keys that the user has fixed."""
    if "program" in asked or names_a_script(asked):
        return dict(asked)
    asked = asked | options_settled_by(asked.get("algo"), asked)
    wiring = topology.wiring
    spare_servers = count_spare_servers(asked.get("spare_servers"), wiring)
    reserved = xpus_of_last_servers(wiring, range(wiring.xpus), spare_servers)
    room = wiring.xpus - len(reserved) - int(asked.get("spares", 0))
    ranks = int(asked.get("ranks") or min(room, 2 + dice.below(dice.pick((3, 5, 7, 7, 15)))))
    is_free = len(collectives) == len(COLLECTIVES) and "algo" not in asked
    has_relays = topology.wiring.has_relays
    if has_relays and asked.keys() <= options_in(RaceOptions).keys() and dice.chance(0.3):
        return {"jobs": [job | asked for job in _draw_scattered_jobs(dice, topology, ranks)]}
    if is_free and dice.chance(0.5 if has_relays else 0.3):
        name = dice.pick(_RELAY_PROGRAMS if has_relays else _PROGRAMS)
        spares = {"spares": min(room - ranks, dice.below(3))} if name == "elastic" else {}
        return {"program": str(catalog.DRILLS / "programs" / f"{name}.py"), "ranks": ranks, **spares, **asked}
    is_allreduce = ALLREDUCE in collectives and dice.chance(0.25)
    collective = ALLREDUCE if is_allreduce else dice.pick(collectives)
    return {**_draw_call(dice, topology, collective, range(ranks)), "ranks": ranks, **asked}


def perhaps_a_workload(dice: Dice, job: dict[str, Any]) -> dict[str, Any]:
    """At times replaces a collective with a job that also computes, on which a slow xPU has an effect."""
    if "collective" not in job or not dice.chance(_SHARE_OF_WORKLOADS):
        return job
    workload = {"workload": dice.pick(("training", "inference")), "size": dice.pick((1024, 8192))}
    return {**workload, "ranks": job["ranks"], "iters": 1 + dice.below(2)}


def _draw_scattered_jobs(dice: Dice, topology: Topology, ranks: int) -> list[dict[str, Any]]:
    """A job on any xPUs in any order, and at times a second one, whose xPUs do not relay for the first."""
    free = list(range(topology.wiring.xpus))
    groups = [[free.pop(dice.below(len(free))) for _ in range(ranks)]]
    if len(free) >= 2 and dice.chance(0.5):
        groups.append([free.pop(dice.below(len(free))) for _ in range(2)])
        reach = Reach(topology.wiring)
        if not all(
            reach.joins(*pair, barred=others)
            for own, others in itertools.permutations(groups)
            for pair in itertools.combinations(own, 2)
        ):
            # Such jobs would be refused.
            groups.pop()
    jobs = []
    for number, xpus in enumerate(groups):
        if dice.chance(0.4):
            work = {"program": f"programs/{dice.pick(_RELAY_PROGRAMS)}.py"}
        else:
            work = _draw_call(dice, topology, dice.pick(list(COLLECTIVES.values())), xpus)
        jobs.append({"name": f"job{number}", "xpus": xpus, **work})
    return jobs


def _draw_call(dice: Dice, topology: Topology, collective: Collective, xpus: Sequence[int]) -> dict[str, Any]:
    ranks = len(xpus)
    algos = algorithms_of(collective)
    if IN_SWITCH in algos:
        if topology.trees_among(xpus):
            # The engines have the most ways to fail, so they get more than half the draws.
            algos += [IN_SWITCH] * len(algos)
        else:
            algos.remove(IN_SWITCH)
    library = Chooser(facts_of(topology, xpus), tuple(xpus)).library
    if library and (choices := library.possible(collective)) and dice.chance(_SHARE_OF_A_LIBRARY):
        # The sizes are too small for the library to choose most of these by itself.
        algorithm = dice.pick(sorted({choice.algorithm for choice in choices}))
        algos = [choice.name for choice in choices if choice.algorithm is algorithm]
    algo = dice.pick(algos)
    has_relays = topology.wiring.has_relays
    size = dice.pick(_RELAY_SIZES if has_relays else _SIZES)
    iters = 1 + dice.below(3 if has_relays else 6)
    dtype = dice.pick(collective.dtypes)
    job: dict[str, Any] = {
        "collective": collective.name,
        "algo": algo,
        "size": collective.usable_size(size, dtype, ranks),
        "iters": iters,
    }
    if collective.moves_data:
        job["dtype"] = dtype
    if collective.reduces:
        job["op"] = dice.pick(["sum", *OPS])
    if collective.is_rooted:
        job["root"] = dice.below(ranks)
    return job
