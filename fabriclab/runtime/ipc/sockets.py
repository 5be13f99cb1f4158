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
from enum import IntEnum
from typing import NamedTuple, assert_never

import zmq

from fabriclab.core.errors import FabricError
from fabriclab.core.recent import RecentKeys
from fabriclab.runtime.ipc.auth import Context, CurveAuthenticator, dial_as

MAX_TCP_BYTES = 2**30

_DONT_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_HEADER = struct.Struct("<BQQQQ")


class _Kind(IntEnum):
    DATA = 0
    # Asks for an ACK, or for a NACK if messages are missing.
    POLL = 1
    ACK = 2
    NACK = 3


_KINDS = frozenset(_Kind)


class _Header(NamedTuple):
    kind: _Kind
    sender: int
    receiver: int
    # How many messages the sender had sent to the receiver before this, and how many it has had from it.
    sent: int
    received: int


def _open(context: Context, kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    # No high-water marks: the clock's windows already bound what can be under way.
    socket.sndhwm = 0
    socket.rcvhwm = 0
    socket.linger = 0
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
        # It signals only that something has changed, so always `take` until None before waiting on it.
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
        self._post(life, _HEADER.pack(_Kind.DATA, self.life, life, 0, 0) + message)

    def _post(self, life: int, frame: bytes) -> None:
        self._outbox.send(b"to%d" % life, _MORE)
        self._outbox.send(frame)

    def take(self) -> tuple[int, memoryview] | None:
        """The sender and its message, if one is there."""
        while self._inbox.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            frame = self._inbox.recv(_DONT_WAIT)
            header = _Header._make(_HEADER.unpack_from(frame)) if len(frame) >= _HEADER.size else None
            if header is None or header.kind not in _KINDS or header.receiver != self.life:
                self._complain(f"dropped {len(frame):,} bytes that are no message for this process")
            elif header.sender not in self._gone and self._accepts(header):
                return header.sender, memoryview(frame)[_HEADER.size :]
        return None

    def _accepts(self, header: _Header) -> bool:
        """Whether this is its sender's next message."""
        return True


@dataclass(slots=True)
class _Stream:
    """The messages to and from one process."""

    sent: int = 0
    received: int = 0
    unacknowledged: deque[bytes] = field(default_factory=deque)
    # How many had been sent at the last poll. Newer ones may simply be on their way.
    overdue: int = 0
    heard_at: float = 0

    @property
    def acknowledged(self) -> int:
        return self.sent - len(self.unacknowledged)


class TcpMessageSocket(MessageSocket):
    def __init__(
        self, authenticator: CurveAuthenticator, life: int, host: str, complain: Callable[[str], None]
    ) -> None:
        super().__init__(authenticator.context, life, complain)
        self.port = authenticator.listen(
            self._inbox, f"{host}:0", ("worker", "orchestrator"), MAX_TCP_BYTES + 2**10
        )
        self.address = f"tcp://{host}:{self.port}"
        self._key = authenticator.key
        self._streams: dict[int, _Stream] = {}

    @property
    def needs_polling(self) -> bool:
        return any(stream.unacknowledged for stream in self._streams.values())

    def heard_at(self, life: int) -> float:
        return self._streams[life].heard_at if life in self._streams else 0

    def poll(self, *, everyone: bool = False) -> None:
        for life in self._addresses:
            stream = self._stream(life)
            if stream.acknowledged < stream.overdue or everyone:
                # A worker's first message says where it listens, so without that no answer can come.
                if stream.sent == len(stream.unacknowledged) == 1 and not stream.heard_at:
                    self._post(life, stream.unacknowledged[0])
                self._post(life, self._header(_Kind.POLL, life))
            stream.overdue = stream.sent

    def connect(self, life: int, address: str, role: str) -> None:
        dial_as(self._outbox, self._key, role)
        super().connect(life, address, role)

    def forget(self, life: int) -> None:
        self._streams.pop(life, None)
        super().forget(life)

    def send(self, life: int, message: bytes) -> None:
        if len(message) > MAX_TCP_BYTES:
            raise FabricError(f"a message of {len(message):,} bytes is over the limit of 1 GiB on TCP")
        stream = self._stream(life)
        stream.unacknowledged.append(self._header(_Kind.DATA, life) + message)
        stream.sent += 1
        self._post(life, stream.unacknowledged[-1])

    def _stream(self, life: int) -> _Stream:
        if life not in self._streams:
            self._streams[life] = _Stream()
        return self._streams[life]

    def _header(self, kind: _Kind, life: int) -> bytes:
        stream = self._stream(life)
        return _HEADER.pack(kind, self.life, life, stream.sent, stream.received)

    def _accepts(self, header: _Header) -> bool:
        sender = header.sender
        stream = self._stream(sender)
        stream.heard_at = time.monotonic()
        while stream.unacknowledged and stream.acknowledged < header.received:
            stream.unacknowledged.popleft()
        match header.kind:
            case _Kind.DATA:
                if header.sent == stream.received:
                    stream.received += 1
                    return True
            case _Kind.POLL:
                if sender in self._addresses:
                    answer = _Kind.NACK if header.sent > stream.received else _Kind.ACK
                    self._post(sender, self._header(answer, sender))
            case _Kind.NACK:
                # An old NACK may ask for what has been acknowledged since.
                if stream.unacknowledged and header.received == stream.acknowledged:
                    self._resend(sender, stream)
            case _Kind.ACK:
                pass
            case _:
                assert_never(header.kind)
        return False

    def _resend(self, life: int, stream: _Stream) -> None:
        self._complain(f"a connection broke, so {len(stream.unacknowledged)} messages are sent again")
        for frame in stream.unacknowledged:
            self._post(life, frame)
