"""Jobs at `flow` against the same jobs in frames, on fabrics where no queue builds."""

import pytest

import fabriclab
from fabriclab.flow.fluid import Fluid
from fabriclab.nodes.all_ranks import exchanges, repeats
from fabriclab.nodes.collectives.choice import algorithms_of
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.collectives.phases.catalogue import phases_of
from fabriclab.nodes.collectives.phases.phase import transfers_in
from fabriclab.nodes.workloads import workload_names
from fabriclab.orchestrator.jobs.algorithms import Algorithms
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import servers, write

FOUR = {"shape.xpus": 4}
SMALL_SERVERS = {"shape.xpus": 4, "shape.xpus_per_host": 2}


def both(topology, **options):
    return [fabriclab.run(topology, fidelity=each, workers=0, **options) for each in ("timing", "flow")]


def assert_alike(topology, within=0.05, **options):
    frames, flows = both(topology, **options)
    assert flows.time_us == pytest.approx(frames.time_us, rel=within)
    assert flows["steps_us"] == pytest.approx(frames["steps_us"], rel=2 * within)
    assert flows.algorithms == frames.algorithms
    return frames, flows


@pytest.mark.parametrize("workload", workload_names())
def test_every_workload_takes_the_same_steps(workload):
    # An incast is a queue.
    within = 0.15 if workload == "incast" else 0.05
    frames, flows = assert_alike("nvlink", within=within, set=FOUR, workload=workload, iters=3)
    rows = [[(each.src, each.dst, each.size) for each in result.flows or ()] for result in (frames, flows)]
    assert rows[0] == rows[1]


def test_requests_queue_behind_each_other():
    _, flows = assert_alike("nvlink", set=FOUR, workload="inference", params={"interval": "5us"})
    assert flows["steps_us"][-1] > 3 * flows["steps_us"][0]


def test_buckets_overlap_the_backward_pass_and_share_the_adders():
    options = {"workload": "training", "size": "2MiB", "algo": "switch", "iters": 1}
    keys = {**FOUR, "switch.reduce_efficiency": 0.2}
    assert_alike("plain", set=keys, params={"buckets": 4, "compute": "30us"}, **options)


@pytest.mark.parametrize("algo", ["ring", "tree", "switch"])
def test_a_root_runs_ahead_into_the_next_broadcast(algo):
    assert_alike("infiniband", collective="broadcast", algo=algo, size="256KiB", iters=3)


@pytest.mark.slow
def test_a_rank_that_is_ahead_slows_the_messages_of_earlier_steps(monkeypatch):
    options = {"collective": "broadcast", "algo": "halving-doubling", "size": "2MiB"}
    frames, _ = assert_alike("dgx-h100", **options)
    monkeypatch.setattr(exchanges, "_rough_time", lambda *_: float("inf"))
    assert fabriclab.run("dgx-h100", fidelity="flow", **options).time_us < 0.85 * frames.time_us


@pytest.mark.parametrize("keys", [{"switch.reduce_slots": 4}, {"switch.reduce_efficiency": 0.3}], ids=str)
def test_slots_and_adders_limit_a_reduction(keys):
    options = {"algo": "switch", "size": "512KiB", "dtype": "bf16"}
    _, limited = assert_alike("plain", set=FOUR | keys, **options)
    assert limited.time_us > 1.3 * fabriclab.run("plain", set=FOUR, fidelity="flow", **options).time_us


def test_a_pipeline_of_many_segments():
    assert_alike("dgx-h100", set=SMALL_SERVERS, algo="hierarchical", size="4MiB")


@pytest.mark.slow
@pytest.mark.parametrize("planes", [1, 2])
def test_the_hosts_finish_a_reduction_whose_engine_dies(planes):
    """With one plane of engines none is left, and the next step falls back too."""
    keys = {
        **FOUR,
        "shape.planes": 2,
        "overrides": [{"match": "sw1", "set": {"reduce_slots": 256 * (planes - 1)}}],
    }
    options = {"set": keys, "algo": "switch", "size": "2MiB", "iters": 2}
    assert_alike("plain", within=0.1, faults=["kill=sw0,at=5us"], **options)


