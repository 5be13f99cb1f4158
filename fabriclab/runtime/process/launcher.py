"""The launcher: imports everything once, forks and kills workers, and cleans up when the orchestrator goes.

It has one thread, so forking is safe, and the workers share its pages. It talks to the orchestrator
in lines of JSON on a socket pair, whose closing is the signal to end, however the orchestrator died.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections import deque
from functools import partial
from typing import Any, NoReturn

import numpy.random  # noqa: F401  Loaded lazily otherwise, by each worker for itself.
import zmq
from setproctitle import setproctitle

from fabriclab.runtime.ipc.run_dir import LOCAL_ORCHESTRATOR, Board, RunDir
from fabriclab.runtime.ipc.sockets import MessageSocket
from fabriclab.runtime.process.lifetime import end_with_parent, signal_pipe
from fabriclab.runtime.process.worker import Worker

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _Launcher:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        # The workers' numbers, by their pids.
        self._workers: dict[int, int] = {}
        self._orders: deque[dict[str, Any]] = deque()
        self._unread = b""
        # Nothing is written to this pipe. Workers watch it, and see it close when the launcher dies.
        self._lifeline, self._lifeline_held = os.pipe()
        self._signals, self._signals_in = signal_pipe([signal.SIGCHLD, *_STOP_SIGNALS])
        self._pid = os.getpid()

    def run(self) -> None:
        while not self._orders:
            if not self._read_orders():
                return
        order = self._orders.popleft()
        sys.path[:] = order["sys_path"]
        for module in order["preload"]:
            importlib.import_module(module)
        folder = RunDir.create()
        try:
            self._tell(folder=folder.path)
            board = folder.board(order["workers"])
            # The collector would otherwise touch, and so copy, every shared page.
            gc.freeze()
            self._supervise(folder, board)
        finally:
            self._kill_all()
            folder.remove()

    def _read_orders(self) -> bool:
        """False once the orchestrator has gone."""
        data = self._channel.recv(65536)
        *lines, self._unread = (self._unread + data).split(b"\n")
        self._orders.extend(map(json.loads, lines))
        return bool(data)

    def _obey(self, order: dict[str, Any], folder: RunDir, board: Board) -> None:
        for pid, number in self._workers.items():
            if number in order.get("kill", ()):
                os.kill(pid, signal.SIGKILL)
        for number, life, title in order.get("start", ()):
            pid = os.fork()
            if not pid:
                self._become_worker(number, life, title, folder, board)
            self._workers[pid] = number
            self._tell(started=number, pid=pid)

    def _become_worker(self, number: int, life: int, title: str, folder: RunDir, board: Board) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for signal_number in (signal.SIGCHLD, *_STOP_SIGNALS):
                signal.signal(signal_number, signal.SIG_DFL)
            self._channel.close()
            for descriptor in (self._lifeline_held, self._signals, self._signals_in):
                os.close(descriptor)
            end_with_parent()
            # The launcher may have died before that took effect.
            if os.getppid() == self._pid:
                setproctitle(title)
                worker = Worker(LOCAL_ORCHESTRATOR, partial(board.show, number))
                message_socket = MessageSocket.local(
                    zmq.Context(), life, folder.worker_address(life), worker.complain
                )
                worker.serve(message_socket, folder.control_address, self._lifeline)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _supervise(self, folder: RunDir, board: Board) -> None:
        poller = select.poll()
        for source in (self._channel.fileno(), self._signals):
            poller.register(source, select.POLLIN)
        while True:
            while self._orders:
                self._obey(self._orders.popleft(), folder, board)
            ready = dict(poller.poll())
            if self._channel.fileno() in ready and not self._read_orders():
                return
            if self._signals in ready and set(os.read(self._signals, 4096)) & set(_STOP_SIGNALS):
                return
            self._reap()

    def _reap(self) -> None:
        while self._workers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            self._tell(died=self._workers.pop(pid), status=os.waitstatus_to_exitcode(status))

    def _kill_all(self) -> None:
        for pid in self._workers:
            os.kill(pid, signal.SIGKILL)
        for pid in self._workers:
            os.waitpid(pid, 0)

    def _tell(self, **news: Any) -> None:
        self._channel.sendall(json.dumps(news).encode() + b"\n")


if __name__ == "__main__":
    setproctitle("fabriclab launcher")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Output leaves in whole lines, so that what ranks print does not interleave.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    with contextlib.suppress(ConnectionError):
        _Launcher(socket.socket(fileno=int(sys.argv[1]))).run()
    os._exit(0)
