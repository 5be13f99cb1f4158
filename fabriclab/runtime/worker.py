"""A worker process: a host, with ZeroMQ sockets around it and uvloop to drive them."""

from __future__ import annotations

import asyncio
import traceback
from collections import deque
from functools import partial

import uvloop
import zmq

from fabriclab.runtime.folder import Board, RunFolder
from fabriclab.runtime.host import Host
from fabriclab.runtime.protocol import (
    Answer,
    Batch,
    Crashed,
    Forsake,
    Grant,
    Listening,
    Reconnect,
    Request,
    Setup,
    Signed,
    decode_for_worker,
    encode,
)
from fabriclab.runtime.sockets import Inbox, Outbox

_ORCHESTRATOR = -1


def serve(number: int, incarnation: int, folder: RunFolder, board: Board, lifeline: int) -> None:
    """Runs until killed, or until `lifeline`, a pipe from the launcher, closes."""

    async def until_orphaned() -> None:
        loop = asyncio.get_running_loop()
        work = loop.create_task(_Worker(number, incarnation, folder, board).run())
        loop.add_reader(lifeline, work.cancel)
        await work

    # Not `uvloop.run`, which would take over SIGINT.
    uvloop.new_event_loop().run_until_complete(until_orphaned())


class _Worker:
    def __init__(self, number: int, incarnation: int, folder: RunFolder, board: Board) -> None:
        self._number = number
        self._incarnation = incarnation
        self._folder = folder
        self._board = board
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._inbox = Inbox(context, folder.worker_address(number, incarnation))
        self._outbox = Outbox(context)
        self._outbox.connect(_ORCHESTRATOR, folder.control_address)
        self._wired: set[int] = set()
        self._requests: deque[Request] = deque()
        # By live neighbour: its incarnation, and the batches that have come but that no grant has named yet.
        self._neighbours: dict[int, tuple[int, deque[Batch]]] = {}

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
        self._wired = set(setup.remote.values())
        for worker in sorted(self._wired):
            self._connect(worker, setup.incarnations.get(worker, 0))
        host = Host(setup, partial(self._board.show, self._number))
        self._answer(host.answer(setup))
        while True:
            while not self._requests:
                await self._receive(host)
            request = self._requests.popleft()
            if isinstance(request, Grant):
                for worker, count in request.batches.items():
                    await self._take_batches(host, worker, count)
            answer = host.answer(request)
            for worker, arrivals in host.outboxes.items():
                self._outbox.send(worker, encode(Batch(self._number, self._incarnation, arrivals)))
            host.outboxes.clear()
            self._answer(answer)

    async def _take_batches(self, host: Host, worker: int, count: int) -> None:
        while count and worker in self._neighbours:
            if waiting := self._neighbours[worker][1]:
                host.accept(waiting.popleft().arrivals)
                count -= 1
            else:
                await self._receive(host)

    async def _receive(self, host: Host) -> None:
        message = decode_for_worker(await self._inbox.receive())
        if isinstance(message, Batch):
            incarnation, waiting = self._neighbours.get(message.worker, (-1, deque()))
            if message.incarnation == incarnation:
                waiting.append(message)
        elif isinstance(message, Forsake):
            if self._neighbours.pop(message.worker, None):
                host.forsake(message.worker)
        elif isinstance(message, Reconnect):
            self._connect(message.worker, message.incarnation)
        else:
            self._requests.append(message)

    def _connect(self, worker: int, incarnation: int) -> None:
        if worker in self._wired:
            self._outbox.connect(worker, self._folder.worker_address(worker, incarnation))
            self._neighbours[worker] = (incarnation, deque())

    def _answer(self, answer: Answer) -> None:
        self._outbox.send(_ORCHESTRATOR, encode(Signed(self._number, self._incarnation, answer)))
