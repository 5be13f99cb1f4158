"""Jobs and live faults on a cluster that stays up."""

import json
import os
import time

import psutil
import pytest

import fabriclab
from tests.cluster.driving import SHAPE, SHAPE_FLAGS, eventually, is_gone
from tests.support import ROOT, cli, cli_json, fingerprint, write


def alone(**job):
    return fabriclab.run("upn512", set=SHAPE | job.pop("set", {}), check=False, **job)


def test_each_job_is_the_run_that_it_would_be_alone_whatever_came_before(cluster):
    jobs = [
        {"size": "64KiB", "seed": 3, "set": {"links.loss": 0.05}},
        {"size": "64KiB", "iters": 9, "faults": ["kill=xpu1,step=1", "degrade=nic0-sw0,loss=1"]},
        {"size": "1MiB", "time_limit": "5us"},
        {"program": ROOT / "examples/counter.py", "ranks": 2},
        {"flows": write(cluster.folder.parent, "f.csv", "src,dst,size\n0,2,9K")},
        {"size": "64KiB", "seed": 3, "set": {"links.loss": 0.05}},
    ]
    pids = cluster.devices()
    for job in jobs:
        flags = [
            f"--{key.replace('_', '-')}={value}" for key, value in job.items() if key not in ("set", "faults")
        ]
        flags += [f"--set={key}={value}" for key, value in job.get("set", {}).items()]
        got = cluster.json("submit", *flags, *(f"--fault={each}" for each in job.get("faults", ())))
        assert fingerprint(got) == fingerprint(alone(**job)), job
    assert [name for name, now in cluster.devices().items() if now != pids[name]] == ["xpu1"]


def test_jobs_wait_their_turn_and_can_be_cancelled(cluster):
    first = cluster.endless_job()
    second, third = (cluster.json("submit", "--size=8", "--detach")["job"] for _ in range(2))
    status = cluster.json("status")
    assert [job["state"] for job in status["jobs"][-3:]] == ["running", "queued", "queued"]
    assert status["virtual_us_per_s"] > 0 and status["counters"]["frame_hops"] > 0
    cluster.do("cancel", second)
    assert f"job {first} cancelled" in cluster.do("cancel")
    eventually(
        lambda: cluster.json("status")["state"] == "idle" and cluster.logged("done")[-1]["job"] == third
    )
    jobs = cluster.json("status")["jobs"][-3:]
    assert [job["state"] for job in jobs] == ["cancelled", "cancelled", "done"] and jobs[0]["end_us"] == jobs[
        2
    ]["start_us"]
    assert cluster.call("cancel", third).status == 2


def test_a_live_kill_is_real_holds_through_later_jobs_and_is_undone_by_restart(cluster):
    switch, healthy = psutil.Process(cluster.devices()["sw0"]["pid"]), cluster.json("submit")["time_us"]
    cluster.do("fault", "kill=sw0")
    assert is_gone(switch) and cluster.devices()["sw0"]["state"] == "dead"
    for _ in range(2):
        assert cluster.json("submit")["digest"] == alone(faults=["kill=sw0,standing=true"]).digest
    cluster.do("fault", "restart=sw0")
    assert (
        cluster.devices()["sw0"]["pid"] not in (None, switch.pid)
        and cluster.json("submit")["time_us"] == healthy
    )


def test_up_mends_part_of_what_a_live_fault_cut(cluster):
    cluster.do("fault", "down=nic*-sw0")
    cluster.do("fault", "up=nic0..1-sw0")
    assert [link["name"] for link in cluster.json("status")["links"] if link["state"] != "up"] == ["nic2-sw0"]
    assert cluster.json("submit")["digest"] == alone(faults=["down=nic2-sw0,standing=true"]).digest


def test_a_fault_with_a_time_waits_for_the_next_job_and_one_that_is_over_leaves_nothing(cluster):
    cluster.do("fault", "flap=nic0-sw0,duration=1s")
    cluster.do("fault", "flap=nic1-sw0,at=2us,duration=3us")
    assert cluster.json("submit")["faults"] == [{"flap": "nic1-sw0", "fired_us": 2}]
    assert cluster.json("submit")["faults"] == []


