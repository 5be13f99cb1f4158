"""Jobs and live faults on a cluster that stays up."""

import json
import os
import threading
import time

import psutil
import pytest

import fabriclab
from tests.orchestrator.cluster.driving import SHAPE, SHAPE_FLAGS, eventually, is_gone
from tests.support import ROOT, cli, fingerprint, write

WRITER = """
import sys

async def main(xpu):
    sys.stdout.buffer.write(b"b%d" % xpu.rank)
    print(f"e{xpu.rank}", file=sys.stderr)
"""
ENDLESS_THE_SECOND_TIME = """
from pathlib import Path

async def main(xpu):
    mark = Path(xpu.params["mark"])
    while await xpu.allreduce(int(mark.exists())):
        xpu.step()
    mark.touch()
"""


def alone(**job):
    return fabriclab.run("plain", set=SHAPE | job.pop("set", {}), check=False, **job)


@pytest.mark.slow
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
    # One was killed, and both ran a user's program.
    assert [name for name, now in cluster.devices().items() if now != pids[name]] == ["xpu0", "xpu1"]


def test_jobs_wait_their_turn_and_can_be_cancelled(cluster):
    first = cluster.endless_job()
    second, third = (cluster.json("submit", "--size=8", "--detach")["job"] for _ in range(2))
    status = cluster.json("status")
    assert [job["state"] for job in status["jobs"][-3:]] == ["running", "queued", "queued"]
    # The pace and the counters are sampled a few times a second, so a young job may not show in them yet.
    eventually(lambda: cluster.json("status")["virtual_us_per_s"] > 0)
    eventually(lambda: cluster.json("status")["counters"]["frame_hops"] > 0)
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


@pytest.mark.slow
def test_a_live_kill_is_real_holds_through_later_jobs_and_is_undone_by_restart(cluster):
    switch = psutil.Process(cluster.devices()["sw0"]["pid"])
    healthy = cluster.json("submit")["time_us"]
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


@pytest.mark.slow
def test_a_fault_with_a_time_waits_for_the_next_job_and_one_that_is_over_leaves_nothing(cluster):
    cluster.do("fault", "flap=nic0-sw0,duration=1s")
    cluster.do("fault", "flap=nic1-sw0,at=2us,duration=3us")
    assert cluster.json("submit")["faults"] == [{"flap": "nic1-sw0", "fired_us": 2}]
    assert cluster.json("submit")["faults"] == []


@pytest.mark.slow
def test_a_fault_can_last_a_wall_time(cluster):
    cluster.endless_job()
    began = time.monotonic()
    cluster.do("fault", "flap=nic0-sw1", "--wall=1s")
    eventually(lambda: cluster.logged("mended nic0-sw1 is up"))
    assert time.monotonic() - began > 1 and cluster.logged("detected nic0-sw1 is down")


@pytest.mark.slow
def test_a_drill_runs_on_the_clusters_fabric_and_out_keeps_the_run(cluster, tmp_path):
    assert "passed" in cluster.do("submit", "dead-plane", "--out", tmp_path / "run")
    assert cli("replay", tmp_path / "run").returncode == 0
    impossible = write(tmp_path, "d.yaml", "topology: plain\njob: {size: 8}\nexpect: {time: {max: 1ns}}")
    assert cluster.call("submit", impossible).status == 1
    failed = cluster.json("status")["jobs"][-1]
    assert failed["state"] == "failed" and "wanted at most 1 ns" in failed["error"]["message"]


@pytest.mark.slow
def test_what_programs_print_reaches_the_client_and_a_crash_does_not_outlast_its_job(cluster, tmp_path):
    talker = write(tmp_path, "talker.py", "async def main(xpu):\n    print('I am', xpu.rank)")
    assert cluster.do("submit", "--program", talker).startswith("I am 0\nI am 1\n") and cluster.logged(
        "rank 2: I am 2"
    )
    crasher = write(tmp_path, "crasher.py", "import os\nasync def main(xpu):\n    os._exit(3)")
    assert cluster.call("submit", "--program", crasher).status == 1 and cluster.json("submit")["ok"]


