"""Several jobs at once: their xPUs, their results, their failures, and jobs in the background."""

import asyncio

import numpy as np
import pytest

import fabriclab
from fabriclab.orchestrator.records.folder import load_run
from fabriclab.orchestrator.run.launch import RunOptions
from tests.orchestrator.jobs.support import NOISE, TWO_RACKS, share
from tests.support import EVERY_DEVICE, HOSTILE, cli, cli_json, errors, fingerprint, returned, run, write

UNCHECKED = {"check": False}


async def total(xpu):
    return int((await xpu.allreduce(np.array([xpu.rank + xpu.params["base"]])))[0])


async def stuck(xpu):
    await xpu.recv(1 - xpu.rank)


def test_each_job_has_its_own_xpus_ranks_and_parameters():
    result = share(
        rest={"program": total, "params": {"base": 100}},
        counted={"program": total, "params": {"base": 10}, "xpus": 3},
        named={"program": total, "params": {"base": 0}, "xpus": ["xpu5", 1]},
    )
    assert [job.xpus for job in result.jobs] == [
        ["xpu4", "xpu6", "xpu7"],
        ["xpu0", "xpu2", "xpu3"],
        ["xpu5", "xpu1"],
    ]
    assert returned(result) == [303] * 3 + [33] * 3 + [1] * 2
    assert [(rank.job, rank.rank) for rank in result.ranks[5:]] == [
        ("counted", 2),
        ("named", 0),
        ("named", 1),
    ]


def test_each_job_has_its_own_percentiles():
    async def slower_and_slower(xpu):
        for step in range(1, 101):
            await xpu.compute(f"{step}us")
            xpu.step()

    a, b = share(a={"program": slower_and_slower}, b={"workload": "incast", "size": 64, "iters": 2}).jobs
    assert (a.p50_us, a.p95_us, a.p99_us, a.time_us, len(b.steps_us)) == (50, 95, 99, 5050, 2)


@pytest.mark.parametrize("fabric", [{"shape.planes": 2}, TWO_RACKS])
def test_equal_jobs_do_not_mix_in_the_engines_through_loss_and_a_restart(fabric):
    options = {
        "set": fabric | HOSTILE,
        "faults": [f"restart={'spine0' if fabric is TWO_RACKS else 'sw0'},at=9us"],
    }
    for keys in ({"workload": "moe"}, {"collective": "allreduce"}, {"collective": "allgather"}):
        keys |= {"size": "8KiB", "iters": 3}
        result = share(a=keys | {"xpus": [0, 2, 4]}, b=keys | {"xpus": [5, 3, 1]}, options=options)
        assert result.counters.switch_reductions + result.counters.switch_copies


@pytest.mark.parametrize("workers", [2, pytest.param(EVERY_DEVICE, marks=pytest.mark.soak)])
def test_placement_changes_nothing(workers):
    jobs = {
        "noise": NOISE | {"xpus": [0, 4]},
        "sums": {"size": "16KiB", "iters": 2, "xpus": [1, 5], "reserve": {"priority": 1, "reduce_slots": 2}},
        "stuck": {"program": stuck, "xpus": 2},
    }
    options = UNCHECKED | {"set": TWO_RACKS | {"links.loss": 0.01}}
    here, apart = (share(**jobs, options=options | {"workers": each}) for each in (0, workers))
    assert (fingerprint(here), here.jobs) == (fingerprint(apart), apart.jobs)


def test_a_failure_stops_only_its_own_job():
    async def fails(xpu):
        if xpu.rank:
            raise ValueError("mine")
        while True:
            await xpu.compute("1us")

    jobs = {"good": {"size": "16KiB", "iters": 10, "xpus": 2}, "bad": {"program": fails, "xpus": 2}}
    result = share(**jobs, options=UNCHECKED)
    assert errors(result) == [None, None, "Aborted", "ValueError"]
    assert [(job.ok, len(job.steps_us)) for job in result.jobs] == [(True, 10), (False, 0)]
    assert result.jobs[1].time_us == 1
    with pytest.raises(ValueError, match="on rank 1 of bad"):
        share(**jobs)


def test_a_death_is_named_by_its_rank_and_replaced_from_its_own_job():
    async def elastic(xpu):
        try:
            await xpu.compute("5us")
            await xpu.barrier()
        except fabriclab.PeerUnreachable as error:
            await xpu.shrink(replace=True)
            await xpu.barrier()
            return error.ranks

    keys = {"program": elastic, "xpus": 2, "spares": 1}
    result = share(a=keys, b=keys, options={"faults": ["kill=xpu4,at=1us"]})
    assert [job.xpus for job in result.jobs] == [["xpu0", "xpu1"], ["xpu3", "xpu5"]]
    assert returned(result) == [None, None, [1], None]


def test_the_background_runs_until_the_foreground_ends():
    async def sleeps(xpu):
        await xpu.compute("300us")
        xpu.step()

    result = share(noise=NOISE, sleeper={"program": sleeps, "xpus": 1})
    alone = run(xpus=2, workload="permutation", size="16KiB", iters=len(result.jobs[0].steps_us))
    assert (result.time_us, result.steps_us, result.jobs[0].time_us) == (300, [300], 300)
    assert 296 < alone.time_us < 301


@pytest.mark.slow
def test_the_background_goes_on_during_a_long_transfer():
    slow = {"overrides": [{"match": "nic2-sw0", "set": {"rate": "1Gbps"}}]}
    noise, _ = share(
        noise=NOISE, put={"workload": "incast", "size": "32KiB", "xpus": 2}, options={"set": slow}
    ).jobs
    alone = run(xpus=2, workload="permutation", size="16KiB", iters=len(noise.steps_us))
    assert alone.time_us == pytest.approx(noise.time_us, abs=4)
    assert noise.time_us > 250


