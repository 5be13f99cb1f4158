"""Without bursts, `timing` gives exactly the times and counters of `full`."""

import pytest

import fabriclab
from fabriclab.core.units import NS, US
from fabriclab.nodes.collectives.choice import algorithms_of
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.point_to_point import OPERATIONS, Operation, PairProgram
from fabriclab.nodes.workloads import workload_names
from fabriclab.numerics import values
from fabriclab.orchestrator.experiments.chaos.draws import Dice, FaultDraws, draw_settings
from fabriclab.orchestrator.experiments.chaos.job_draws import draw_job
from fabriclab.orchestrator.experiments.chaos.trial import load
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from tests.support import servers, write

TOPOLOGIES = [
    "plain",
    "upn512",
    "rocev2",
    "infiniband",
    "uec",
    "torus",
    "ualink",
    servers(6, 2, outer="infiniband", inner="nvlink"),
    servers(7, 3, outer="rocev2", inner="ualink", spines=2),
    servers(6, 2, outer="uec", inner="upn512", spines=0),
]
# The digest covers the bytes, through the CRCs.
MAY_DIFFER = ("digest", "wall_s", "processes", "fidelity", "warnings", "caveats")
ENGINES_RESTART = [{"restart": "sw0", "at": "2us"}]
# That of `llm` follows from its model. `tests/nodes/llm/` holds it to the same.
WITH_A_SIZE = [name for name in workload_names() if name != "llm"]


def figures(result):
    return {name: value for name, value in result.items() if name not in MAY_DIFFER}


def served_by(algo):
    return [name for name, each in COLLECTIVES.items() if each.moves_data and algo in algorithms_of(each)]


def assert_alike(topology, workers=0, **options):
    full = fabriclab.run(topology, workers=0, **options)
    timing = fabriclab.run(topology, workers=workers, fidelity="timing", **options)
    assert figures(timing) == figures(full)
    assert timing.digest != full.digest or not full.counters.frame_hops or "barrier" in options.values()
    return timing


def needs_bytes_or_is_a_burst(key):
    return key.endswith(("corrupt", "transport.burst"))


def draw_work(dice, topology, folder):
    ranks = min(topology.wiring.xpus, 2 + dice.below(6))
    if dice.chance(0.2):
        size = dice.pick(("8KiB", "40KiB"))
        return {"workload": dice.pick(WITH_A_SIZE), "ranks": ranks, "size": size, "iters": 2}
    if dice.chance(0.1):
        rows = [
            f"{dice.below(ranks)},{dice.below(ranks)},{dice.spread(1, 200_000)},{dice.below(5)}us"
            for _ in range(5)
        ]
        flows = write(folder, "flows.csv", "\n".join(["src,dst,size,start", *rows]))
        return {"flows": str(flows), "ranks": ranks}
    collective = dice.pick(list(COLLECTIVES.values()))
    return draw_job(dice, topology, {"collective": collective.name}, [collective])


def execute(scenario, fidelity, ticks):
    run = load(scenario, RunOptions(seed=None, workers=0, fidelity=fidelity)).run
    return run, run.execute(lambda now, _: ticks.append(now))


def draw_scenario(number, folder):
    """As a chaos campaign does, but always with loss, and with nothing that needs bytes."""
    dice = Dice(seed=17, run=number)
    bare = {"version": 1, "topology": TOPOLOGIES[number % len(TOPOLOGIES)], "expect": {"invariants": True}}
    topology = load({**bare, "job": {"size": 8}}, RunOptions(workers=0)).run.topology
    settings = {"links.loss": 0.01} | draw_settings(dice, topology)
    scenario = {
        **bare,
        "set": {key: value for key, value in settings.items() if not needs_bytes_or_is_a_burst(key)},
        "seed": number,
        "job": draw_work(dice, topology, folder),
    }
    ticks = []
    run, outcome = execute(scenario, "timing", ticks)
    end = round(outcome.result.time_us * US)
    give_up = Blueprint(run.topology, seed=0, job_set=run.job_set).fabric.give_up
    busy_ticks = sorted({min(tick, end) for tick in ticks})
    draws = FaultDraws(dice, run.topology, range(run.job_set.ranks), busy_ticks, give_up)
    faults = []
    while not faults:
        faults = [fault for fault in draws.draw(loses_ranks=False) if "corrupt" not in fault.get("set", ())]
    limit = 8 * give_up * (len(faults) + 1) + 500 * end
    return {**scenario, "faults": faults, "time_limit": f"{limit // NS}ns"}


@pytest.mark.parametrize(
    "number", [pytest.param(number, marks=pytest.mark.soak if number >= 10 else ()) for number in range(200)]
)
def test_a_seeded_job_with_loss_and_faults(number, tmp_path):
    scenario = draw_scenario(number, tmp_path)
    _, full = execute(scenario, "full", [])
    _, timing = execute(scenario, "timing", [])
    assert timing.result.fidelity == "timing"
    assert figures(timing.result) == figures(full.result)
    assert [each.counters for each in timing.devices] == [each.counters for each in full.devices]
    assert [each.reading for each in timing.devices] == [each.reading for each in full.devices]


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_every_algorithm(collective):
    size = {"size": 2400} if collective.moves_data else {}
    for algo in algorithms_of(collective):
        assert_alike("plain", ranks=5, collective=collective.name, algo=algo, **size)


@pytest.mark.parametrize("name", served_by("hierarchical"))
def test_hierarchical_on_two_networks_with_unequal_domains(name):
    topology = servers(6, 3, outer="infiniband", inner="nvlink")
    assert_alike(topology, ranks=5, collective=name, algo="hierarchical", size=20_000)


@pytest.mark.parametrize("name", served_by("switch"))
def test_the_hosts_finish_what_the_engines_fail(name):
    result = assert_alike(
        "plain", ranks=3, collective=name, algo="switch", size=48 * 2**10, iters=2, faults=ENGINES_RESTART
    )
    assert result.counters.host_fallbacks


def test_a_mean_travels_in_the_wider_type():
    assert_alike("plain", ranks=3, algo="ring", op="avg", dtype="int8", size=20_000)


@pytest.mark.parametrize("workload", WITH_A_SIZE)
def test_every_workload(workload):
    assert_alike("rocev2", ranks=4, workload=workload, size="16KiB", iters=2)


def test_jobs_that_share_a_fabric():
    jobs = [
        {"name": "sum", "xpus": [0, 2, 5], "size": "40KiB"},
        {"name": "noise", "xpus": [1, 3], "workload": "permutation", "size": "8KiB"},
    ]
    assert_alike(servers(), job={"jobs": jobs})


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_benchmarks_between_two_ranks(operation):
    program = PairProgram(Operation(operation), size=80 * 2**10, iters=3, warmup=1)
    job_set = JobSet.of_one(program, ranks=2, params=values.pack({}))
    full, timing = (
        Run(load_topology("plain"), job_set, RunOptions(workers=0, fidelity=fidelity), str).execute().result
        for fidelity in ("full", "timing")
    )
    assert timing.ranks[0].result["latencies"]
    assert figures(timing) == figures(full)


@pytest.mark.slow
@pytest.mark.parametrize("job", [{"workload": "moe"}, {"size": "200KiB"}], ids=["moe", "allreduce"])
def test_payloads_without_bytes_cross_between_processes(job):
    assert_alike(servers(4, 2, outer="infiniband", inner="nvlink"), workers=10**6, **job)
