"""The interface to whatever starts and ends worker processes: `LocalWorkers` or `Agents`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from fabriclab.runtime.ipc.sockets import MessageSocket

POLL_SECONDS = 0.25


class Died(NamedTuple):
    worker: int
    # Such as 'was killed by SIGKILL'.
    how: str
    # Whether it was done from outside, and not by the job that was running.
    from_outside: bool


class Supervisor(Protocol):
    message_socket: MessageSocket
    # One of these is readable when a worker may have started or died.
    descriptors: list[int]
    # The workers that have a new place to run since the caller last emptied this.
    rejoined: set[int]

    def start(self, lives: Mapping[int, int]) -> None:
        """Starts a process for each of these workers, under the life that is given for it."""

    def kill(self, worker: int) -> None: ...

    def take_deaths(self) -> list[Died]:
        """The workers that have died since the last call, whether or not they were told to."""

    @property
    def needs_polling(self) -> bool:
        """Whether a worker may die without any descriptor becoming readable."""

    def watch(self, late: Collection[int], polls: int, limit: float) -> Collection[int]:
        """Returns the workers that hold up a wait for the `late` ones.

        It is called every `POLL_SECONDS`, and `polls` counts the calls in this wait. A worker that has held
        the wait up for `limit` seconds is ended.
        """

    def host_of(self, worker: int) -> str | None:
        """The name of the worker's host, or None while it has none."""

    def close(self) -> None: ...
