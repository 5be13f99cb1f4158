"""A trace with faults, placements, job files, run folders and clusters."""

import shutil

import pytest
from msgspec.structs import replace

import fabriclab
from fabriclab.api.listener import Listener
from fabriclab.api.running import plan_run
from fabriclab.nodes.all_ranks.subgroups import Groups
from fabriclab.nodes.traces import known_calls, with_data
from fabriclab.orchestrator.cluster.authorization import checked_jobs
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.orchestrator.cluster.driving import LocalCluster
from tests.support import cli, fingerprint, servers, write
from tests.traces.files import (
    ALLREDUCE,
    COMPUTE,
    alone,
    call,
    chakra,
    layer,
    node,
    recv,
    replayed,
    send,
    text,
)
from tests.traces.test_text import CALL, EXAMPLE, SIMAI, SIZE


def pipeline(folder):
    return chakra(
        folder, [send(0, 1, 4096), call(1, ALLREDUCE, 64)], [recv(0, 0, 4096), call(1, ALLREDUCE, 64)]
    )


@pytest.fixture
def solved(monkeypatch):
    """The collectives that were solved as flows, and not replayed."""
    calls = []
    solve = Groups.collective
    monkeypatch.setattr(Groups, "collective", lambda *given, **more: calls.append(1) or solve(*given, **more))
    return calls


def test_like_calls_are_solved_once_and_come_out_the_same(tmp_path, solved, monkeypatch):
    path = text(tmp_path, SIMAI.format(2, 2, 1, 8), *[layer(f"900 {CALL}", f"0 ALLTOALL_EP {SIZE}")] * 6)
    options = {
        "trace": path,
        "fidelity": "flow",
        "set": {"overrides": [{"match": "nic1-*", "set": {"rate": "100G"}}]},
    }
    reused = fabriclab.run(servers(8, 2), **options)
    assert len(solved) <= 4
    solved.clear()
    monkeypatch.setattr(known_calls, "_MOST_KEPT", 0)
    afresh = fabriclab.run(servers(8, 2), **options)
    assert len(solved) == 12
    assert reused.time_us == pytest.approx(afresh.time_us, 0.02)
    assert reused.counters.wire_bytes == pytest.approx(afresh.counters.wire_bytes, 0.001)


def test_a_fault_slows_the_calls_that_would_have_been_replayed(tmp_path):
    path = text(tmp_path, "MODEL", *[layer(f"0 {CALL}")] * 10)
    fast = alone("allreduce", SIZE, algo="ring")
    fault = {"degrade": "nic0-sw0", "set": {"rate": "100Gbps"}}
    slow = alone("allreduce", SIZE, algo="ring", faults=[fault | {"at": "0us"}])
    result = replayed(path, algo="ring", faults=[fault | {"at": f"{4 * fast}us"}])
    assert slow > 2 * fast and result.time_us == pytest.approx(4 * fast + 6 * slow, 0.03)


@pytest.mark.parametrize("fidelity", ["full", "flow"])
def test_a_dead_rank_is_a_typed_error(tmp_path, fidelity):
    with pytest.raises(fabriclab.PeerUnreachable):
        replayed(pipeline(tmp_path), 2, fidelity, faults=[{"kill": "xpu0", "at": "100ns"}])


def test_wrong_data_is_noticed(tmp_path, monkeypatch):
    with pytest.raises(fabriclab.WrongResult, match=r"of line \d \('\w+'\) in pass 0"):
        replayed(EXAMPLE, 8, "full", params={"size_scale": 1 / 64}, faults=[{"miscompute": "sw0"}])
    payload = with_data.WithData._payload
    monkeypatch.setattr(with_data.WithData, "_payload", lambda self, op, _: payload(self, op, self._xpu.rank))
    with pytest.raises(fabriclab.WrongResult, match="rank 1's result of node 0"):
        replayed(pipeline(tmp_path), 2, "full")


def test_a_run_folder_replays_without_the_files(tmp_path):
    (tmp_path / "files").mkdir()
    prefix = pipeline(tmp_path / "files")
    text(tmp_path, "MODEL", layer(f"10 {CALL}")).rename(tmp_path / "files/<b>.txt")
    jobs = f"""
        jobs:
          - {{name: a, trace: files/{prefix.name}, xpus: 3}}
          - {{name: b, trace: files/<b>.txt, params: {{size_scale: 1/64}}}}
    """
    runs = {
        "one": {"trace": prefix, "params": {"size_scale": 2}},
        "two": {"job": write(tmp_path, "jobs.yaml", jobs)},
    }
    for name, options in runs.items():
        assert fabriclab.run("plain", workers=0, out=tmp_path / name, **options).ok
    shutil.rmtree(tmp_path / "files")
    for name in runs:
        assert fabriclab.replay(tmp_path / name, workers=0).ok
    assert "<b>.txt" not in fabriclab.report(tmp_path / "two").page.read_text()
    stored = tmp_path / "one/trace.json"
    stored.write_text(
        stored.read_text().replace(
            '"communicators":[{"name":"all","groups":[[0,1', '"communicators":[{"name":"all","groups":[[0,9'
        )
    )
    with pytest.raises(fabriclab.ConfigError, match=r"trace\.json: the trace is damaged"):
        fabriclab.replay(tmp_path / "one")