@pytest.mark.slow
def test_a_pipeline_goes_on_after_an_engine_dies():
    keys = {"shape.xpus": 8, "shape.xpus_per_host": 4, "library": "none"}
    options = {"set": keys, "algo": "hierarchical", "size": "16MiB"}
    assert_alike("dgx-h100", within=0.15, faults=["kill=upsw0,at=100us"], **options)


def test_steady_state_is_not_solved_again_and_takes_the_same_time(monkeypatch):
    added = []
    monkeypatch.setattr(Fluid, "add", lambda *given, add=Fluid.add: added.append(add(*given)))

    def run():
        added.clear()
        result = fabriclab.run("infiniband", collective="reduce", algo="tree", iters=20, fidelity="flow")
        return result, len(added)

    replayed, few = run()
    monkeypatch.setattr(repeats, "_OUTCOMES_KEPT", 0)
    solved, many = run()
    assert few < many / 3
    assert replayed.time_us == pytest.approx(solved.time_us, rel=0.005)
    assert replayed["counters"]["wire_bytes"] == pytest.approx(solved["counters"]["wire_bytes"], rel=1e-6)


@pytest.mark.parametrize("operation", ["put", "get", "load", "atomic", "send", "push"])
def test_the_benchmarks_between_two_ranks(operation):
    sizes = {} if operation in ("load", "atomic") else {"minbytes": "128KiB", "maxbytes": "128KiB"}
    frames, flows = (
        fabriclab.bench(operation, "infiniband", iters=12, warmup_iters=1, fidelity=each, **sizes).rows[0]
        for each in ("timing", "flow")
    )
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.02)
    assert flows.algbw_GBps == pytest.approx(frames.algbw_GBps, rel=0.05)


def test_flows_that_outlast_a_time_limit_give_their_bytes_so_far(tmp_path):
    rows = "src,dst,size,start\n0,1,1GiB,0\n2,3,64KiB,1us\n3,2,1MiB,1s\n"
    with pytest.warns(UserWarning, match="1 flow had delivered nothing"):
        frames, flows = both("plain", set=FOUR, flows=write(tmp_path, "flows.csv", rows), time_limit="40us")
    assert [each.delivered for each in flows.flows] == pytest.approx(
        [each.delivered for each in frames.flows], rel=0.05
    )
    assert [each.end_us is None for each in flows.flows] == [True, False, True]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_one_rank_and_no_bytes(collective):
    for algo in algorithms_of(COLLECTIVES[collective]):
        options = {"collective": collective, "algo": algo, "fidelity": "flow"}
        assert fabriclab.run(servers(4, 2), ranks=1, **options).ok
        assert fabriclab.run(servers(4, 2), size=0, **options).ok


def test_an_endless_job_that_takes_no_time_fails(monkeypatch, tmp_path):
    monkeypatch.setattr("fabriclab.nodes.all_ranks.group._MOST_STEPS_IN_AN_INSTANT", 50)
    jobs = """
        version: 1
        jobs:
          - {name: pair, xpus: xpu0..1}
          - {name: lone, xpus: xpu2, algo: ring, background: true}
    """
    with pytest.raises(fabriclab.TimeLimit, match="no virtual time"):
        fabriclab.run("plain", job=write(tmp_path, "jobs.yaml", jobs), fidelity="flow")


@pytest.mark.parametrize("topology", [servers(24, 4, spines=2), "hpn"], ids=["two networks", "one"])
@pytest.mark.parametrize("collective", ["allreduce", "allgather", "broadcast", "alltoall"])
def test_the_count_of_flows_is_known_beforehand(collective, topology, monkeypatch):
    counts = []

    def counting(*given):
        counts.append(sum(len(phase.flows.sizes) for phase in transfers_in(phases_of(*given))))
        return []

    monkeypatch.setattr("fabriclab.nodes.all_ranks.calls.phases_of", counting)
    loaded = load_topology(topology)
    algorithms = Algorithms(loaded, range(loaded.wiring.xpus))
    kind = COLLECTIVES[collective]
    for algo in algorithms_of(kind):
        if algo != "switch" or loaded.trees_among(algorithms.members):
            fabriclab.run(topology, collective=collective, algo=algo, fidelity="flow")
            assert counts[-1] / 4 <= algorithms.flow_count(kind, algo, 2**20) <= 4 * counts[-1]