def test_a_program_leaves_no_state_to_later_jobs(cluster, tmp_path):
    source = "import os\nasync def main(xpu):\n    os.environ['RUNS'] = os.environ.get('RUNS', '') + 'x'\n"
    program = write(tmp_path, "p.py", source + "    return os.environ['RUNS']")
    assert [cluster.json("submit", "--program", program)["ranks"][2]["result"] for _ in "12"] == ["x", "x"]


def test_stderr_bytes_and_unfinished_lines_reach_the_client_and_the_log(cluster, tmp_path, capsys):
    assert cluster.do("submit", "--program", write(tmp_path, "p.py", WRITER)).startswith("b0\nb1\nb2\n")
    assert "e0\ne1\ne2\n" in capsys.readouterr().err and cluster.logged("rank 1: e1")


@pytest.mark.slow
def test_without_workers_programs_are_heard_and_only_a_signal_interrupts_the_cluster(bring_up, tmp_path):
    cluster = bring_up("--workers=0", "--fault=down=nic0-sw0,standing=true")
    program = write(tmp_path, "p.py", "async def main(xpu):\n    raise KeyboardInterrupt")
    assert "KeyboardInterrupt" in cluster.call("submit", "--program", program).error
    assert cluster.do("submit", "--program", write(tmp_path, "w.py", WRITER)).startswith("b0\nb1\nb2\n")

    assert "1 down (nic0-sw0)" in cluster.do("status")
    assert "every job gets 'down nic0-sw0'" in cluster.call("fault", "up=nic0-sw0").error
    cluster.endless_job()
    assert "the next job gets 'down nic0-sw0' again" in cluster.do("fault", "up=nic0-sw0")
    cluster.orchestrator.terminate()
    assert cluster.orchestrator.wait(30) == 130


def test_clear_revives_a_worker_that_was_killed_from_outside_during_the_job(cluster):
    cluster.endless_job()
    psutil.Process(cluster.devices()["sw0"]["pid"]).kill()
    eventually(lambda: cluster.json("status")["faults"])
    assert "ended 1 of 1" in cluster.do("fault", "--clear")
    eventually(lambda: cluster.devices()["sw0"]["state"] == "up", 20)
    cluster.wait_for_steps()


def test_a_fault_that_comes_while_a_worker_is_starting_is_not_forgotten(cluster):
    launcher = psutil.Process(cluster.devices()["sw1"]["pid"]).parent()
    cluster.do("fault", "kill=sw0")
    launcher.suspend()
    try:
        cluster.do("fault", "--clear")
        eventually(lambda: cluster.json("status")["waiting_for"] == ["sw0"])
    finally:
        threading.Timer(0.7, launcher.resume).start()
    cluster.do("fault", "down=nic0-sw1")
    eventually(lambda: cluster.json("status")["faults"] == [{"down": "nic0-sw1"}], 5)


@pytest.mark.slow
def test_a_queued_fault_that_is_refused_later_is_logged(cluster):
    cluster.endless_job()
    (worker := psutil.Process(cluster.devices()["sw0"]["pid"])).suspend()
    try:
        eventually(lambda: cluster.json("status")["waiting_for"])
        assert "queued" in cluster.do("fault", "kill=sw1,step=1")
    finally:
        worker.resume()
    eventually(lambda: cluster.logged("refused kill sw1, which was queued: step: the job is already"), 20)


def test_a_job_with_another_profile_is_the_one_that_runs_alone(cluster, tmp_path):
    slow = write(tmp_path, "slow.yaml", "links: {rate: 10Gbps}")
    submitted = cluster.json("submit", "--size=8KiB", f"--set=profile={slow}")
    assert submitted["digest"] == fabriclab.run("plain", size="8KiB", set=SHAPE | {"profile": slow}).digest
    assert submitted["digest"] != cluster.json("submit", "--size=8KiB")["digest"]


