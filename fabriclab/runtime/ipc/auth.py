"""Everything on TCP goes through here: CURVE on every connection, and only known keys let in."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Collection

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from fabriclab.core.errors import ConfigError
from fabriclab.runtime.ipc.keys import Key

Context = zmq.Context[zmq.Socket[bytes]]

_FAILURES = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# TCP's keepalive notices a peer whose host has vanished.
_KEEPALIVE_IDLE_SECONDS = 20
_KEEPALIVE_INTERVAL_SECONDS = 5
_KEEPALIVE_TRIES = 4
# The status codes of ZAP, ZeroMQ's authentication protocol.
_ZAP_SUCCESS = b"200"
_ZAP_FAILURE = b"400"


def dial_as(socket: zmq.Socket[bytes], key: Key, server_role: str) -> None:
    """Sets the keys for the connections that `socket` makes from now on."""
    socket.curve_secretkey = key.secret.encode()
    socket.curve_publickey = key.publics[key.role].encode()
    socket.curve_serverkey = key.publics[server_role].encode()
    _keep_alive(socket)


def _keep_alive(socket: zmq.Socket[bytes]) -> None:
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = _KEEPALIVE_IDLE_SECONDS
    socket.tcp_keepalive_intvl = _KEEPALIVE_INTERVAL_SECONDS
    socket.tcp_keepalive_cnt = _KEEPALIVE_TRIES


class CurveAuthenticator:
    """Guards the listening sockets of one ZeroMQ context, on a thread that lasts as long as the process.

    Without an authenticator, CURVE would encrypt, and let any key in.
    """

    def __init__(self, key: Key, complain: Callable[[str], None]) -> None:
        self.context: Context = zmq.Context()
        self.key = key
        self._complain = complain
        self._roles = {public.encode(): role for role, public in key.publics.items()}
        self._zap = self.context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._domains = itertools.count()
        # By a listening socket's ZAP domain: the roles that it lets in.
        self._admitted: dict[bytes, Collection[str]] = {}
        self._monitors: dict[zmq.Socket[bytes], Callable[[], None]] = {}

    def listen(
        self,
        socket: zmq.Socket[bytes],
        address: str,
        roles: Collection[str],
        max_bytes: int,
        on_hang_up: Callable[[], None] = lambda: None,
    ) -> int:
        """Binds HOST:PORT, where port 0 is any, and gives the port. All calls come before `open`."""
        socket.curve_server = True
        socket.curve_secretkey = self.key.secret.encode()
        domain = b"%d" % next(self._domains)
        socket.zap_domain = domain
        socket.maxmsgsize = max_bytes
        _keep_alive(socket)
        self._admitted[domain] = roles
        self._monitors[socket.get_monitor_socket(_FAILURES | zmq.EVENT_DISCONNECTED)] = on_hang_up
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise ConfigError(
                f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}; name another"
            ) from None
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def open(self) -> None:
        threading.Thread(target=self._guard, name="authenticator", daemon=True).start()

    def _guard(self) -> None:
        poller = zmq.Poller()
        for socket in (self._zap, *self._monitors):
            poller.register(socket, zmq.POLLIN)
        while True:
            for socket, _ in poller.poll():
                if socket is self._zap:
                    self._answer_zap_request()
                elif recv_monitor_message(socket)["event"] == zmq.EVENT_DISCONNECTED:
                    self._monitors[socket]()
                else:
                    self._complain("dropped a connection that did not speak CURVE with this cluster's key")

    def _answer_zap_request(self) -> None:
        version, request_id, domain, address, _, mechanism, *credentials = self._zap.recv_multipart()
        role = self._roles.get(z85.encode(credentials[0]), "") if mechanism == b"CURVE" else ""
        is_admitted = role in self._admitted.get(domain, ())
        if not is_admitted:
            which = f"the {role}" if role else "an unknown"
            self._complain(f"refused {which} key from {address.decode()}")
        status = _ZAP_SUCCESS if is_admitted else _ZAP_FAILURE
        self._zap.send_multipart([version, request_id, status, b"", role.encode(), b""])
