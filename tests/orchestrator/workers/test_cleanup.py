"""However a run ends, it leaves no process and no file."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import fabriclab
from tests.support import COMMAND, cli_json, write

ENDLESS = """
async def main(xpu):
    await xpu.barrier()
    print("running")
    while xpu.params and xpu.rank == 1:
        pass
    while True:
        await xpu.allreduce([1] * 5000)
        xpu.step()
"""


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Cluster:
    def __init__(self, program, temporary, *flags):
        self.temporary = Path(temporary)
        self.command = subprocess.Popen(
            [*COMMAND, "run", "plain", "--set=shape.xpus=2", "--json", "--program", program, *flags],
            env=os.environ | {"TMPDIR": temporary},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert [self.command.stderr.readline() for _ in range(2)] == ["running\n"] * 2
        children = psutil.Process(self.command.pid).children(recursive=True)
        self.processes = {" ".join(child.cmdline()).strip(): child for child in children}

    def ends_clean(self):
        self.stdout, self.stderr = self.command.communicate(timeout=30)
        deadline = time.monotonic() + 10
        while any(map(alive, self.processes.values())) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert not any(map(alive, self.processes.values()))
        assert list(self.temporary.iterdir()) == []
        assert "fabriclab/" not in self.stderr.replace(str(self.temporary), "")
        return self.command.returncode


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def started(*flags):
            temporary = stack.enter_context(tempfile.TemporaryDirectory())
            cluster = Cluster(write(tmp_path, "endless.py", ENDLESS), temporary, *flags)
            stack.enter_context(cluster.command)
            stack.callback(cluster.command.terminate)
            return cluster

        yield started


@pytest.mark.slow
def test_ps_shows_which_device_is_which_and_only_the_user_can_open_the_sockets(start):
    cluster = start()
    assert set(cluster.processes) == {
        f"fabriclab {name}" for name in ("launcher", "xpu0", "xpu1", "nic0", "nic1", "sw0")
    }
    (folder,) = cluster.temporary.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert sum(path.is_socket() for path in folder.iterdir()) == 6


@pytest.mark.parametrize("flags", [(), ("--param=spin=1",)], ids=["busy", "spinning"])
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
@pytest.mark.slow
def test_a_signal_to_the_orchestrators_group(start, number, status, flags):
    cluster = start(*flags)
    os.killpg(cluster.command.pid, number)
    assert cluster.ends_clean() == status


@pytest.mark.parametrize("name", ["xpu1", "nic0", "sw0", "launcher"])
@pytest.mark.slow
def test_the_death_of_any_process_is_named(start, name):
    cluster = start()
    cluster.processes[f"fabriclab {name}"].kill()
    assert cluster.ends_clean() == 1
    error = json.loads(cluster.stdout)["ranks"][0]["error"]
    assert error["type"] == "PeerUnreachable"
    assert name in error["message"]


@pytest.mark.slow
def test_a_stopped_worker_is_named(start):
    cluster = start("--stall-limit=2s")
    cluster.processes["fabriclab nic1"].suspend()
    assert cluster.ends_clean() == 1
    assert "nic1 has done nothing" in cluster.stderr


@pytest.mark.slow
def test_two_runs_at_once_do_not_disturb_each_other(start):
    cluster = start()
    beside = cli_json("run", "plain", "--size=64KiB", env=os.environ | {"TMPDIR": str(cluster.temporary)})
    assert beside["digest"] == fabriclab.run("plain", size="64KiB").digest
    assert all(map(alive, cluster.processes.values()))
    cluster.command.terminate()
    assert cluster.ends_clean() == 130


@pytest.mark.slow
def test_a_temporary_folder_too_deep_for_sockets(tmp_path):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    assert cli_json("run", "plain", "--size=4", env=os.environ | {"TMPDIR": str(deep)})["ok"]


@pytest.mark.slow
async def test_cancelling_run_async_ends_its_processes_and_closes_its_files():
    me = psutil.Process()
    fabriclab.run("plain", size=4, workers=1)
    before = me.children(recursive=True), me.num_fds()
    running = asyncio.create_task(fabriclab.run_async("plain", iters=10**6, workers=3))
    while len(me.children(recursive=True)) < len(before[0]) + 4:
        await asyncio.sleep(0.02)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (me.children(recursive=True), me.num_fds()) == before
