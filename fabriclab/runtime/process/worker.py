"""A worker process: one logical process after another, with ZeroMQ around it, driven by uvloop."""

from __future__ import annotations

import asyncio
import gc
import os
import traceback
from collections import deque
from collections.abc import Callable

import msgspec
import uvloop

from fabriclab.core.errors import ProgramError
from fabriclab.runtime.ipc.sockets import MessageSocket
from fabriclab.runtime.logical_process import LogicalProcess
from fabriclab.runtime.protocol import (
    Answer,
    Batch,
    Complaint,
    Crashed,
    Finish,
    Forsake,
    Grant,
    Listening,
    Neighbour,
    Request,
    Setup,
    decode_for_worker,
    encode,
)

_POLL_SECONDS = 0.25


class Worker:
    _message_socket: MessageSocket

    def __init__(self, orchestrator: int, running: Callable[[int | None], None] = lambda _: None) -> None:
        """`orchestrator` is its life, and `running` hears whose program has the processor."""
        self._orchestrator = orchestrator
        self._running = running
        self._loop = uvloop.new_event_loop()
        self._changed = asyncio.Event()
        self._will_poll = False
        self._logical_process: LogicalProcess | None = None
        # The workers that its devices have cables to.
        self._wired: set[int] = set()
        self._requests: deque[Request] = deque()
        # The life of each neighbour, and by life the batches that have come but that no grant has named yet.
        self._lives: dict[int, int] = {}
        self._batches: dict[int, deque[Batch]] = {}

    def complain(self, text: str) -> None:
        """Sends a line to the cluster's log. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._tell, Complaint(text))

    def serve(self, message_socket: MessageSocket, orchestrator_address: str, lifeline: int) -> None:
        """Runs until killed, or until the pipe `lifeline` closes."""
        self._message_socket = message_socket
        message_socket.connect(self._orchestrator, orchestrator_address, "orchestrator")
        self._tell(Listening(message_socket.address, os.getpid()))
        # Not `uvloop.run`, which would take over SIGINT.
        work = self._loop.create_task(self._work())
        self._loop.add_reader(lifeline, work.cancel)
        self._loop.add_reader(message_socket.descriptor, self._changed.set)
        self._loop.run_until_complete(work)

    async def _work(self) -> None:
        try:
            while True:
                await self._do_job()
                # A job's tensors hang in reference cycles. They are collected a little later, since a worker
                # that was started for one job is about to be killed anyway.
                self._loop.call_later(_POLL_SECONDS, self._collect)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            is_users = isinstance(error, ProgramError)
            self._tell(Crashed(str(error) if is_users else traceback.format_exc(), is_users))
            # Exiting could lose that message.
            await asyncio.Event().wait()

    async def _do_job(self) -> None:
        request = await self._next_request()
        while not isinstance(request, Setup):
            self.complain(f"dropped a {type(request).__name__} that came between jobs")
            request = await self._next_request()
        self._wired = set(request.remote.values())
        for neighbour in request.neighbours:
            self._meet(neighbour)
        logical_process = LogicalProcess(request, self._running)
        self._logical_process = logical_process
        await self._obey(logical_process, request)
        while not isinstance(request, Finish):
            request = await self._next_request()
            await self._obey(logical_process, request)
        self._logical_process = None

    async def _obey(self, logical_process: LogicalProcess, request: Request) -> None:
        if isinstance(request, Grant):
            for worker, count in request.batches.items():
                await self._take_batches(logical_process, worker, count)
        answer = logical_process.answer(request)
        for worker, arrivals in logical_process.outboxes.items():
            if worker in self._lives:
                self._message_socket.send(self._lives[worker], encode(Batch(arrivals)))
        logical_process.outboxes.clear()
        self._tell(answer)

    async def _next_request(self) -> Request:
        while not self._requests:
            await self._receive()
        return self._requests.popleft()

    async def _take_batches(self, logical_process: LogicalProcess, worker: int, count: int) -> None:
        while count and worker in self._lives:
            if waiting := self._batches.get(self._lives[worker]):
                logical_process.accept(waiting.popleft().arrivals)
                count -= 1
            else:
                await self._receive()

    async def _receive(self) -> None:
        while (taken := self._message_socket.take()) is None:
            await self._changed.wait()
            self._changed.clear()
        sender, raw = taken
        try:
            message = decode_for_worker(raw)
        except msgspec.DecodeError as error:
            self.complain(f"dropped a malformed message: {error}")
            return
        if isinstance(message, Batch):
            self._batches.setdefault(sender, deque()).append(message)
        elif isinstance(message, Forsake):
            self._forsake(message.worker)
        elif isinstance(message, Neighbour):
            self._meet(message)
        else:
            self._requests.append(message)

    def _meet(self, neighbour: Neighbour) -> None:
        if neighbour.worker in self._wired:
            self._lives[neighbour.worker] = neighbour.life
            self._message_socket.connect(neighbour.life, neighbour.address, "worker")

    def _forsake(self, worker: int) -> None:
        life = self._lives.pop(worker, None)
        if life is not None:
            self._message_socket.forget(life)
            self._batches.pop(life, None)
            if self._logical_process:
                self._logical_process.forsake(worker)

    def _tell(self, news: Answer | Complaint) -> None:
        self._message_socket.send(self._orchestrator, encode(news))
        self._plan_poll()

    def _plan_poll(self) -> None:
        if not self._will_poll and self._message_socket.needs_polling:
            self._will_poll = True
            self._loop.call_later(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        self._will_poll = False
        self._message_socket.poll()
        self._plan_poll()

    def _collect(self) -> None:
        if self._logical_process is None:
            gc.collect()
