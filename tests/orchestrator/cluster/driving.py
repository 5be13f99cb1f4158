"""Drives a cluster through the command line. The clients run in this process, which saves their start-up."""

import contextlib
import io
import json
import subprocess
import time
from types import SimpleNamespace

import psutil

from fabriclab import ConfigError, FabricError
from fabriclab.cli import main
from tests.support import COMMAND

SHAPE = {"shape.xpus": 3, "shape.planes": 2}
SHAPE_FLAGS = [f"--set={key}={value}" for key, value in SHAPE.items()]


def eventually(probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        # A process shows as a zombie once its main thread has ended, while others may still hold its files.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True


class Driver:
    def __init__(self, folder):
        self.folder = folder

    def call(self, command, *flags):
        out = io.StringIO()
        status = 0
        error = ""
        try:
            with contextlib.redirect_stdout(out):
                main.fabriclab([command, f"--cluster={self.folder}", *map(str, flags)], standalone_mode=False)
        except SystemExit as stop:
            status = stop.code
        except FabricError as raised:
            status = 2 if isinstance(raised, ConfigError) else 1
            error = str(raised)
        return SimpleNamespace(status=status, out=out.getvalue(), error=error)

    def do(self, command, *flags):
        done = self.call(command, *flags)
        assert done.status == 0, done
        return done.out

    def json(self, command, *flags):
        done = self.call(command, "--json", *flags)
        assert done.out, done
        return json.loads(done.out)

    def devices(self):
        return {device["name"]: device for device in self.json("status")["devices"]}

    def logged(self, text):
        return [
            entry for entry in self.json("logs")["entries"] if text in f"{entry['event']} {entry['what']}"
        ]

    def endless_job(self, *flags):
        job = self.json("submit", "--iters=0", "--size=32KiB", "--detach", *flags)["job"]
        self.wait_for_steps()
        return job

    def wait_for_steps(self, more=3):
        def latest():
            job = self.json("status")["jobs"][-1]
            assert job["state"] in ("queued", "running"), job
            return job["steps"]

        enough = latest() + more
        eventually(lambda: latest() >= enough)


class LocalCluster(Driver):
    def __init__(self, folder):
        super().__init__(folder)
        self.started = []

    @contextlib.contextmanager
    def up(self, *flags, agents=None, wait=True, python=COMMAND, fabric=("plain", *SHAPE_FLAGS)):
        """With `agents`, that many workers join over TCP."""
        remote = [] if agents is None else ["--remote=127.0.0.1:0"]
        try:
            self.agents = [self.start("worker") for _ in range(agents or 0)]
            self.orchestrator = self.start("up", *fabric, *remote, *flags, python=python)
            states = ["idle"] if wait else ["starting", "idle"]
            eventually(lambda: self.orchestrator.poll() is not None or self.json("status")["state"] in states)
            yield self
        finally:
            for process in self.started:
                process.kill()
                process.wait()

    def start(self, command, *flags, python=COMMAND):
        self.folder.parent.mkdir(exist_ok=True)
        log = self.folder.parent / f"{command}{len(self.started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*python, command, f"--cluster={self.folder}", *flags], stdout=file, stderr=file, cwd="/"
            )
        process.log = log
        self.started.append(process)
        return process

    def processes(self):
        roots = [psutil.Process(each.pid) for each in self.started if each.poll() is None]
        return [process for root in roots for process in (root, *root.children(recursive=True))]
