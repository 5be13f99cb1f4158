"""Real processes die: by a scheduled SIGKILL, or by one that nobody scheduled."""

import json
import random
import threading

import psutil
import pytest

from fabriclab.model.job_options import JobOptions
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.folder import load_run
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import EVERY_DEVICE, ROOT, cli, counted, errors, returned, run, write


def workers_by_name():
    """Our own grandchildren."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        try:
            title = " ".join(process.cmdline()).split()
        except psutil.Error:
            continue
        if title[:1] == ["fabriclab"] and title[1] != "launcher":
            found[title[1]] = process
    return found


def test_a_scheduled_kill_ends_the_process_and_a_restart_is_a_new_one():
    async def main(xpu):
        pids = []
        for _ in range(3):
            await xpu.compute("10us")
            siblings = {
                " ".join(each.cmdline()).strip(): each.pid for each in psutil.Process().parent().children()
            }
            pids.append(siblings.get("fabriclab sw0"))
        return pids

    result = run(main, 2, workers=EVERY_DEVICE, faults=["kill=sw0,at=15us,duration=10us"])
    before, during, after = returned(result)[0]
    assert during is None and None not in (before, after) and before != after


def test_a_program_that_ends_its_own_process_is_a_death_that_replays(tmp_path):
    source = """
        import os
        async def main(xpu):
            await xpu.barrier()
            if xpu.rank == 1:
                os._exit(3)
            await xpu.barrier()
    """
    result = run(write(tmp_path, "p.py", source), 2, workers=EVERY_DEVICE, out=tmp_path / "run", check=False)
    assert errors(result) == ["PeerUnreachable"] * 2
    assert "the process of xpu1 exited with status 3" in result.ranks[0].error.message
    assert cli("replay", tmp_path / "run").returncode == 0


JOBS = [
    JobOptions(size="48KiB", iters=12, ranks=3),
    JobOptions(size="48KiB", iters=6, algo="ring", ranks=3),
    JobOptions(program=ROOT / "drills/programs/elastic.py", ranks=3, spares=1),
]


def killed_at_a_random_moment(seed, folder):
    dice = random.Random(seed)
    topology = load_topology({"shape": {"xpus": 4, "planes": 2}, "links": {"loss": 0.01}})
    job = build_job_set(dice.choice(JOBS), topology, str)
    made = Run(topology, job, RunOptions(seed, dice.choice([None, None, 3])), str)
    strike_at = (
        dice.uniform(0, 0.9) * Run(topology, job, RunOptions(seed, 0), str).execute().result.time_us * 1e6
    )
    victims, timers = dice.choice([1, 1, 1, 2]), []

    def observe(now, _):
        # The timer lets the signal land anywhere in an exchange, not only between ticks.
        if now >= strike_at and not timers and (workers := workers_by_name()):
            for name in dice.sample(sorted(workers), victims):
                timers.append(threading.Timer(dice.uniform(0, 0.003), workers[name].kill))
                timers[-1].start()

    outcome = execute_and_keep(made, folder, observe)
    for timer in timers:
        timer.join()
    return outcome


@counted(5, 200)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_kill_9_at_random_moments_is_logged_and_replays_to_the_same_digest(tmp_path, count):
    seed = struck = 0
    while struck < count:
        seed, folder = seed + 1, tmp_path / str(seed)
        outcome = killed_at_a_random_moment(seed, folder)
        logged = json.loads((folder / "faults.json").read_text())["faults"]
        assert all("killed by SIGKILL" in fault["cause"] for fault in logged)
        assert set(errors(outcome.result)) <= {None, "PeerUnreachable"}
        recording = load_run(folder, RunOptions(workers=0), str)
        again = recording.run.execute(deaths=recording.deaths).result
        assert (again.digest, again.faults, again.ranks) == (
            recording.digest,
            logged,
            outcome.result.ranks,
        ), seed
        # A signal may come too late, when the job is over.
        struck += bool(logged)
        assert seed < 2 * count + 5


@pytest.mark.slow
@pytest.mark.parametrize("workers", [3, None])
def test_a_death_that_comes_to_light_in_a_restart_replays(tmp_path, workers):
    topology = load_topology(
        {"shape": {"xpus": 2, "planes": 4}, "faults": [{"restart": "sw2", "at": "50us"}]}
    )
    program = write(
        tmp_path,
        "p.py",
        "async def main(xpu):\n    await xpu.compute('49.5us')\n    await xpu.compute('1ms')",
    )
    made = Run(
        topology, build_job_set(JobOptions(program=program), topology, str), RunOptions(0, workers), str
    )

    def observe(now, _):
        for name, process in workers_by_name().items() if now == 50_000_000 and not struck else ():
            if "sw2" in name:
                struck.append(process.kill())

    struck = []
    outcome = execute_and_keep(made, tmp_path / "run", observe)
    recording = load_run(tmp_path / "run", RunOptions(workers=0), str)
    assert struck and outcome.result.ok
    assert recording.run.execute(deaths=recording.deaths).result.digest == outcome.result.digest
