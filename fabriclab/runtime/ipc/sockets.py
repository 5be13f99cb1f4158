"""Messages between the processes of a cluster, each once and in order.

A process goes by its *life*, a number that no other has had, so nothing that was meant for a dead one reaches
its successor. A local socket loses nothing while both ends live. A TCP connection that breaks does, so there
every message is numbered, kept until it is acknowledged, and sent again if it went missing.
"""

from __future__ import annotations

import struct
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import zmq

from fabriclab.core.errors import FabricError
from fabriclab.core.recent import RecentKeys
from fabriclab.runtime.ipc.auth import Context, CurveAuthenticator, dial_as

MAX_TCP_BYTES = 2**30

_DONT_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
# kind, sender, receiver, the message's number, and how many the sender has had from the receiver.
_HEADER = struct.Struct("<BQQQQ")
_DATA, _POLL, _HAVE_ALL, _MISSING = range(4)


def _open(context: Context, kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    # No high-water marks: the clock's windows already bound what can be under way.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.backlog = 4096
    return socket


class MessageSocket:
    """One socket for all senders and one for all receivers: one each would cost a big switch dearly."""

    # Where it listens.
    address: str

    def __init__(self, context: Context, life: int, complain: Callable[[str], None]) -> None:
        self.life = life
        self._complain = complain
        self._inbox = _open(context, zmq.DEALER)
        self._outbox = _open(context, zmq.ROUTER)
        self._outbox.router_mandatory = True
        self._addresses: dict[int, str] = {}
        self._gone = RecentKeys()
        # Signals only that something changed, so always `take` until None before waiting on it.
        self.descriptor = self._inbox.fileno()

    @classmethod
    def local(
        cls, context: Context, life: int, address: str, complain: Callable[[str], None]
    ) -> MessageSocket:
        message_socket = cls(context, life, complain)
        message_socket._inbox.bind(address)
        message_socket._outbox.reconnect_ivl = 10
        message_socket.address = address
        return message_socket

    @property
    def needs_polling(self) -> bool:
        return False

    def poll(self, *, everyone: bool = False) -> None:
        """To be called a few times a second while `needs_polling`."""

    def connect(self, life: int, address: str, role: str) -> None:
        if life not in self._addresses:
            self._addresses[life] = address
            self._outbox.connect_routing_id = b"to%d" % life
            self._outbox.connect(address)

    def forget(self, life: int) -> None:
        self._gone.add(life)
        if life in self._addresses:
            self._outbox.disconnect(self._addresses.pop(life))

    def close(self) -> None:
        self._inbox.close()
        self._outbox.close()

    def send(self, life: int, message: bytes) -> None:
        self._post(life, _HEADER.pack(_DATA, self.life, life, 0, 0) + message)

    def _post(self, life: int, frame: bytes) -> None:
        self._outbox.send(b"to%d" % life, _MORE)
        self._outbox.send(frame)

    def take(self) -> tuple[int, memoryview] | None:
        """The sender and its message, if one is there."""
        while self._inbox.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            frame = self._inbox.recv(_DONT_WAIT)
            header = _HEADER.unpack_from(frame) if len(frame) >= _HEADER.size else None
            if header is None or header[0] > _MISSING or header[2] != self.life:
                self._complain(f"dropped {len(frame):,} bytes that are no message for this process")
            elif header[1] not in self._gone and self._is_next(*header):
                return header[1], memoryview(frame)[_HEADER.size :]
        return None

    def _is_next(self, kind: int, sender: int, receiver: int, number: int, had: int) -> bool:
        return True


@dataclass(slots=True)
class _Ledger:
    sent: int = 0
    received: int = 0
    unacknowledged: deque[bytes] = field(default_factory=deque)
    # How many had been sent at the last poll. Newer ones may simply be on their way.
    overdue: int = 0
    heard_at: float = 0


class TcpMessageSocket(MessageSocket):
    def __init__(
        self, gate: CurveAuthenticator, life: int, host: str, complain: Callable[[str], None]
    ) -> None:
        super().__init__(gate.context, life, complain)
        self.port = gate.listen(self._inbox, f"{host}:0", ("worker", "orchestrator"), MAX_TCP_BYTES + 2**10)
        self.address = f"tcp://{host}:{self.port}"
        self._key = gate.key
        self._ledgers: dict[int, _Ledger] = {}

    @property
    def needs_polling(self) -> bool:
        return any(ledger.unacknowledged for ledger in self._ledgers.values())

    def heard_at(self, life: int) -> float:
        return self._ledgers[life].heard_at if life in self._ledgers else 0

    def poll(self, *, everyone: bool = False) -> None:
        for life in self._addresses:
            ledger = self._ledger(life)
            if ledger.sent - len(ledger.unacknowledged) < ledger.overdue or everyone:
                # A worker's first message says where it listens, so without that no answer can come.
                if ledger.sent == len(ledger.unacknowledged) == 1 and not ledger.heard_at:
                    self._post(life, ledger.unacknowledged[0])
                self._post(life, self._note(_POLL, life))
            ledger.overdue = ledger.sent

    def connect(self, life: int, address: str, role: str) -> None:
        dial_as(self._outbox, self._key, role)
        super().connect(life, address, role)

    def forget(self, life: int) -> None:
        self._ledgers.pop(life, None)
        super().forget(life)

    def send(self, life: int, message: bytes) -> None:
        if len(message) > MAX_TCP_BYTES:
            raise FabricError(f"a message of {len(message):,} bytes is over the limit of 1 GiB on TCP")
        ledger = self._ledger(life)
        ledger.unacknowledged.append(self._note(_DATA, life) + message)
        ledger.sent += 1
        self._post(life, ledger.unacknowledged[-1])

    def _ledger(self, life: int) -> _Ledger:
        return self._ledgers.get(life) or self._ledgers.setdefault(life, _Ledger())

    def _note(self, kind: int, life: int) -> bytes:
        ledger = self._ledger(life)
        return _HEADER.pack(kind, self.life, life, ledger.sent, ledger.received)

    def _is_next(self, kind: int, sender: int, receiver: int, number: int, had: int) -> bool:
        ledger = self._ledger(sender)
        ledger.heard_at = time.monotonic()
        while ledger.unacknowledged and ledger.sent - len(ledger.unacknowledged) < had:
            ledger.unacknowledged.popleft()
        if kind == _DATA and number == ledger.received:
            ledger.received += 1
            return True
        if kind == _POLL and sender in self._addresses:
            self._post(sender, self._note(_MISSING if number > ledger.received else _HAVE_ALL, sender))
        elif kind == _MISSING and ledger.unacknowledged and had == ledger.sent - len(ledger.unacknowledged):
            self._complain(f"a connection broke, so {len(ledger.unacknowledged)} messages are sent again")
            for frame in ledger.unacknowledged:
                self._post(sender, frame)
        return False
