"""The worker process that an agent starts."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import sys

import msgspec
from setproctitle import setproctitle

from fabriclab.runtime.ipc.auth import CurveAuthenticator
from fabriclab.runtime.ipc.sockets import TcpMessageSocket
from fabriclab.runtime.process.agent import Briefing
from fabriclab.runtime.process.lifetime import end_with_parent
from fabriclab.runtime.process.worker import Worker


def main() -> None:
    end_with_parent()
    briefing = msgspec.json.decode(sys.stdin.buffer.readline(), type=Briefing)
    assignment = briefing.assignment
    assert assignment.life is not None
    setproctitle(f"fabriclab {assignment.name}")
    # Programs get the empty stdin that they have under a launcher.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    worker = Worker(assignment.orchestrator)
    authenticator = CurveAuthenticator(briefing.key, worker.complain)
    message_socket = TcpMessageSocket(authenticator, assignment.life, briefing.host, worker.complain)
    authenticator.open()
    gc.freeze()
    with contextlib.suppress(asyncio.CancelledError):
        worker.serve(message_socket, f"tcp://{briefing.orchestrator_host}:{assignment.port}", lifeline)
    os._exit(1)


if __name__ == "__main__":
    main()