def test_status_follows_a_drills_run_without_faults_and_a_death_in_it_is_the_jobs_error(cluster, tmp_path):
    write(tmp_path, "p.py", ENDLESS_THE_SECOND_TIME)
    drill = write(tmp_path, "d.yaml", "topology: plain\njob: {program: p.py}\nexpect: {slowdown: {max: 99}}")
    cluster.do("fault", "kill=sw0")
    cluster.do("submit", drill, f"--param=mark={tmp_path / 'mark'}", "--detach")
    eventually(lambda: cluster.json("status")["without_faults"])
    eventually(lambda: {device["state"] for device in cluster.devices().values()} == {"up"}, 20)
    psutil.Process(cluster.devices()["xpu1"]["pid"]).kill()
    failed = eventually(lambda: (job := cluster.json("status")["jobs"][-1])["state"] == "failed" and job)
    assert "the run without faults failed" in failed["error"]["message"]
    assert cluster.devices()["sw0"]["state"] == "dead"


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
        ("up plain", "is already up"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cluster, words, message):
    before = cluster.json("status")
    done = cluster.call(*words.split())
    assert done.status == 2 and message in done.error and cluster.json("status") == before


@pytest.mark.slow
def test_a_stopped_worker_stalls_the_clock_is_named_and_in_the_end_counts_as_dead(bring_up):
    cluster = bring_up("--stall-limit=3s")
    cluster.endless_job()
    psutil.Process(cluster.devices()["sw1"]["pid"]).suspend()
    stalled = eventually(lambda: (status := cluster.json("status"))["waiting_for"] == ["sw1"] and status)
    assert cluster.json("status")["time_us"] == stalled["time_us"]
    eventually(lambda: cluster.logged("sw1 has done nothing for 3 s"))
    cluster.wait_for_steps()


@pytest.mark.slow
def test_a_program_that_spins_fails_alone(bring_up, tmp_path):
    cluster = bring_up("--stall-limit=1s", "--workers=2")
    result = cluster.json(
        "submit", "--program", write(tmp_path, "p.py", "async def main(xpu):\n    while xpu.rank == 1: pass")
    )
    assert result["ranks"][1]["error"]["type"] == "TimeLimit" and cluster.json("submit")["ok"]


@pytest.mark.parametrize("workers", ["0", "99"])
@pytest.mark.slow
def test_a_killed_orchestrator_is_reported_and_up_works_again(tmp_path, workers):
    def call(*words):
        return cli(*words, "--cluster=mine", env=os.environ | {"FABRICLAB_HOME": str(tmp_path)})

    def up():
        started = call("up", "plain", *SHAPE_FLAGS, "--detach", "--json", "--workers", workers)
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
        assert call("down", "--purge").returncode == 0
    eventually(lambda: all(map(is_gone, processes)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.soak
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("agents", [None, 8])
def test_memory_and_open_files_stay_flat_and_an_idle_cluster_rests(bring_up, agents):
    cluster = bring_up(agents=agents)
    faults = ["kill=sw0", "restart=sw0", "down=nic1-sw1", "up=nic1-sw1"]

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

    (memory, files) = usage_after(200)
    (later_memory, later_files) = usage_after(1000)
    busy = processor_seconds()
    time.sleep(10)
    idle = (processor_seconds() - busy) / 10
    print(f"memory {memory:,} -> {later_memory:,}; files {files} -> {later_files}; idle {idle:.2%} of a core")
    assert later_memory < 1.03 * memory and later_files <= files + 2 and idle < 0.01


@pytest.mark.slow
def test_open_files_stay_flat_over_a_few_jobs_and_restarts(cluster):
    def files_after(rounds):
        for _ in range(rounds):
            cluster.do("fault", "restart=sw0")
            cluster.do("submit", "--size=16KiB")
        return sum(process.num_fds() for process in cluster.processes())

    files = files_after(2)
    files_after(10)
    eventually(lambda: files_after(0) <= files + 2)
