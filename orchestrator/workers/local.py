"""Workers on this machine: forked by a launcher, reached through a private folder, never left behind."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import psutil
import zmq

from fabriclab.core.errors import PeerUnreachable, how_it_ended
from fabriclab.orchestrator.workers.pool import WorkerFailed
from fabriclab.orchestrator.workers.stalls import StallWatch
from fabriclab.orchestrator.workers.supervisor import Died
from fabriclab.runtime.ipc.run_dir import LOCAL_ORCHESTRATOR, Board, RunDir
from fabriclab.runtime.ipc.sockets import MessageSocket
from fabriclab.runtime.process.lifetime import command_for, environment

_SECONDS_TO_CLEAN_UP = 20


class LocalWorkers:
    """Nothing is launched until `open`, so `close` is safe at any point."""

    message_socket: MessageSocket
    needs_polling = False

    def __init__(self, names: list[str]) -> None:
        self.rejoined: set[int] = set()
        self._names = names
        self._launcher: subprocess.Popen[bytes] | None = None
        self._channel, self._launchers_end = socket.socketpair()
        self.descriptors = [self._channel.fileno()]
        self._unread = b""
        self._folder: RunDir | None = None
        self._board: Board | None = None
        self._workers: dict[int, psutil.Process] = {}
        self._lives: dict[int, int] = {}
        self._stalled: dict[int, str] = {}
        self._zmq: zmq.Context[zmq.Socket[bytes]] = zmq.Context()

    def open(self, preload: list[str], complain: Callable[[str], None]) -> None:
        descriptor = self._launchers_end.fileno()
        self._launcher = subprocess.Popen(
            [*command_for("fabriclab.runtime.process.launcher"), str(descriptor)],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            env=environment(),
            # Out of our process group, so that it outlives any signal to that group and can clean up.
            start_new_session=True,
        )
        self._launchers_end.close()
        self._send(workers=len(self._names), preload=preload, sys_path=list(map(str, sys.path)))
        while self._folder is None:
            for message in self._receive(0):
                self._folder = RunDir(message["folder"])
        self.message_socket = MessageSocket.local(
            self._zmq, LOCAL_ORCHESTRATOR, self._folder.control_address, complain
        )
        self._board = self._folder.board(len(self._names))

    def start(self, lives: Mapping[int, int]) -> None:
        self._lives |= lives
        self._send(
            start=[(worker, life, f"fabriclab {self._names[worker]}") for worker, life in lives.items()]
        )

    def kill(self, worker: int) -> None:
        self._send(kill=[worker])

    def take_deaths(self) -> list[Died]:
        deaths = []
        for message in self._receive(socket.MSG_DONTWAIT):
            if "started" in message:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._workers[message["started"]] = psutil.Process(message["pid"])
                continue
            worker = message["died"]
            status = message["status"]
            self._workers.pop(worker, None)
            if self._folder and worker in self._lives:
                self._folder.remove_socket(self._lives.pop(worker))
            how = self._stalled.pop(worker, None) or how_it_ended(status)
            deaths.append(Died(worker, how, from_outside=status in (-signal.SIGKILL, -signal.SIGTERM)))
        return deaths

    def watch(self, late: Collection[int], polls: int, limit: float) -> Collection[int]:
        assert self._board
        if polls == 1:
            self._stall_watch = StallWatch(self._board, self._workers, limit)
        suspects = self._stall_watch.suspects(late)
        for worker in filter(self._stall_watch.idle_for_too_long, suspects):
            self._stalled[worker] = f"has done nothing for {limit:g} s of wall time"
            self.kill(worker)
        return suspects

    def host_of(self, worker: int) -> str | None:
        return socket.gethostname()

    def _send(self, **order: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(json.dumps(order).encode() + b"\n")

    def _receive(self, flags: int) -> list[dict[str, Any]]:
        try:
            data = self._channel.recv(65536, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise WorkerFailed(PeerUnreachable("the launcher of the workers died"))
        *lines, self._unread = (self._unread + data).split(b"\n")
        return list(map(json.loads, lines))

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
