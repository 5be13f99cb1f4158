"""Workers in containers or on other hosts, each kept by an agent that has joined over TCP."""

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
_SECONDS_TO_COME_BACK = 3
_MAX_MESSAGE_BYTES = 2**20
_SECONDS_FOR_GOODBYES = 0.3


@dataclass
class _Seat:
    agent: bytes | None = None
    host: str | None = None
    # The process that counts as alive, and whether it has been told to end.
    life: int | None = None
    doomed: bool = False
    away_since: float = math.inf


class Agents:
    message_socket: MessageSocket

    def __init__(
        self, gate: CurveAuthenticator, address: str, names: list[str], complain: Callable[[str], None]
    ) -> None:
        self.rejoined: set[int] = set()
        self._names = names
        self._complain = complain
        self._seats = [_Seat() for _ in names]
        self._deaths: list[Died] = []
        # It is also rung after sending, which can swallow the socket's own signal.
        self._wakeup = Wakeup()
        self._someone_hung_up = False
        self._socket = gate.context.socket(zmq.ROUTER)
        self._socket.router_mandatory = self._socket.router_handover = True
        self._socket.backlog = 4096
        self.port = gate.listen(self._socket, address, ("worker",), _MAX_MESSAGE_BYTES, self._on_hang_up)
        # Far apart, so that a worker of an earlier orchestrator is never taken for one of ours.
        self.message_socket = self._message_socket = TcpMessageSocket(
            gate, secrets.randbits(30) << 32, address.rpartition(":")[0], complain
        )
        self.descriptors = [self._socket.fileno(), self._wakeup.descriptor]

    @property
    def needs_polling(self) -> bool:
        return any(seat.away_since < math.inf for seat in self._seats)

    def host_of(self, worker: int) -> str | None:
        return self._seats[worker].host

    def start(self, lives: Mapping[int, int]) -> None:
        for worker, life in lives.items():
            self._seats[worker].life = life
            self._seats[worker].doomed = False
            if self._seats[worker].agent is None:
                self._lose(worker, "has no worker to run in")
            self._assign(worker)
        self._wakeup.set()

    def kill(self, worker: int) -> None:
        self._seats[worker].doomed = True
        self._assign(worker)
        self._wakeup.set()

    def news(self) -> list[Died]:
        self._wakeup.clear()
        hung_up = self._someone_hung_up
        self._someone_hung_up = False
        for worker, seat in enumerate(self._seats):
            # Nothing says who has hung up, but a message to that one cannot be sent.
            if hung_up or seat.away_since < math.inf:
                self._assign(worker)
            if time.monotonic() - seat.away_since > _SECONDS_TO_COME_BACK:
                self._lose(worker, "went with its container or host")
        while self._socket.poll(0):
            agent, raw, *_ = self._socket.recv_multipart()
            self._hear(agent, raw)
        deaths = self._deaths
        self._deaths = []
        return deaths

    def watch(self, late: Collection[int], polls: int, limit: float) -> Collection[int]:
        """All are asked, since one that has answered can still hold up others with a batch."""
        self._message_socket.poll(everyone=True)
        waited = polls * POLL_SECONDS
        now = time.monotonic()
        silences = {
            worker: min(waited, now - self._message_socket.heard_at(seat.life))
            for worker, seat in enumerate(self._seats)
            if seat.life is not None
        }
        for worker, silence in silences.items():
            if silence >= limit:
                self._lose(worker, f"did not answer for {limit:g} s of wall time")
        for worker in late:
            if waited >= 2 * limit:
                self._lose(worker, "could not reach its neighbours")
            self._assign(worker)
        self._wakeup.set()
        return [worker for worker, silence in silences.items() if silence > 2 * POLL_SECONDS] or late

    def _hear(self, agent: bytes, raw: bytes) -> None:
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
        elif (worker := self._seat_for(agent, hello)) is not None:
            self._hear_from(worker, agent, hello)

    def _seat_for(self, agent: bytes, hello: AgentHello) -> int | None:
        for worker, seat in enumerate(self._seats):
            if seat.agent == agent:
                return worker
        names = [name.lower() for name in self._names]
        wanted = [
            worker for worker, name in enumerate(names) if hello.name is None or hello.name.lower() == name
        ]
        # An agent that has been started again may be here before its predecessor is missed.
        for worker in sorted(wanted, key=lambda each: self._seats[each].agent is not None):
            self._assign(worker)
            if self._seats[worker].agent is None or self._seats[worker].away_since < math.inf:
                return worker
        if wanted:
            self._refuse(agent, f"the cluster already has {hello.name or f'all its {len(names)} workers'}")
        else:
            self._refuse(
                agent, f"the cluster has no worker '{hello.name}'; {suggest(hello.name or '', names)}"
            )
        return None

    def _hear_from(self, worker: int, agent: bytes, hello: AgentHello) -> None:
        seat = self._seats[worker]
        if seat.agent != agent:
            self._lose(worker, "went with its container or host")
            self._seats[worker] = _Seat(agent, hello.host)
            self.rejoined.add(worker)
        elif seat.life is not None and (hello.ended if hello.life == seat.life else seat.doomed):
            how = hello.ended or "never started"
            self._deaths.append(Died(worker, how, "SIGKILL" in how or "SIGTERM" in how))
            seat.life = None
        self._assign(worker)

    def _lose(self, worker: int, how: str) -> None:
        """If its agent is only slow, it will end the process and join again."""
        seat = self._seats[worker]
        self._seats[worker] = _Seat()
        if seat.life is not None:
            self._deaths.append(Died(worker, how, from_outside=True))
        if seat.agent is not None:
            self._send(
                seat.agent,
                Assignment(self._names[worker], None, self._message_socket.life, self._message_socket.port),
            )

    def _assign(self, worker: int) -> None:
        seat = self._seats[worker]
        if seat.agent is not None:
            order = Assignment(
                self._names[worker],
                None if seat.doomed else seat.life,
                self._message_socket.life,
                self._message_socket.port,
            )
            seat.away_since = (
                math.inf if self._send(seat.agent, order) else min(seat.away_since, time.monotonic())
            )

    def _refuse(self, agent: bytes, reason: str) -> None:
        self._complain(f"refused a worker: {reason}")
        self._send(agent, Dismissal(reason))

    def _send(self, agent: bytes, order: Assignment | Dismissal) -> bool:
        try:
            self._socket.send_multipart([agent, msgspec.msgpack.encode(order)], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True

    def _on_hang_up(self) -> None:
        """On the gate's thread. The socket itself learns of it a moment later."""
        time.sleep(0.02)
        self._someone_hung_up = True
        self._wakeup.set()

    def close(self) -> None:
        for seat in self._seats:
            if seat.agent is not None:
                self._send(seat.agent, Dismissal(None))
        time.sleep(_SECONDS_FOR_GOODBYES)
        self.message_socket.close()
