"""The client's end of the control socket: it finds a running cluster, and sends it questions."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.cluster import containers
from fabriclab.orchestrator.cluster.messages import MAX_REQUEST_BYTES, ControlReply, ControlRequest, Question
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.runtime.ipc.auth import dial_as
from fabriclab.runtime.ipc.handshake import own_version
from fabriclab.runtime.ipc.keys import Key, read_key

T = TypeVar("T")

_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 60
_POLL_MS = 100
_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
)


class NotUp(FabricError):
    """`state` is 'dead' if its orchestrator was killed, and otherwise 'down'."""

    def __init__(self, message: str, state: str) -> None:
        super().__init__(message)
        self.state = state


def locate(state_dir: StateDir, key_file: str | None) -> tuple[str, Key]:
    """The cluster's control address, and the key to use: that of `key_file`, or else the cluster's own."""
    key = read_key(Path(key_file)) if key_file else None
    if state_dir.is_compose_project:
        container = containers.orchestrator_of(state_dir.folder)
        if container is None:
            raise NotUp(
                f"the orchestrator of {state_dir.folder} is not running; start it with docker compose up",
                "down",
            )
        return containers.control_address(container), key or containers.admin_key(container)
    info = state_dir.info()
    if info is None:
        raise NotUp(
            f"no cluster '{state_dir.name}' is up; "
            "start one with fabriclab up, or name another with --cluster",
            "down",
        )
    if state_dir.is_abandoned():
        raise NotUp(
            f"the orchestrator of '{state_dir.name}' (pid {info.pid}) is dead; "
            "start another with fabriclab up",
            "dead",
        )
    return info.address, key or state_dir.client_key()


class Client:
    def __init__(self, address: str, key: Key) -> None:
        self._address = address
        self._key = key
        self._version = own_version()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        dial_as(self._socket, key, "orchestrator")
        self._monitor = self._socket.get_monitor_socket(_EVENTS)
        self._socket.connect(f"tcp://{address}")
        self._is_connected = False

    def another(self) -> Client:
        """A new connection to the same cluster, for when this one may still get an earlier answer."""
        return Client(self._address, self._key)

    def ask(self, question: Question, kind: type[T]) -> T:
        try:
            request = msgspec.msgpack.encode(ControlRequest(self._version, question))
        except OverflowError:
            raise ConfigError("a number is too large to send to a cluster; keep it under 2**63") from None
        except UnicodeError:
            raise ConfigError("a name or value is not valid text; write it in UTF-8") from None
        if len(request) > MAX_REQUEST_BYTES:
            raise ConfigError(
                f"the job is over a cluster's limit of {MAX_REQUEST_BYTES // 2**20} MiB; make it smaller"
            )
        self._require_connection()
        self._socket.send(request)
        reply = msgspec.msgpack.decode(self._receive(), type=ControlReply)
        if reply.error and reply.refused:
            raise ConfigError(reply.error)
        if reply.error:
            raise FabricError(reply.error)
        return msgspec.msgpack.decode(reply.body, type=kind)

    def _require_connection(self) -> None:
        if self._is_connected:
            return
        if not self._monitor.poll(_SECONDS_TO_CONNECT * 1000):
            raise NotUp(f"nothing answers at {self._address}", "down")
        event = recv_monitor_message(self._monitor)["event"]
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise ConfigError(
                f"{self._address} refused this {self._key.role} key; use a client key of that cluster"
            )
        # A cluster cannot decrypt a handshake that was meant for another, so it hangs up without a reason.
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise ConfigError(
                f"{self._address} hung up before any key was accepted; either no cluster is behind that "
                "address, as with a tunnel that leads nowhere, or the key is another cluster's"
            )
        self._is_connected = True

    def _receive(self) -> bytes:
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while not self._socket.poll(_POLL_MS):
            # The answer may arrive just after the news that the connection has closed.
            if self._monitor.poll(0) and not self._socket.poll(_POLL_MS):
                raise NotUp(f"the orchestrator at {self._address} has gone", "down")
            if time.monotonic() > deadline:
                raise FabricError(
                    f"the orchestrator at {self._address} did not answer in {_SECONDS_TO_ANSWER} s"
                )
        return self._socket.recv()

    def close(self) -> None:
        self._context.destroy(linger=0)
