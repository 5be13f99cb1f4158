"""Workers that join over TCP, as they do from containers and other hosts."""

import sys
import time

import psutil
import pytest

import fabriclab
from fabriclab.runtime.ipc.handshake import own_version
from tests.orchestrator.cluster.driving import SHAPE, eventually
from tests.support import write

MAIN = "from fabriclab.cli.main import main; main()"

BREAKER = """
import contextlib
import socket

import psutil

from helpers.figures import STEPS


def break_connections():
    for each in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError), socket.fromfd(each.fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if each.raddr:
                copy.shutdown(socket.SHUT_RDWR)
                print("broke one")


async def main(xpu):
    for step in range(STEPS):
        if xpu.params["breaking"] and step % xpu.size == xpu.rank:
            break_connections()
        total = await xpu.allreduce(xpu.rng.normal(size=9000), algo="ring")
    return total.sum()
"""


@pytest.mark.slow
def test_workers_that_came_first_run_a_program_that_they_cannot_see_through_broken_connections(
    bring_up, tmp_path
):
    cluster = bring_up("--workers=4", agents=4)
    folder = tmp_path / "sources"
    (folder / "helpers").mkdir(parents=True)
    write(folder / "helpers", "figures.py", "STEPS = 9")
    program = write(folder, "p.py", BREAKER)
    expected = fabriclab.run("plain", program, set=SHAPE, params={"breaking": False})
    blocker = cluster.endless_job()
    cluster.do("submit", "--program", program, "--param=breaking=true", "--detach")
    folder.rename(tmp_path / "elsewhere")
    cluster.do("cancel", blocker)
    ended = eventually(lambda: (job := cluster.json("status")["jobs"][-1])["end_us"] and job)
    assert (ended["state"], ended["digest"]) == ("done", expected.digest)
    assert len(cluster.logged("broke one")) >= 9

    cluster.do("down")
    assert [process.wait(30) for process in cluster.started] == [0] * 5


@pytest.mark.slow
def test_a_lost_agent_is_a_switch_failure_and_a_new_one_brings_the_switch_back(bring_up):
    cluster = bring_up("--workers=5", "--stall-limit=5s", agents=5)
    healthy = cluster.json("submit")["digest"]

    def agent_of(device):
        return psutil.Process(cluster.devices()[device]["pid"]).parent()

    cluster.endless_job()
    agent_of("sw0").kill()
    eventually(lambda: cluster.logged("detected sw0 is dead"))
    cluster.wait_for_steps()
    assert "sw0 is away" in cluster.call("fault", "restart=sw0").error
    cluster.start("worker", "--name=SW0")
    eventually(lambda: cluster.logged("rerouted over all cables"))

    # As `docker pause` does.
    frozen = [agent := agent_of("sw1"), *agent.children()]
    for process in frozen:
        process.suspend()
    eventually(lambda: cluster.json("status")["waiting_for"] == ["sw1"])
    eventually(lambda: cluster.logged("sw1 did not answer for 5 s"))
    cluster.wait_for_steps()
    for process in frozen:
        process.resume()
    eventually(lambda: len(cluster.logged("rerouted over all cables")) == 2)
    cluster.do("cancel")
    assert cluster.json("submit")["digest"] == healthy

    faults = ["kill=sw0,step=1,duration=9us"]
    before = cluster.devices()["sw0"]["pid"]
    got = cluster.json("submit", "--size=64KiB", "--iters=20", "--fault", *faults)
    assert got["digest"] == fabriclab.run("plain", size="64KiB", iters=20, set=SHAPE, faults=faults).digest
    assert cluster.devices()["sw0"]["pid"] not in (before, None)


@pytest.mark.slow
def test_a_worker_that_is_away_or_cannot_start_stays_dead_and_the_orchestrator_rests(bring_up):
    cluster = bring_up("--set=shape.xpus=1", "--workers=3", agents=3)
    orchestrator = psutil.Process(cluster.orchestrator.pid)

    def assert_dead_and_resting():
        assert cluster.json("submit", "--size=8")["faults"] == [{"kill": "sw0", "fired_us": 0}]
        assert cluster.devices()["sw0"]["state"] == "dead" and cluster.json("status")["faults"]
        before = sum(orchestrator.cpu_times()[:2])
        time.sleep(0.4)
        assert sum(orchestrator.cpu_times()[:2]) - before < 0.05

    agent = psutil.Process(cluster.devices()["sw0"]["pid"]).parent()
    cluster.do("fault", "kill=sw0", "--wall=4s")
    agent.kill()
    eventually(lambda: cluster.logged("cleared kill sw0"))
    assert_dead_and_resting()
    assert "stay dead" in cluster.do("fault", "kill=sw0,duration=1us")
    assert_dead_and_resting()
    write(cluster.folder.parent, "p.py", "import os\nasync def main(xpu):\n    os.chdir('/tmp')")
    drill = write(cluster.folder.parent, "d.yaml", "topology: plain\njob: {program: p.py}")
    assert "passed" in cluster.do("submit", drill) and orchestrator.cwd() == "/"

    broken = f"import fabriclab.runtime.process.agent as a; a.command_for = lambda _: ['false']; {MAIN}"
    cluster.start("worker", python=[sys.executable, "-c", broken])
    eventually(lambda: cluster.logged("the worker sw0 did not start"))
    assert_dead_and_resting()
    assert len(cluster.logged("did not start")) == 1


@pytest.mark.slow
def test_a_worker_that_never_comes_is_named_and_others_are_refused_with_the_reason(bring_up):
    cluster = bring_up("--workers=5", "--join-timeout=12s", agents=0, wait=False)
    older = f"import importlib.metadata as m; m.version = lambda _: '0.0.1'; {MAIN}"
    refused = {
        f"it has fabriclab 0.0.1, and the orchestrator {own_version()}": cluster.start(
            "worker", python=[sys.executable, "-c", older]
        ),
        "no worker 'sw7'; did you mean": cluster.start("worker", "--name=sw7"),
    }
    cluster.start("worker", "--name=sw0")
    eventually(
        lambda: cluster.json("status")["waiting_for"] == ["xpu0+nic0", "xpu1+nic1", "xpu2+nic2", "sw1"]
    )
    refused["already has sw0"] = cluster.start("worker", "--name=sw0")
    for reason, process in refused.items():
        assert process.wait(30) == 1 and reason in process.log.read_text()
    assert cluster.orchestrator.wait(60) == 1
    assert (
        "error: xpu0+nic0, xpu1+nic1, xpu2+nic2, sw1 did not join in 12 s"
        in cluster.orchestrator.log.read_text()
    )
