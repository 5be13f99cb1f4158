"""Every built-in algorithm, workload and example is right under the hostile schedule, and free of races."""

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives.choice import ALGORITHMS
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.job import WORKLOADS
from tests.support import ROOT, counted, returned, servers, write

EXAMPLES = ROOT / "examples"
NCCL = {"library": "nccl"}
# Three ranks, since a number that is no power of two takes the most paths.
ONE_SWITCH = {"profile": "plain", "shape": {"xpus": 3}}
FOUR_XPUS = {"profile": "plain", "shape": {"xpus": 4}}
LEAVES = {"profile": "plain", "shape": {"kind": "leaf-spine", "xpus": 4, "xpus_per_leaf": 2, "spines": 1}}
TOPOLOGIES_OF = {
    "hierarchical": [LEAVES, servers(4, 2, planes=1)],
    "nccl-nvls": [{"profile": "nvlink", "shape": {"xpus": 3}} | NCCL],
    "nccl-nvls-tree": [servers(6, 3, planes=1) | NCCL],
    "nccl-pxn": [servers(4, 2, planes=1) | NCCL],
}
ALGORITHM_CASES = [
    pytest.param(topology, algo, id=algo)
    for algo in (*ALGORITHMS, *CHOICES)
    for topology in TOPOLOGIES_OF.get(algo, [ONE_SWITCH | NCCL if algo in CHOICES else ONE_SWITCH])
]
EXAMPLE_JOBS = {
    "allreduce.py": {},
    "counter.py": {"params": {"draws": 3}},
    "lock.py": {"params": {"rounds": 2}},
    "moe.py": {},
    "training.py": {"params": {"steps": 3}},
    "elastic_training.py": {"spares": 1, "faults": "kill=xpu1,step=2,after=2us"},
    "race.py": {"params": {"mended": True}},
}
ALGORITHM_FILES = sorted([EXAMPLES / "one_shot.py", *EXAMPLES.glob("*.xml")])
# These are a congestion controller, a file of tests and PyTorch scripts.
NO_JOBS = {
    "delay_controller.py",
    "test_my_code.py",
    "transformer.py",
    "survivors.py",
    "prefetching.py",
    "llama.py",
}


def assert_clean(topology, **options):
    result = fabriclab.races(topology, cores=1, **options)
    assert result.ok and not result.warnings, str(result)


def test_no_example_is_left_out():
    named = {*EXAMPLE_JOBS, *NO_JOBS, *(path.name for path in ALGORITHM_FILES)}
    assert {path.name for path in EXAMPLES.glob("*.py")} <= named


@counted(1, 200)
@pytest.mark.parametrize(("topology", "algo"), ALGORITHM_CASES)
def test_an_algorithm_in_every_collective_that_it_has(topology, algo, count):
    assert_clean(topology, algo=algo, size=384, iters=2, seeds=count)


@counted(2, 200)
@pytest.mark.parametrize("workload", sorted(WORKLOADS.keys() - {"llm"}))
def test_a_workload(workload, count):
    assert_clean(ONE_SWITCH, workload=workload, size=3072, iters=2, seeds=count)


@counted(4, 200)
def test_flows(tmp_path, count):
    flows = write(tmp_path, "flows.csv", "src,dst,size\n0,1,512\n1,2,512\n2,0,512\n2,1,8\n")
    assert_clean(ONE_SWITCH, flows=flows, seeds=count)


@counted(1, 200)
@pytest.mark.parametrize("path", ALGORITHM_FILES, ids=lambda path: path.name)
def test_an_example_of_an_algorithm(path, count):
    ranks = {"ranks": 3} if path.suffix == ".py" else {}
    assert_clean("plain", algo=path, size=384, iters=3, seeds=count, **ranks)


@counted(1, 200)
@pytest.mark.parametrize("name", EXAMPLE_JOBS)
def test_an_example_of_a_program_returns_what_it_does_in_a_natural_run(name, count):
    """The examples' own tests hold that to numpy."""
    for seed in range(count):
        job = {"ranks": 3, "seed": seed, "workers": 0, **EXAMPLE_JOBS[name]}
        # No other example's result depends on the seed.
        if seed == 0 or name in ("moe.py", "training.py"):
            natural = fabriclab.run(FOUR_XPUS, EXAMPLES / name, **job)
        hostile = fabriclab.run(FOUR_XPUS, EXAMPLES / name, races=True, schedule="hostile", **job)
        np.testing.assert_equal(returned(hostile), returned(natural))
