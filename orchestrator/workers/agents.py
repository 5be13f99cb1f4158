"""Workers in containers or on other hosts, each kept by an agent that has joined over TCP.

The cluster has a slot for each worker, and an agent that says hello takes a free one. An `Assignment` tells
the agent which process should be running, by its life (see `ipc.sockets`), or that none should. It states the
wanted state and is no command, so it can be sent again at any time. That also serves as a probe: an agent to
which it cannot be sent is disconnected, and loses its slot unless it soon reconnects.
"""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import msgspec
import zmq

from fabriclab.core.errors import suggest
from fabriclab.orchestrator.workers.supervisor import POLL_SECONDS, Died
from fabriclab.orchestrator.workers.wakeup import Wakeup
from fabriclab.runtime.ipc.auth import CurveAuthenticator
from fabriclab.runtime.ipc.handshake import AgentHello, Assignment, Dismissal, Versioned, own_version
from fabriclab.runtime.ipc.sockets import MessageSocket, TcpMessageSocket

# How long an agent's connection may be broken before its worker counts as dead.
_RECONNECT_SECONDS = 3
_MAX_MESSAGE_BYTES = 2**20
_LINGER_SECONDS = 0.3


@dataclass
class _Slot:
    agent: bytes | None = None
    host: str | None = None
    # The process that counts as alive.
    life: int | None = None
    is_being_killed: bool = False
    disconnected_since: float = math.inf

    @property
    def is_disconnected(self) -> bool:
        return self.disconnected_since < math.inf

    def has_ended_by(self, hello: AgentHello) -> bool:
        """Whether the agent's hello shows that the process which counts as alive is not."""
        if self.life is None:
            return False
        if hello.life == self.life:
            return bool(hello.ended)
        # The agent has not started this process, and never will if it was told to kill it.
        return self.is_being_killed