def test_a_fault_can_last_a_wall_time(cluster):
    cluster.endless_job()
    began = time.monotonic()
    cluster.do("fault", "flap=nic0-sw1", "--wall=1s")
    eventually(lambda: cluster.logged("mended nic0-sw1 is up"))
    assert time.monotonic() - began > 1 and cluster.logged("detected nic0-sw1 is down")


def test_export_gives_a_drill_with_the_same_digest(cluster, tmp_path):
    write(tmp_path, "helper.py", "STEPS = 400")
    source = "import helper\nasync def main(xpu):\n    for _ in range(helper.STEPS):\n"
    program = write(
        tmp_path, "p.py", source + "        await xpu.allreduce([1.5] * 3000)\n        xpu.step()"
    )
    cluster.do("fault", "degrade=nic2-sw1,loss=1%")
    job = cluster.json("submit", "--program", program, "--detach", "--seed=4")["job"]
    cluster.wait_for_steps()
    cluster.do("fault", "degrade=nic1-sw1,rate=1Gbps", "--wall=50ms")
    cluster.do("fault", "flap=nic0-sw0,duration=2us,every=9us", "--wall=200ms")
    psutil.Process(cluster.devices()["sw0"]["pid"]).kill()
    eventually(
        lambda: cluster.logged("detected sw0 is dead")[-1:] and cluster.devices()["sw0"]["state"] == "dead"
    )
    cluster.do("fault", "restart=sw0")
    eventually(lambda: cluster.json("status")["state"] == "idle")
    ended = cluster.json("status")["jobs"][-1]
    cluster.do("export", job, "--out", tmp_path / "out/drill.yaml")
    program.unlink()
    (drill,) = cli_json("drill", tmp_path / "out/drill.yaml", "--workers=0")["drills"]
    assert (
        drill["ok"] and drill["result"]["digest"] == ended["digest"] and len(drill["result"]["faults"]) == 5
    )
    assert cluster.call("export", "--out", tmp_path / "out/drill.yaml").status == 2


def test_an_endless_job_is_exported_with_the_steps_that_it_had(cluster, tmp_path):
    cluster.endless_job()
    cluster.do("fault", "kill=sw1")
    cluster.wait_for_steps()
    cluster.do("cancel")
    (drill,) = cli_json("drill", write(tmp_path, "d.yaml", cluster.do("export")), "--workers=0")["drills"]
    start, injected = cluster.logged("started")[-1]["time_us"], cluster.logged("injected")[-1]["time_us"]
    assert drill["ok"] and drill["result"]["faults"] == [
        {"kill": "sw1", "fired_us": pytest.approx(injected - start)}
    ]


def test_a_drill_runs_on_the_clusters_fabric_and_out_keeps_the_run(cluster, tmp_path):
    assert "passed" in cluster.do("submit", "dead-plane", "--out", tmp_path / "run")
    assert cli("replay", tmp_path / "run").returncode == 0
    impossible = write(tmp_path, "d.yaml", "topology: upn512\njob: {size: 8}\nexpect: {time: {max: 1ns}}")
    assert (
        cluster.call("submit", impossible).status == 1
        and cluster.json("status")["jobs"][-1]["state"] == "failed"
    )


