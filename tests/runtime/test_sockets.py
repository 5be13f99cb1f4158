"""Messages over a TCP connection that is cut, with bytes in it, again and again."""

import contextlib
import select
import socket
import threading
import time

from fabriclab.runtime.ipc.auth import CurveAuthenticator
from fabriclab.runtime.ipc.keys import make_keys
from fabriclab.runtime.ipc.sockets import TcpMessageSocket

MESSAGES = [b"%d" % number * 500 for number in range(300)]


@contextlib.contextmanager
def faulty_relay(port, bytes_per_connection):
    """Gives its own port. Each connection ends in mid-message, and takes what was in it along."""

    def relay():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
                    carried = 0
                    while carried < bytes_per_connection:
                        source = select.select([near, far], [], [])[0][0]
                        data = source.recv(4000)
                        (far if source is near else near).sendall(data)
                        carried += len(data) or bytes_per_connection

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=relay, daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


def delivered(seconds, *, polling):
    key, complaints = make_keys()[3], []
    authenticator = CurveAuthenticator(key, complaints.append)
    sender, receiver = (
        TcpMessageSocket(authenticator, life, "127.0.0.1", complaints.append) for life in (1, 2)
    )
    authenticator.open()
    arrived, deadline = [], time.monotonic() + seconds
    with faulty_relay(receiver.port, 200_000) as port:
        sender.connect(2, f"tcp://127.0.0.1:{port}", "worker")
        receiver.connect(1, sender.address, "worker")
        for message in MESSAGES:
            sender.send(2, message)
        while time.monotonic() < deadline and sender.needs_polling:
            while taken := receiver.take():
                arrived.append(bytes(taken[1]))
            sender.take()
            if polling:
                sender.poll()
            time.sleep(0.1)
    sender.close()
    receiver.close()
    return arrived, complaints


def test_each_arrives_once_and_in_order_and_the_break_is_told():
    arrived, complaints = delivered(60, polling=True)
    assert arrived == MESSAGES and any("a connection broke" in each for each in complaints)


def test_without_the_polls_the_break_loses_messages():
    arrived, _ = delivered(1, polling=False)
    assert len(arrived) < len(MESSAGES) and arrived == MESSAGES[: len(arrived)]