class Agents:
    message_socket: MessageSocket

    def __init__(
        self,
        authenticator: CurveAuthenticator,
        address: str,
        names: list[str],
        complain: Callable[[str], None],
    ) -> None:
        self.rejoined: set[int] = set()
        self._names = names
        self._complain = complain
        self._slots = [_Slot() for _ in names]
        self._deaths: list[Died] = []
        # It is also set after each send. ZeroMQ's descriptor is edge-triggered, and a send can clear it.
        self._wakeup = Wakeup()
        self._someone_hung_up = False
        self._socket = authenticator.context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.router_handover = True
        self._socket.backlog = 4096
        self.port = authenticator.listen(
            self._socket, address, ("worker",), _MAX_MESSAGE_BYTES, self._on_hang_up
        )
        # Lives count up from a random start, so an earlier orchestrator's worker is never taken for ours.
        own_life = secrets.randbits(30) << 32
        host = address.rpartition(":")[0]
        self._message_socket = TcpMessageSocket(authenticator, own_life, host, complain)
        self.message_socket = self._message_socket
        self.descriptors = [self._socket.fileno(), self._wakeup.descriptor]

    @property
    def needs_polling(self) -> bool:
        return any(slot.is_disconnected for slot in self._slots)

    def host_of(self, worker: int) -> str | None:
        return self._slots[worker].host

    def start(self, lives: Mapping[int, int]) -> None:
        for worker, life in lives.items():
            self._slots[worker].life = life
            self._slots[worker].is_being_killed = False
            if self._slots[worker].agent is None:
                self._vacate(worker, "has no worker to run in")
            self._send_assignment(worker)
        self._wakeup.set()

    def kill(self, worker: int) -> None:
        self._slots[worker].is_being_killed = True
        self._send_assignment(worker)
        self._wakeup.set()

    def take_deaths(self) -> list[Died]:
        self._wakeup.clear()
        hung_up = self._someone_hung_up
        self._someone_hung_up = False
        for worker, slot in enumerate(self._slots):
            # ZeroMQ does not say which agent has hung up, so each is probed with a message.
            if hung_up or slot.is_disconnected:
                self._send_assignment(worker)
            if time.monotonic() - slot.disconnected_since > _RECONNECT_SECONDS:
                self._vacate(worker, "went with its container or host")
        while self._socket.poll(0):
            agent, raw, *_ = self._socket.recv_multipart()
            self._on_message(agent, raw)
        deaths = self._deaths
        self._deaths = []
        return deaths

    def watch(self, late: Collection[int], polls: int, limit: float) -> Collection[int]:
        """Polls every worker, since one that has answered can still owe the others a batch."""
        self._message_socket.poll(everyone=True)
        waited = polls * POLL_SECONDS
        now = time.monotonic()
        silences = {
            worker: min(waited, now - self._message_socket.heard_at(slot.life))
            for worker, slot in enumerate(self._slots)
            if slot.life is not None
        }
        for worker, silence in silences.items():
            if silence >= limit:
                self._vacate(worker, f"did not answer for {limit:g} s of wall time")
        for worker in late:
            if waited >= 2 * limit:
                self._vacate(worker, "could not reach its neighbours")
            self._send_assignment(worker)
        self._wakeup.set()
        return [worker for worker, silence in silences.items() if silence > 2 * POLL_SECONDS] or late

    def _on_message(self, agent: bytes, raw: bytes) -> None:
        try:
            version = msgspec.msgpack.decode(raw, type=Versioned).fabriclab
            hello = msgspec.msgpack.decode(raw, type=AgentHello) if version == own_version() else None
        except msgspec.DecodeError as error:
            self._complain(f"dropped a malformed message from a worker: {error}")
            return
        if hello is None:
            self._refuse(
                agent,
                f"it has fabriclab {version:.40}, and the orchestrator {own_version()}; install one",
            )
        elif (worker := self._slot_for(agent, hello)) is not None:
            self._on_hello(worker, agent, hello)

    def _slot_for(self, agent: bytes, hello: AgentHello) -> int | None:
        for worker, slot in enumerate(self._slots):
            if slot.agent == agent:
                return worker
        names = [name.lower() for name in self._names]
        wanted = [
            worker for worker, name in enumerate(names) if hello.name is None or hello.name.lower() == name
        ]
        # An agent that has been started again may be here before its predecessor is missed.
        for worker in sorted(wanted, key=lambda each: self._slots[each].agent is not None):
            self._send_assignment(worker)
            if self._slots[worker].agent is None or self._slots[worker].is_disconnected:
                return worker
        if wanted:
            self._refuse(agent, f"the cluster already has {hello.name or f'all its {len(names)} workers'}")
        else:
            self._refuse(
                agent, f"the cluster has no worker '{hello.name}'; {suggest(hello.name or '', names)}"
            )
        return None

    def _on_hello(self, worker: int, agent: bytes, hello: AgentHello) -> None:
        slot = self._slots[worker]
        if slot.agent != agent:
            self._vacate(worker, "went with its container or host")
            self._slots[worker] = _Slot(agent, hello.host)
            self.rejoined.add(worker)
        elif slot.has_ended_by(hello):
            how = hello.ended or "never started"
            self._deaths.append(Died(worker, how, from_outside="SIGKILL" in how or "SIGTERM" in how))
            slot.life = None
        self._send_assignment(worker)

    def _vacate(self, worker: int, how: str) -> None:
        """Counts the worker as dead. An agent that was only slow will end the process, and join again."""
        slot = self._slots[worker]
        self._slots[worker] = _Slot()
        if slot.life is not None:
            self._deaths.append(Died(worker, how, from_outside=True))
        if slot.agent is not None:
            self._send(slot.agent, self._assignment(worker, life=None))

    def _send_assignment(self, worker: int) -> None:
        slot = self._slots[worker]
        if slot.agent is None:
            return
        life = None if slot.is_being_killed else slot.life
        if self._send(slot.agent, self._assignment(worker, life)):
            slot.disconnected_since = math.inf
        elif not slot.is_disconnected:
            slot.disconnected_since = time.monotonic()

    def _assignment(self, worker: int, life: int | None) -> Assignment:
        return Assignment(
            name=self._names[worker],
            life=life,
            orchestrator=self._message_socket.life,
            port=self._message_socket.port,
        )

    def _refuse(self, agent: bytes, reason: str) -> None:
        self._complain(f"refused a worker: {reason}")
        self._send(agent, Dismissal(reason))

    def _send(self, agent: bytes, order: Assignment | Dismissal) -> bool:
        """Returns whether the agent is connected. One whose queue is full still is."""
        try:
            self._socket.send_multipart([agent, msgspec.msgpack.encode(order)], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True

    def _on_hang_up(self) -> None:
        """Runs on the authenticator's thread, which hears of it a moment before the socket does."""
        time.sleep(0.02)
        self._someone_hung_up = True
        self._wakeup.set()

    def close(self) -> None:
        for slot in self._slots:
            if slot.agent is not None:
                self._send(slot.agent, Dismissal(None))
        time.sleep(_LINGER_SECONDS)
        self.message_socket.close()
