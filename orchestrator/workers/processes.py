"""A pool of worker processes, wherever they run. It sends requests, gathers answers and notices deaths."""

from __future__ import annotations

import itertools
import select
import time
from collections.abc import Callable, Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from fabriclab.core.errors import FabricError, ProgramError
from fabriclab.orchestrator.workers.supervisor import POLL_SECONDS, Died, Supervisor
from fabriclab.runtime.protocol import (
    Answer,
    Complaint,
    Crashed,
    Forsake,
    Listening,
    Neighbour,
    Request,
    Setup,
    decode_answer,
    encode,
)

# Processes that start together may share few cores, so the stall limit is granted once for so many of them.
_STARTS_PER_STALL_LIMIT = 8


class WorkerProcesses:
    def __init__(
        self, supervisor: Supervisor, names: list[str], stall_seconds: float, complain: Callable[[str], None]
    ) -> None:
        # It is called now and then during a long wait, and may raise to end the wait.
        self.on_idle: Callable[[], None] = lambda: None
        # It is called as soon as a worker is found dead that was not told to end.
        self.on_death: Callable[[Died], None] = lambda _: None
        self.stall_seconds = stall_seconds
        self.names = names
        self.pids: dict[int, int] = {}
        self.waiting_for: Collection[int] = ()
        self._supervisor = supervisor
        self._message_socket = supervisor.message_socket
        self._complain = complain
        self._new_lives = itertools.count(self._message_socket.life + 1)
        # The worker of each process that was started and has not died, by its life.
        self._worker_of: dict[int, int] = {}
        # The workers whose process has opened its socket.
        self._listening: dict[int, Neighbour] = {}
        self._answers: dict[int, Answer] = {}
        self._being_killed: set[int] = set()
        self._deaths: dict[int, str] = {}
        self._poller = select.poll()
        for descriptor in (self._message_socket.descriptor, *supervisor.descriptors):
            self._poller.register(descriptor, select.POLLIN)

    def is_alive(self, worker: int) -> bool:
        return worker in self._listening

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        answers = self._answers
        answers.clear()
        for worker, request in requests.items():
            if isinstance(request, Setup):
                far_ends = sorted(set(request.remote.values()))
                neighbours = [self._listening[far] for far in far_ends if far in self._listening]
                request = replace(request, neighbours=neighbours)
            if worker in self._listening:
                self._message_socket.send(self._listening[worker].life, encode(request))
        self._wait_for(requests, lambda worker: worker in answers or worker not in self._listening)
        return {worker: answers[worker] for worker in requests if worker in self._listening}

    def take_deaths(self) -> dict[int, str]:
        deaths = self._deaths
        self._deaths = {}
        return deaths

    def kill(self, workers: Collection[int]) -> bool:
        self._being_killed = {worker for worker in workers if worker in self._listening}
        for worker in sorted(self._being_killed):
            self._supervisor.kill(worker)
        self._wait_for(list(self._being_killed), lambda worker: worker not in self._listening)
        return True

    def start(self, workers: Collection[int]) -> None:
        lives = {worker: next(self._new_lives) for worker in workers if worker not in self._listening}
        if not lives:
            return
        others = list(self._listening)
        self._worker_of |= {life: worker for worker, life in lives.items()}
        self._supervisor.start(lives)
        self._wait_for(
            lives,
            lambda worker: worker in self._listening or lives[worker] not in self._worker_of,
            patience=max(1, len(lives) // _STARTS_PER_STALL_LIMIT),
        )
        for worker in filter(self.is_alive, lives):
            self._notify(others, self._listening[worker])

    def idle(self, descriptor: int, seconds: float | None) -> None:
        """Waits between jobs, until a worker needs attention, `descriptor` is readable or time is up."""
        self._take_answers()
        if self._message_socket.needs_polling or self._supervisor.needs_polling:
            seconds = min(seconds or POLL_SECONDS, POLL_SECONDS)
        self._poller.register(descriptor, select.POLLIN)
        try:
            if not self._poller.poll(None if seconds is None else seconds * 1000):
                self._message_socket.poll()
        finally:
            self._poller.unregister(descriptor)
        self._handle_deaths()

    def _wait_for(self, workers: Iterable[int], is_done: Callable[[int], bool], patience: int = 1) -> None:
        """`patience` multiplies the stall limit."""
        late = list(workers)
        polls = 0
        next_poll = time.monotonic() + POLL_SECONDS
        while True:
            self._take_answers()
            while late and is_done(late[-1]):
                late.pop()
            if not late:
                self.waiting_for = ()
                return
            ready = self._poller.poll(max(0, next_poll - time.monotonic()) * 1000)
            has_only_answers = len(ready) == 1 and ready[0][0] == self._message_socket.descriptor
            if not has_only_answers:
                self._handle_deaths()
            if time.monotonic() >= next_poll:
                late = [worker for worker in late if not is_done(worker)]
                polls += 1
                self.waiting_for = self._supervisor.watch(late, polls, patience * self.stall_seconds)
                self.on_idle()
                next_poll = time.monotonic() + POLL_SECONDS

    def _take_answers(self) -> None:
        while received := self._message_socket.take():
            life, message = received
            worker = self._worker_of.get(life)
            try:
                answer = decode_answer(message)
            except msgspec.DecodeError as error:
                self._complain(f"dropped a malformed message: {error}")
                continue
            if worker is None:
                self._complain("dropped a message from a process that is no worker")
            elif isinstance(answer, Crashed):
                if answer.is_users:
                    raise ProgramError(answer.traceback)
                raise FabricError(f"a bug in fabriclab stopped {self.names[worker]}:\n{answer.traceback}")
            elif isinstance(answer, Complaint):
                self._complain(f"{self.names[worker]}: {answer.text}")
            elif isinstance(answer, Listening):
                self._message_socket.connect(life, answer.address, "worker")
                self._listening[worker] = Neighbour(worker, life, answer.address)
                self.pids[worker] = answer.pid
            else:
                self._answers[worker] = answer

    def _handle_deaths(self) -> None:
        for death in self._supervisor.take_deaths():
            worker = death.worker
            for life in [life for life, each in self._worker_of.items() if each == worker]:
                del self._worker_of[life]
                self._message_socket.forget(life)
                self._listening.pop(worker, None)
                self.pids.pop(worker, None)
                self._notify(self._listening, Forsake(worker))
                if worker in self._being_killed:
                    self._being_killed.remove(worker)
                else:
                    self._deaths[worker] = f"the process of {self.names[worker]} {death.how}"
                    self.on_death(death)

    def _notify(self, workers: Iterable[int], message: Forsake | Neighbour) -> None:
        encoded = encode(message)
        for worker in filter(self.is_alive, workers):
            self._message_socket.send(self._listening[worker].life, encoded)
