"""Joins an orchestrator over TCP, and keeps one worker process for it.

The agent does the killing and restarting, so neither needs any right over containers or the scheduler.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from fabriclab.core.errors import FabricError, how_it_ended
from fabriclab.runtime.ipc.auth import dial_as
from fabriclab.runtime.ipc.handshake import AgentHello, Assignment, Dismissal, own_version
from fabriclab.runtime.ipc.keys import Key
from fabriclab.runtime.process.lifetime import command_for, environment, signal_pipe

_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_POLL_MS_WHILE_ALONE = 500


class Briefing(msgspec.Struct):
    """What a worker process is told on its stdin, which then stays open as its lifeline."""

    key: Key
    assignment: Assignment
    host: str
    orchestrator_host: str


class Agent:
    def __init__(
        self, address: str, key: Key, name: str | None, host: str | None, say: Callable[[str], None]
    ) -> None:
        """`host` is the address at which other workers reach this one."""
        self._address = address
        self._key = key
        self._name = name
        self._host = host
        self._say = say
        self._socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.DEALER)
        self._socket.routing_id = secrets.token_hex(8).encode()
        self._socket.linger = 0
        self._socket.reconnect_ivl_max = 1000
        self._process: subprocess.Popen[bytes] | None = None
        self._life: int | None = None
        self._ended: str | None = None
        self._joined = False

    def serve(self, give_up_seconds: float, ready_file: Path | None) -> None:
        """Runs until the cluster is stopped, or the orchestrator has been out of reach for that long."""
        signals, _ = signal_pipe([signal.SIGCHLD])
        dial_as(self._socket, self._key, "orchestrator")
        monitor = self._socket.get_monitor_socket(_EVENTS)
        poller = zmq.Poller()
        self._socket.connect(f"tcp://{self._address}")
        for source in (self._socket, monitor, signals):
            poller.register(source, zmq.POLLIN)
        alone_since = time.monotonic()
        try:
            while True:
                ready = dict(poller.poll(None if self._joined else _POLL_MS_WHILE_ALONE))
                if self._joined:
                    alone_since = time.monotonic()
                elif time.monotonic() - alone_since > give_up_seconds:
                    raise FabricError(
                        f"no orchestrator with this key answered at {self._address} in {give_up_seconds:g} s"
                    )
                if signals in ready:
                    os.read(signals, 4096)
                    self._check_process()
                if monitor in ready:
                    self._on_event(recv_monitor_message(monitor)["event"])
                if self._socket in ready and not self._obey(self._socket.recv()):
                    return
                if ready_file and self._joined:
                    ready_file.touch()
                elif ready_file:
                    ready_file.unlink(missing_ok=True)
        finally:
            self._stop_process()
            if ready_file:
                ready_file.unlink(missing_ok=True)

    def _on_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise FabricError(f"the orchestrator at {self._address} refused this key; use its worker.key")
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._greet()
        elif self._joined:
            self._joined = False
            self._say("lost the orchestrator, and keeps trying")

    def _greet(self) -> None:
        hello = AgentHello(own_version(), self._name, socket.gethostname(), self._life, self._ended)
        with contextlib.suppress(zmq.Again):
            self._socket.send(msgspec.msgpack.encode(hello), zmq.DONTWAIT)

    def _obey(self, raw: bytes) -> bool:
        """False once the cluster has been stopped."""
        order = msgspec.msgpack.decode(raw, type=Assignment | Dismissal)
        if isinstance(order, Dismissal):
            if order.refusal:
                raise FabricError(f"this worker was refused: {order.refusal}")
            return False
        if not self._joined:
            self._joined = True
            self._say(f"joined {self._address} as {order.name}")
        if order.life != self._life:
            self._stop_process()
            if order.life is not None:
                self._start_process(order)
        return True

    def _start_process(self, order: Assignment) -> None:
        orchestrator_host = self._address.rpartition(":")[0]
        briefing = Briefing(
            self._key, order, self._host or _own_address_towards(orchestrator_host), orchestrator_host
        )
        command = command_for("fabriclab.runtime.process.remote_worker")
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment(), start_new_session=True
        )
        self._life = order.life
        self._ended = None
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(briefing) + b"\n")
            self._process.stdin.flush()

    def _stop_process(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._check_process()

    def _check_process(self) -> None:
        """Tells the orchestrator if the worker process has ended."""
        process = self._process
        if process is None or process.poll() is None:
            return
        self._process = None
        self._ended = how_it_ended(process.returncode)
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        self._greet()


def _own_address_towards(host: str) -> str:
    """This machine's address on the way to `host`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError as error:
            raise FabricError(
                f"there is no route to {host} ({error}); give this machine's address as --host"
            ) from None
        return str(probe.getsockname()[0])