def test_the_background_hides_neither_a_deadlock_nor_polling(monkeypatch):
    async def polls(xpu):
        while True:
            await asyncio.sleep(50e-9)

    monkeypatch.setattr("fabriclab.orchestrator.run.livelock.POLLING_BUDGET", 3000)
    for program, error in ((stuck, "Deadlock"), (polls, "TimeLimit")):
        result = share(noise=NOISE, job={"program": program, "xpus": 2}, options=UNCHECKED)
        assert errors(result) == [None, None, error, error]


@pytest.mark.slow
def test_the_background_resumes_when_a_stuck_job_catches_its_error():
    async def survives(xpu):
        with pytest.raises(fabriclab.PeerUnreachable):
            await stuck(xpu)
        await xpu.compute("200us")

    options = {"faults": ["down=nic2-sw0"]}
    noise, job = share(noise=NOISE, job={"program": survives, "xpus": 2}, options=options).jobs
    alone = run(xpus=2, workload="permutation", size="16KiB", iters=len(noise.steps_us))
    assert alone.time_us == pytest.approx(job.time_us, abs=10)


def test_only_the_foreground_sets_off_a_fault_by_its_steps():
    job = {"workload": "training", "size": 64, "xpus": 2, "params": {"compute": "30us"}}
    result = share(noise=NOISE, job=job, options={"faults": ["flap=nic7-sw0,step=1,duration=1us"]})
    assert result.faults[0].fired_us == pytest.approx(result.steps_us[0] + 1)


@pytest.mark.filterwarnings("ignore:nothing of the background job")
def test_a_run_folder_replays(tmp_path):
    flows = write(tmp_path, "flows.csv", "src,dst,size\n0,1,5000")
    result = share(
        mine={
            "program": total,
            "params": {"base": np.int8(3)},
            "xpus": [7, 3],
            "reserve": {"bandwidth": "1Gbps"},
        },
        moe={"workload": "moe", "size": 600, "params": {"hidden": 64}, "xpus": 2, "background": True},
        puts={"flows": flows, "xpus": 2, "spares": 1},
        options={"out": tmp_path / "run", "set": TWO_RACKS},
    )
    replayed = load_run(tmp_path / "run", RunOptions(workers=0), str).run.execute().result
    assert (replayed.digest, replayed.jobs, replayed.flows[0].job) == (result.digest, result.jobs, "puts")


def test_a_drill_holds_each_job_to_its_own_bounds(tmp_path):
    write(
        tmp_path,
        "two.yaml",
        "\ufeffJobs:\r\n- {name: A, size: 64}\r\n- {name: b, workload: Training, size: 64}",
    )
    expect = "{a: {p99: {max: 5us}, ok: true}, b: {p99: {max: 5us}}}"
    drill = write(tmp_path, "drill.yaml", f"topology: plain\njob: two.yaml\nexpect: {{jobs: {expect}}}")
    checks = cli_json("drill", drill, "--workers=0")["drills"][0]["checks"]
    assert [check["name"] for check in checks if not check["ok"]] == ["b p99"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", r":1: the file is empty; start from 'jobs:"),
        ("version: 2\njobs: []", r":1: version: this fabriclab reads version 1"),
        ("jobs:", r":1: jobs: list 1 to"),
        ("jobs:\n- {size: 4}", r":2: jobs\[0\].name: is missing"),
        ("jobs:\n- {name: a}\n- {name: A}", r":3: jobs\[1\].name: an earlier job"),
        ("jobs:\n- {name: a, background: true}", r":1: jobs: all are in the background"),
        ("jobs:\n- {name: a, iters: 0}", r":2: jobs\[0\].iters: 0 never ends"),
        (
            "jobs:\n- {name: a, xpus: 6}\n- {name: b, xpus: 3}",
            r":3: jobs\[1\].xpus: .*2 free beside those of 'a'",
        ),
        ("jobs:\n- {name: a, xpus: xpu0..3}\n- {name: b, xpus: [3]}", r":3: .*xpu3 is not free: 'a' has it"),
        ("jobs:\n- {name: a, xpus: sw0}", r":2: jobs\[0\].xpus: sw0 is no xPU"),
        ("jobs:\n- {name: a, xpus: []}", r":2: jobs\[0\].xpus: leaves no xPU"),
        ("jobs:\n- {name: a, bandwidth: 1Gbps}", r":2: .*it belongs under 'reserve'"),
        ("jobs:\n- name: a\n  workload: moe\n  params: {x: 1}", r":4: jobs\[0\].params: .* no parameter 'x'"),
        ("jobs:\n- {name: a, program: no.py}", r":2: jobs\[0\].program: there is no file"),
    ],
)
def test_bad_files(lines, words, tmp_path):
    with pytest.raises(fabriclab.ConfigError, match="jobs.yaml" + words):
        run(job=write(tmp_path, "jobs.yaml", lines))


def test_a_refusal_on_the_command_line(tmp_path):
    jobs = write(tmp_path, "jobs.yaml", "jobs:\n- name: a\n  reserve: {reduce_slots: 300}")
    done = cli("run", "plain", "--job", jobs)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "jobs.yaml:3: jobs[0].reserve.reduce_slots: 'a' asks for 300, and sw0 has 256" in done.stderr


def test_no_job_gets_a_quarantined_xpu():
    options = {
        "set": {
            "devices": [{"match": "nic7", "firmware": "1"}],
            "compatibility": [{"firmware": "<2", "action": "quarantine"}],
        }
    }
    with pytest.raises(fabriclab.ConfigError, match=r"^xpu7 is not admitted"):
        run(**options)
    with pytest.raises(fabriclab.ConfigError, match="job 'b': xpu7 is not admitted"):
        share(a={}, b={}, options=options)
