"""The library's algorithms give numpy's results, in any placement and through faults."""

import numpy as np
import pytest

import fabriclab
from fabriclab.api.campaigns import plan_campaign
from fabriclab.api.listener import PYTHON
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.collectives.nccl.choice import CHOICES, names_for
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from tests.support import fingerprint, returned, servers

NCCL = {"library": "nccl"}
ONE_NODE = {"profile": "nvlink", "shape": {"xpus": 5}, **NCCL}
# Servers of 4, 4 and 3.
UNEVEN = servers(11, 4) | NCCL
CALLS = [(name, algo) for name, kind in COLLECTIVES.items() for algo in names_for(kind) if algo in CHOICES]


def topology_for(algo):
    return ONE_NODE if algo == "nccl-nvls" else UNEVEN


@pytest.mark.parametrize(("collective", "algo"), CALLS)
def test_the_built_in_job_finds_every_element_right(collective, algo):
    root = {"root": 4} if COLLECTIVES[collective].is_rooted else {}
    # An allreduce of this size has three lanes in Simple, and no lane's share divides evenly.
    size = 55 * 2 * 901
    result = fabriclab.run(
        topology_for(algo), collective=collective, algo=algo, size=size, dtype="fp16", workers=0, **root
    )
    assert result.ok and result.algorithms == {collective: [algo]}


@pytest.mark.parametrize("protocol", ["ll", "ll128", "simple"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (7, 5)])
def test_a_program_gets_numpys_results_for_any_shape(protocol, shape):
    def input_of(rank):
        return (np.arange(np.prod(shape, dtype=int)).reshape(shape) + rank).astype(np.int32)

    async def main(xpu):
        x = input_of(xpu.rank)
        results = [
            await xpu.allreduce(x, "max"),
            await xpu.allreduce(x, "avg", algo="nccl-tree"),
            await xpu.allgather(x),
            await xpu.reduce_scatter(np.stack([x] * xpu.size)),
            await xpu.broadcast(x, root=3),
            await xpu.alltoall([np.arange(peer + xpu.rank) for peer in range(xpu.size)]),
        ]
        # A result is the program's own, to write to.
        results[-1][0][:] = 0
        return results

    inputs = np.stack([input_of(rank) for rank in range(4)])
    result = fabriclab.run(servers(4, 2) | NCCL, main, set={"nccl.protocol": protocol}, workers=0)
    for rank, (*whole, parts) in enumerate(returned(result)):
        expected = [inputs.max(axis=0), inputs.sum(axis=0) // 4, inputs, inputs.sum(axis=0), inputs[3]]
        for got, wanted in zip(whole, expected, strict=True):
            np.testing.assert_array_equal(got, np.asarray(wanted, np.int32), strict=True)
        assert [part.tolist() for part in parts[1:]] == [list(range(peer + rank)) for peer in (1, 2, 3)]


def test_a_group_in_any_order_uses_the_library_too():
    async def main(xpu):
        group = await xpu.split(xpu.rank % 2, key=-xpu.rank)
        return await group.allgather(np.array(xpu.rank))

    result = fabriclab.run(servers(8, 4) | NCCL, main, workers=0)
    assert [each.tolist() for each in returned(result)] == [[6, 4, 2, 0], [7, 5, 3, 1]] * 4
    assert result.algorithms["allgather"] == ["nccl-ring-ll"]


@pytest.mark.parametrize("algo", ["nccl-ring-ll", "nccl-tree-simple", "nccl-nvls-tree"])
def test_many_loops_slices_and_segments(algo, monkeypatch):
    plan = "fabriclab.nodes.collectives.nccl.plan"
    monkeypatch.setattr(f"{plan}._SLOT_BYTES", dict.fromkeys(("ll", "simple"), 2**9))
    monkeypatch.setattr(f"{plan}._NVLS_CHUNK", 2**7)
    assert fabriclab.run(servers(6, 3) | NCCL, algo=algo, size=20_004, workers=0).ok


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["nccl-ring-ll128", "nccl-tree-ll", "nccl-nvls-tree"])
def test_loss_and_a_dead_nic_give_one_digest_in_every_placement(algo):
    keys = {"links.loss": 0.03, "scale_up.links.loss": 0.03}
    job = {"algo": algo, "size": "64KiB", "iters": 2, "set": keys, "faults": ["kill=nic1,at=30us"]}
    here, apart = (fabriclab.run(servers(6, 3) | NCCL, workers=workers, **job) for workers in (0, 3))
    assert here.ok and here.counters.retransmitted and here.counters.relayed_bytes
    assert fingerprint(here) == fingerprint(apart)


@pytest.mark.parametrize("fidelity", ["full", "flow"])
@pytest.mark.parametrize("algo", ["nccl-nvls", "nccl-nvls-tree"])
def test_the_hosts_finish_what_dead_engines_leave(algo, fidelity):
    topology = servers(3 if algo == "nccl-nvls" else 6, 3) | NCCL
    job = {"algo": algo, "size": "256KiB", "fidelity": fidelity, "workers": 0}
    healthy = fabriclab.run(topology, **job)
    # The call spends its last microseconds before that in the engines.
    staging_us = 0.5
    struck = fabriclab.run(topology, faults=[f"kill=upsw0,at={healthy.time_us - staging_us - 2}us"], **job)
    assert struck.ok and struck.time_us > healthy.time_us + 5
    assert fidelity == "flow" or struck.counters.host_fallbacks


CHAOS_FABRICS = [
    servers(9, 3, outer="infiniband", inner="nvlink") | NCCL,
    servers(8, 4, outer="rocev2", inner="ualink", spines=0) | NCCL,
    {"profile": "nvlink", **NCCL},
    {"profile": "uec", **NCCL},
]


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    "count", [pytest.param(8, marks=pytest.mark.slow), pytest.param(1600, marks=pytest.mark.soak)]
)
def test_chaos_campaigns_pass(count):
    of_the_library = 0
    for seed, topology in enumerate(CHAOS_FABRICS):
        campaign = plan_campaign(topology, {"seed": seed}, PYTHON)
        for report in map(campaign.run, range(count // len(CHAOS_FABRICS))):
            assert report.violation is None, (seed, report.number)
            of_the_library += "nccl-" in str(report.scenario["job"])
    assert of_the_library >= count // 5


@pytest.mark.parametrize("algo", ["nccl-ring", "nccl-tree", "nccl-nvls-tree", "nccl-pxn", "nccl-nvls"])
@pytest.mark.parametrize("count", [1, pytest.param(250, marks=pytest.mark.soak)])
def test_a_chaos_campaign_of_each_algorithm_passes(algo, count):
    is_in_one_node = algo == "nccl-nvls"
    asked = {"seed": 7, "algo": algo, "ranks": 5 if is_in_one_node else 9}
    campaign = plan_campaign(CHAOS_FABRICS[2 if is_in_one_node else 0], asked, PYTHON)
    assert [report.number for report in map(campaign.run, range(count)) if report.violation] == []


@pytest.mark.parametrize(("algo", "times"), [("ring-simple", 1.5), ("ring-ll", 3), ("nvls", 1)])
def test_the_gauge_and_the_limits_count_the_bytes_that_reach_each_rank(algo, times):
    job = {"size": 2**20, "dtype": "fp32", "op": "sum", "root": 0, "max_bytes": 2**20, "iters": 1}
    program = CollectiveProgram(collective="allreduce", algo=f"nccl-{algo}", **job)
    assert program.received_per_step(4) == 4 * times * 2**20