def test_a_pass_that_takes_no_time_cannot_repeat_without_end(tmp_path):
    idle = {"name": "idle", "trace": text(tmp_path, "MODEL", layer()), "background": True}
    with pytest.raises(fabriclab.ConfigError, match=r"iters: a pass of workload\.txt takes rank 0 no time"):
        fabriclab.run("plain", job={"jobs": [idle, {"name": "other"}]})
    busy = idle | {"trace": text(tmp_path, "MODEL", layer("100 ALLREDUCE 64"))}
    assert (
        len(
            fabriclab.run("plain", job={"jobs": [busy, {"name": "other", "size": "256KiB"}]}, workers=0)
            .jobs[0]
            .steps_us
        )
        > 1
    )


def test_a_rank_that_only_sends_stays_within_two_passes(tmp_path):
    prefix = chakra(tmp_path, [send(0, 1, 64)], [recv(0, 0, 64), node(1, COMPUTE, [0], us=100)])
    result = replayed(prefix, 2, "full", iters=10)
    sender, receiver = (rank.time_us for rank in result.ranks)
    # The sender's last pass starts when the receiver has ended its eighth.
    assert 800 < sender < 850 and 1000 < receiver < 1050


@pytest.mark.slow
def test_a_trace_that_is_too_large_is_told_how_to_fit(tmp_path):
    with pytest.raises(fabriclab.ConfigError, match=r'size_scale.*try fidelity="flow"$'):
        replayed(text(tmp_path, "MODEL", layer(f"0 ALLREDUCE {2**40}")), fidelity="full")
    # Each of these calls fits in memory.
    with pytest.raises(fabriclab.ConfigError, match=r'would take hours; use fidelity="flow"'):
        replayed(text(tmp_path, "MODEL", *[layer(f"0 ALLREDUCE {2**26}")] * 1100), fidelity="full")


def test_a_long_trace_is_announced_before_it_runs(tmp_path):
    class Remarks(list, Listener):
        on_remark = list.append

    remarks = Remarks()
    path = text(tmp_path, "MODEL", *[layer(f"0 {CALL}")] * 100)
    for fidelity in ("full", "flow"):
        plan_run("plain", {"trace": path, "fidelity": fidelity}, remarks, usual_workers=0)
    assert len(remarks) == 1 and "may take minutes" in remarks[0] and 'fidelity="flow"' in remarks[0]


def test_a_cluster_checks_the_graphs_that_it_is_sent(tmp_path):
    topology = load_topology("plain")
    job_set = build_job_set({"trace": pipeline(tmp_path)}, topology, str)
    assert checked_jobs(job_set, topology) == job_set
    trace = job_set.lone_program.trace
    sender, receiver = trace.graphs
    for graph, words in ((sender[1:], "no send for it"), ([replace(sender[0], after=(0,))], "damaged")):
        forged = replace(trace, graphs=[graph, receiver])
        with pytest.raises(fabriclab.ConfigError, match=words):
            checked_jobs(
                job_set.with_programs(lambda program, forged=forged: replace(program, trace=forged)), topology
            )


@pytest.mark.slow
def test_every_placement_and_a_cluster_give_the_same_run(tmp_path):
    options = {"trace": EXAMPLE, "params": {"size_scale": 1 / 8}, "set": {"links.loss": 0.02}}
    assert len({str(fingerprint(fabriclab.run("plain", workers=count, **options))) for count in (0, 3)}) == 1
    with LocalCluster(tmp_path / "cluster").up("--workers=1") as cluster:
        (job,) = cluster.json("submit", "--trace", pipeline(tmp_path))["jobs"]
        assert job["ok"] and job["trace"]["collectives"][2]["bytes"] == 4096
        assert "send: 1 call, 4,096 bytes" in cluster.call("submit", "--trace", tmp_path / "job").out


@pytest.mark.slow
def test_drills_and_comparisons_take_a_trace(tmp_path):
    pipeline(tmp_path)
    drill = """
        topology: plain
        job: {trace: job, iters: 20}
        faults: [{flap: nic0-sw0, at: 2us, duration: 5us}]
        expect: {same_results: true}
    """
    assert cli("drill", write(tmp_path, "drill.yaml", drill), "--workers=0").returncode == 0
    rows = fabriclab.compare(
        ["plain"], trace=EXAMPLE, fidelity="flow", sweep={"links.rate": ["100G", "400G"]}
    ).rows
    assert rows[0].time_us > rows[1].time_us > 150
