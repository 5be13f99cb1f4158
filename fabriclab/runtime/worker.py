"""A worker process: a host, with ZeroMQ sockets around it and uvloop to drive them."""

from __future__ import annotations

import asyncio
import traceback
from collections import Counter, deque
from functools import partial

import uvloop
import zmq

from fabriclab.runtime.folder import Board, RunFolder
from fabriclab.runtime.host import Host
from fabriclab.runtime.protocol import (
    Answer,
    Batch,
    Crashed,
    Grant,
    Listening,
    Request,
    Setup,
    Signed,
    decode_for_worker,
    encode,
)
from fabriclab.runtime.sockets import Inbox, Outbox

_ORCHESTRATOR = -1


def serve(number: int, folder: RunFolder, board: Board, lifeline: int) -> None:
    """Runs until killed, or until `lifeline`, a pipe from the launcher, closes."""

    async def until_orphaned() -> None:
        loop = asyncio.get_running_loop()
        work = loop.create_task(_Worker(number, folder, board).run())
        loop.add_reader(lifeline, work.cancel)
        await work

    # Not `uvloop.run`, which would take over SIGINT.
    uvloop.new_event_loop().run_until_complete(until_orphaned())


class _Worker:
    def __init__(self, number: int, folder: RunFolder, board: Board) -> None:
        self._number = number
        self._folder = folder
        self._board = board
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._inbox = Inbox(context, folder.worker_address(number))
        self._outbox = Outbox(context)
        self._outbox.connect([(_ORCHESTRATOR, folder.control_address)])
        self._requests: deque[Request] = deque()
        self._batches_from: Counter[int] = Counter()

    async def run(self) -> None:
        self._inbox.attach_to_running_loop()
        self._answer(Listening())
        try:
            await self._serve()
        except asyncio.CancelledError:
            raise
        except BaseException:
            self._answer(Crashed(traceback.format_exc()))
            # Exiting could lose that message.
            await asyncio.Event().wait()

    async def _serve(self) -> None:
        setup = decode_for_worker(await self._inbox.receive())
        assert isinstance(setup, Setup)
        neighbours = sorted(set(setup.remote.values()))
        self._outbox.connect((worker, self._folder.worker_address(worker)) for worker in neighbours)
        host = Host(setup, partial(self._board.show, self._number))
        self._answer(host.answer(setup))
        while True:
            while not self._requests:
                await self._receive(host)
            request = self._requests.popleft()
            if isinstance(request, Grant):
                for worker, count in request.batches.items():
                    while self._batches_from[worker] < count:
                        await self._receive(host)
            answer = host.answer(request)
            for worker, arrivals in host.outboxes.items():
                self._outbox.send(worker, encode(Batch(self._number, arrivals)))
            host.outboxes.clear()
            self._answer(answer)

    async def _receive(self, host: Host) -> None:
        message = decode_for_worker(await self._inbox.receive())
        if isinstance(message, Batch):
            self._batches_from[message.worker] += 1
            host.accept(message.arrivals)
        else:
            self._requests.append(message)

    def _answer(self, answer: Answer) -> None:
        self._outbox.send(_ORCHESTRATOR, encode(Signed(self._number, answer)))
