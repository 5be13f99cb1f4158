"""Worker processes: started through a launcher, spoken to over ZeroMQ, and never left behind."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping

import psutil
import zmq

from fabriclab.core import PACKAGE
from fabriclab.core.errors import FabricError, PeerUnreachable
from fabriclab.nodes.jobs.spec import CollectiveProgram, FunctionProgram, Job
from fabriclab.orchestrator.run.pool import WorkerFailed
from fabriclab.orchestrator.run.stalls import POLL_SECONDS, StallWatch
from fabriclab.runtime.folder import Board, RunFolder
from fabriclab.runtime.protocol import (
    Answer,
    Crashed,
    Forsake,
    Reconnect,
    Request,
    Setup,
    decode_answer,
    encode,
)
from fabriclab.runtime.sockets import Inbox, Outbox

# Forking needs a single thread, and BLAS would start one per core in each of a thousand workers.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "SPT_NOENV": "1"}
_SECONDS_TO_CLEAN_UP = 20


class WorkerProcesses:
    def __init__(self, setups: list[Setup], stall_seconds: float, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called now and then during a long wait, and may raise to end it."""
        self._setups = setups
        self._names = [_name_of(setup) for setup in setups]
        self._stall_seconds = stall_seconds
        self._on_idle = on_idle
        self._launcher: subprocess.Popen[bytes] | None = None
        self._channel, self._launchers_end = socket.socketpair()
        self._unread = b""
        self._folder: RunFolder | None = None
        self._board: Board | None = None
        self._workers: dict[int, psutil.Process] = {}
        self._incarnations: dict[int, int] = {}
        self._dead: set[int] = set()
        self._unasked_deaths: dict[int, str] = {}
        # Those that have had their setup, and so may be told of their neighbours.
        self._set_up: set[int] = set()
        self._zmq: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = select.poll()
        self._poller.register(self._channel, select.POLLIN)

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        if self._launcher is None:
            self._launch()
        for worker, request in requests.items():
            if worker not in self._dead:
                self._outbox.send(worker, encode(request))
                self._set_up.add(worker)
        return self._gather(requests)

    def take_deaths(self) -> dict[int, str]:
        deaths, self._unasked_deaths = self._unasked_deaths, {}
        return deaths

    def kill(self, worker: int) -> bool:
        self._tell_launcher(kill=[worker])
        while worker not in self._dead:
            self._wait()
        self._unasked_deaths.pop(worker, None)
        return True

    def restart(self, worker: int) -> dict[int, int]:
        self._incarnations[worker] = self._incarnations.get(worker, 0) + 1
        self._dead.remove(worker)
        self._start([worker])
        self._tell_workers(Reconnect(worker, self._incarnations[worker]))
        return dict(self._incarnations)

    def _start(self, workers: Collection[int]) -> None:
        assert self._folder
        incarnations = {worker: self._incarnations.get(worker, 0) for worker in workers}
        self._tell_launcher(
            start=[(n, life, f"fabriclab {self._names[n]}") for n, life in incarnations.items()]
        )
        for worker in self._gather(workers):
            self._outbox.connect(worker, self._folder.worker_address(worker, incarnations[worker]))

    def _tell_launcher(self, **order: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(json.dumps(order).encode() + b"\n")

    def _tell_workers(self, news: Forsake | Reconnect) -> None:
        for worker in self._set_up:
            self._outbox.send(worker, encode(news))

    def _launch(self) -> None:
        descriptor = self._launchers_end.fileno()
        # The same copy of fabriclab as ours, whatever the current folder holds.
        home = os.pathsep.join(filter(None, (str(PACKAGE.parent), os.environ.get("PYTHONPATH"))))
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "fabriclab.runtime.launcher", str(descriptor)],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": home},
            # Out of our process group, so that it outlives any signal to that group and can clean up.
            start_new_session=True,
        )
        self._launchers_end.close()
        preload, count = _preload(self._setups[0].job), len(self._setups)
        self._tell_launcher(workers=count, preload=preload, sys_path=list(map(str, sys.path)))
        while self._folder is None:
            self._wait()
        self._inbox = Inbox(self._zmq, self._folder.control_address)
        self._poller.register(self._inbox.descriptor, select.POLLIN)
        self._board = self._folder.board(count)
        self._outbox = Outbox(self._zmq)
        self._start(range(count))

    def _gather(self, workers: Collection[int]) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        late, watch = set(workers) - self._dead, None
        while late:
            if (message := self._inbox.take()) is not None:
                signed = decode_answer(message)
                if isinstance(signed.answer, Crashed):
                    name = self._names[signed.worker]
                    raise FabricError(f"a bug in fabriclab stopped {name}:\n{signed.answer.traceback}")
                if signed.incarnation == self._incarnations.get(signed.worker, 0):
                    answers[signed.worker] = signed.answer
                    late.discard(signed.worker)
            elif self._wait():
                late -= self._dead
            elif self._board:
                watch = watch or StallWatch(self._board, self._workers, self._names, self._stall_seconds)
                watch.check(late)
        return {worker: answers[worker] for worker in workers if worker not in self._dead}

    def _wait(self) -> bool:
        """Waits a short while for a message, hears the launcher's news, and says whether anything came."""
        ready = dict(self._poller.poll(POLL_SECONDS * 1000))
        if self._channel.fileno() in ready:
            self._hear_launcher()
        if not ready:
            self._on_idle()
        return bool(ready)

    def _hear_launcher(self) -> None:
        try:
            data = self._channel.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            raise WorkerFailed(
                PeerUnreachable("the launcher of the workers died", range(self._setups[0].job.ranks))
            )
        *lines, self._unread = (self._unread + data).split(b"\n")
        for news in map(json.loads, lines):
            if "folder" in news:
                self._folder = RunFolder(news["folder"])
            elif "started" in news:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._workers[news["started"]] = psutil.Process(news["pid"])
            else:
                self._note_death(news["died"], news["status"])

    def _note_death(self, worker: int, status: int) -> None:
        names = {-number: number.name for number in signal.Signals}
        how = f"was killed by {names[status]}" if status in names else f"exited with status {status}"
        self._unasked_deaths[worker] = f"the process of {self._names[worker]} {how}"
        self._dead.add(worker)
        self._set_up.discard(worker)
        self._tell_workers(Forsake(worker))

    def close(self) -> None:
        # Closing the channel tells the launcher to clean up, as our death would.
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()
        self._launchers_end.close()
        self._zmq.destroy(linger=0)
        if self._board:
            self._board.close()
        if self._launcher is None:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(_SECONDS_TO_CLEAN_UP)
        if self._launcher.returncode != 0:
            self._launcher.kill()
            self._launcher.wait()
            # psutil checks that a pid still belongs to the process that we started.
            for worker in self._workers.values():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
        if self._folder:
            self._folder.remove()


def _name_of(setup: Setup) -> str:
    names = [plan.name for plan in setup.devices]
    return "+".join(names) if len(names) <= 3 else f"{names[0]}..{names[-1]}"


def _preload(job: Job) -> list[str]:
    """Slow imports that every rank would otherwise repeat."""
    program = job.program
    if isinstance(program, FunctionProgram):
        return [name for name in ("cloudpickle", "ml_dtypes") if name.encode() in program.pickled]
    uses_ml_dtypes = job.file and ("ml_dtypes" in job.file.source or "fp8" in job.file.source)
    if uses_ml_dtypes or (isinstance(program, CollectiveProgram) and program.dtype == "bf16"):
        return ["ml_dtypes"]
    return []