def test_what_programs_print_reaches_the_client_and_a_crash_does_not_outlast_its_job(cluster, tmp_path):
    talker = write(tmp_path, "talker.py", "async def main(xpu):\n    print('I am', xpu.rank)")
    assert cluster.do("submit", "--program", talker).startswith("I am 0\nI am 1\n") and cluster.logged(
        "rank 2: I am 2"
    )
    crasher = write(tmp_path, "crasher.py", "import os\nasync def main(xpu):\n    os._exit(3)")
    assert cluster.call("submit", "--program", crasher).status == 1 and cluster.json("submit")["ok"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit --set shape.xpus=4", "cannot change the cluster's devices"),
        ("submit --iters 0 --out x", "--out: needs a job"),
        ("fault kill=sw9", "matches no device"),
        ("fault", "give either"),
        ("fault drop=nic0->sw0,nth=99999999999999999999999", "is too large"),
        ("fault kill=\udcff", ""),
        ("fault degrade=nic0-sw0,rate=1Tbps", "cannot make a link faster"),
        ("fault pause=sw0,duration=1us --wall 1s", "--wall: is for"),
        ("fault kill=sw0 --wall 5", "has no unit"),
        ("export 99999", "there is no job 99999"),
        ("up upn512", "is already up"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cluster, words, message):
    before = cluster.json("status")
    done = cluster.call(*words.split())
    assert done.status == 2 and message in done.error and cluster.json("status") == before


def test_a_stopped_worker_stalls_the_clock_is_named_and_in_the_end_counts_as_dead(bring_up):
    cluster = bring_up("--stall-limit=3s")
    cluster.endless_job()
    psutil.Process(cluster.devices()["sw1"]["pid"]).suspend()
    stalled = eventually(lambda: (status := cluster.json("status"))["waiting_for"] == ["sw1"] and status)
    assert cluster.json("status")["time_us"] == stalled["time_us"]
    eventually(lambda: cluster.logged("sw1 has done nothing for 3 s"))
    cluster.wait_for_steps()


def test_a_program_that_spins_fails_alone(bring_up, tmp_path):
    cluster = bring_up("--stall-limit=1s", "--workers=2")
    result = cluster.json(
        "submit", "--program", write(tmp_path, "p.py", "async def main(xpu):\n    while xpu.rank == 1: pass")
    )
    assert result["ranks"][1]["error"]["type"] == "TimeLimit" and cluster.json("submit")["ok"]


@pytest.mark.parametrize("workers", ["0", "99"])
def test_a_killed_orchestrator_is_reported_and_up_works_again(tmp_path, workers):
    def call(*words):
        return cli(*words, "--cluster=mine", env=os.environ | {"FABRICLAB_HOME": str(tmp_path)})

    def up():
        started = call("up", "upn512", *SHAPE_FLAGS, "--detach", "--json", "--workers", workers)
        orchestrator = psutil.Process(json.loads(started.stdout)["pid"])
        return [orchestrator, *orchestrator.children(recursive=True)]

    processes = up()
    processes[0].kill()
    eventually(lambda: all(map(is_gone, processes)))
    status = call("status")
    assert status.returncode == 1 and f"(pid {processes[0].pid}) is dead" in status.stdout
    processes = up()
    try:
        assert call("submit", "--size=8").returncode == 0
    finally:
        assert call("down").returncode == 0
    eventually(lambda: all(map(is_gone, processes)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.soak
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("agents", [None, 8])
def test_memory_and_open_files_stay_flat_and_an_idle_cluster_rests(bring_up, agents):
    cluster, faults = bring_up(agents=agents), ["kill=sw0", "restart=sw0", "down=nic1-sw1", "up=nic1-sw1"]

    def usage_after(jobs):
        for job in range(jobs):
            if job % 10 == 0:
                cluster.do("fault", faults[job // 10 % 4])
            cluster.do("submit", "--size=16KiB", "--seed", job)
        time.sleep(2)
        return [
            sum(map(measure, cluster.processes()))
            for measure in (lambda p: p.memory_info().rss, psutil.Process.num_fds)
        ]

    def processor_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in cluster.processes())

    (memory, files), (later_memory, later_files) = usage_after(200), usage_after(1000)
    busy = processor_seconds()
    time.sleep(10)
    idle = (processor_seconds() - busy) / 10
    print(f"memory {memory:,} -> {later_memory:,}; files {files} -> {later_files}; idle {idle:.2%} of a core")
    assert later_memory < 1.03 * memory and later_files <= files + 2 and idle < 0.01


def test_open_files_stay_flat_over_a_few_jobs_and_restarts(cluster):
    def files_after(rounds):
        for _ in range(rounds):
            cluster.do("fault", "restart=sw0")
            cluster.do("submit", "--size=16KiB")
        return sum(process.num_fds() for process in cluster.processes())

    files = files_after(2)
    files_after(10)
    eventually(lambda: files_after(0) <= files + 2)
