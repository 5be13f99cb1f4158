"""The built-in workloads: their traffic, their times, their checks and their refusals."""

import numpy as np
import pytest

import fabriclab
from fabriclab.model.job_options import JobOptions
from fabriclab.nodes.checking.moe import routes_for
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import HOSTILE, ROOT, run, write

WORKLOADS = ["moe", "training", "inference", "incast", "permutation"]
# Of a full frame on the plain topology's cables.
FRAME_US = (4096 + 64) * 8 / 400e3


@pytest.mark.parametrize("workload", WORKLOADS)
def test_any_number_of_ranks_through_a_hostile_fabric(workload):
    for xpus in (1, 2, 5):
        result = run(xpus=xpus, workload=workload, size="8KiB", iters=2, set=HOSTILE)
        assert len(result.steps_us) == 2
    assert result.counters.retransmitted


@pytest.mark.parametrize("workload", WORKLOADS[:3])
def test_a_wrong_sum_is_caught(workload):
    with pytest.raises(fabriclab.WrongResult):
        # Late enough that a MoE layer's dispatch is over.
        run(xpus=3, workload=workload, faults=["miscompute=sw0,at=4us"])


@pytest.mark.parametrize("workload", WORKLOADS[3:])
def test_a_wrong_byte_is_caught(workload, monkeypatch):
    put = fabriclab.Window.put

    async def spoiling(self, peer, index, x, signal):
        await put(self, peer, index, x ^ (np.arange(len(x)) == 77), signal)

    monkeypatch.setattr(fabriclab.Window, "put", spoiling)
    with pytest.raises(fabriclab.WrongResult, match="1 of 4096 elements: element 77"):
        run(xpus=3, workload=workload, size=4096)


def test_a_wrong_dispatch_is_caught(tmp_path):
    text = """
        async def dispatch(group, tokens, experts, num_experts, state):
            return await group.dispatch(tokens[::-1], experts, num_experts, "direct")

        async def combine(group, outputs, got, weights, state):
            return await group.combine(outputs, got, weights, "direct")
    """
    with pytest.raises(fabriclab.WrongResult, match="dispatch in step 0"):
        run(xpus=3, workload="moe", algo=write(tmp_path, "mine.py", text))


@pytest.mark.parametrize("workload", ["training", "inference"])
def test_an_algorithm_of_ones_own(workload):
    result = run(xpus=3, workload=workload, size="16KiB", iters=2, algo=ROOT / "examples/one_shot.py")
    assert result.algorithms == {"allreduce": ["one_shot.py"]}


@pytest.mark.parametrize("skew", [0, 1.5])
def test_experts_are_drawn_by_zipfs_law_without_replacement(skew):
    routes, first = routes_for(0, 0, 40_000, 6, 2, skew), np.arange(1, 7) ** -float(skew)
    first /= first.sum()
    second = first * ((first / (1 - first)).sum() - first / (1 - first))
    popular_first = np.argsort(-np.bincount(routes[:, 0]))
    for column, chances in zip(routes.T, (first, second), strict=True):
        assert np.bincount(column)[popular_first] / 40_000 == pytest.approx(chances, abs=0.01)
    assert (np.sort(routes_for(0, 0, 100, 6, 6, 10.0)) == np.arange(6)).all()


def test_the_busiest_experts_set_the_time_of_a_layer():
    params = {"tokens": 32, "hidden": 8, "experts": 4, "top_k": 1, "skew": 2, "compute": "100us"}
    busiest = np.bincount(routes_for(0, 0, 4 * 32, 4, 1, 2.0)[:, 0]).max()
    assert run(xpus=4, workload="moe", params=params).time_us == pytest.approx(100 * busiest, abs=20)


def test_buckets_hide_all_but_the_last_allreduce():
    alone = run(xpus=2, size="64KiB").time_us
    result = run(xpus=2, workload="training", size="256KiB", params={"buckets": 4, "compute": "60us"})
    assert result.steps_us == pytest.approx([60 + alone] * 3, rel=0.001)


def test_a_request_waits_for_those_before_it():
    params = {"interval": 0, "layers": 3, "compute": "6us"}
    service = 6 + 3 * run(xpus=2, size="8KiB", dtype="bf16").time_us
    result = run(xpus=2, workload="inference", iters=4, params=params)
    assert result.steps_us == pytest.approx(service * np.arange(1, 5), rel=0.001)


def test_requests_arrive_at_their_mean_interval():
    result = run(xpus=1, workload="inference", size=2, iters=400, params={"interval": "1ms", "layers": 1})
    assert result.time_us == pytest.approx(400_000, rel=3 / 400**0.5)


def test_an_incast_shares_one_cable_and_a_permutation_none():
    incast = run(xpus=6, workload="incast", root=4, params={"senders": 3})
    assert [(flow.src, flow.dst) for flow in incast.flows] == [(0, 4), (1, 4), (5, 4)]
    assert incast.time_us == pytest.approx(3 * 64 * FRAME_US, abs=2.5)
    permutation = run(xpus=6, workload="permutation")
    assert sorted(flow.dst for flow in permutation.flows if flow.dst != flow.src) == list(range(6))
    assert permutation.time_us == pytest.approx(64 * FRAME_US, abs=2.5)


def test_payloads():
    def payload(workload, **params):
        request = JobOptions(workload=workload, size="64KiB", params=params)
        job = build_job_set(request, load_topology("plain"), str).lone_job
        return job.program.payload_per_rank(job.ranks) / 2**16

    assert (payload("moe", top_k=3), payload("inference", layers=5)) == (6, 5)
    assert (payload("training"), payload("incast"), payload("permutation")) == (1, 7 / 8, 1)


@pytest.mark.parametrize(
    ("workload", "options", "words"),
    [
        ("traning", {}, "did you mean 'training'"),
        ("moe", {"params": {"topk": 2}}, "no parameter 'topk'; did you mean 'top_k'"),
        ("moe", {"params": {"top_k": 5, "experts": 4}}, "more than the 4 experts"),
        ("moe", {"params": {"tokens": 0}}, "params: tokens: expected a whole number"),
        ("moe", {"params": {"skew": float("nan")}}, "skew: expected a number"),
        ("moe", {"params": {"tokens": 2}, "size": "1MiB"}, "leave one out"),
        ("moe", {"params": {"tokens": 2**24, "hidden": 2**24}}, "of memory"),
        ("moe", {"params": {"size": 3}}, "give size as an option"),
        ("moe", {"dtype": "int8"}, "floats"),
        ("moe", {"algo": "ring"}, "'ring' has no dispatch"),
        ("moe", {"collective": "allreduce"}, "different jobs"),
        ("inference", {"params": {"target": 5}}, "has no unit"),
        ("training", {"size": 7}, "whole number of fp32"),
        ("training", {"iters": 0}, "only for submit"),
        ("incast", {"dtype": "fp32"}, "does not apply"),
        ("incast", {"params": {"senders": 8}}, "from 1 to 7"),
        ("permutation", {"algo": "ring"}, "no collective"),
    ],
)
def test_refusals(workload, options, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        run(workload=workload, **options)


@pytest.mark.soak
@pytest.mark.timeout(3000)
def test_a_moe_layer_on_512_ranks():
    assert run(xpus=512, workload="moe", params={"tokens": 16, "hidden": 1024, "top_k": 8}).ok
