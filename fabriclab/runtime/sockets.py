"""ZeroMQ sockets, set up so that nothing is dropped silently."""

from __future__ import annotations

import asyncio
import itertools

import zmq

_DONT_WAIT, _MORE, _EVENTS, _READABLE = int(zmq.DONTWAIT), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)

Context = zmq.Context[zmq.Socket[bytes]]


def _open(context: Context, kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    # No high-water marks: the clock's windows already bound what can be under way.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.backlog = 4096
    socket.reconnect_ivl = 10
    return socket


class Inbox:
    """One listening socket for all senders."""

    def __init__(self, context: Context, address: str) -> None:
        self._socket = _open(context, zmq.DEALER)
        self._socket.bind(address)
        # Signals only that something changed, so always `take` until None before waiting on it.
        self.descriptor = self._socket.fileno()

    def take(self) -> bytes | None:
        if self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            return self._socket.recv(_DONT_WAIT)
        return None

    async def receive(self) -> bytes:
        while (message := self.take()) is None:
            await self._changed.wait()
            self._changed.clear()
        return message

    def attach_to_running_loop(self) -> None:
        self._changed = asyncio.Event()
        asyncio.get_running_loop().add_reader(self.descriptor, self._changed.set)


class Outbox:
    """One socket for all receivers: a socket each would cost a big switch three times the descriptors."""

    def __init__(self, context: Context) -> None:
        self._socket = _open(context, zmq.ROUTER)
        self._socket.router_mandatory = True
        self._serials = itertools.count()
        self._names: dict[int, bytes] = {}
        self._addresses: dict[int, str] = {}

    def connect(self, peer: int, address: str) -> None:
        if peer in self._addresses:
            self._socket.disconnect(self._addresses[peer])
        self._addresses[peer] = address
        self._names[peer] = self._socket.connect_routing_id = b"to%d" % next(self._serials)
        self._socket.connect(address)

    def send(self, peer: int, message: bytes) -> None:
        self._socket.send(self._names[peer], _MORE)
        self._socket.send(message)
