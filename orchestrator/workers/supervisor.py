"""Whatever starts and ends worker processes."""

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
    # Readable when there may be news.
    descriptors: list[int]
    # The workers that have a new place to run since the caller last emptied this.
    rejoined: set[int]

    def start(self, lives: Mapping[int, int]) -> None: ...

    def kill(self, worker: int) -> None: ...

    def news(self) -> list[Died]: ...

    @property
    def needs_polling(self) -> bool:
        """Whether news may come with no descriptor to show it."""

    def watch(self, late: Collection[int], polls: int, limit: float) -> Collection[int]:
        """Called every `POLL_SECONDS` of a wait. Says who holds it up, and ends that after `limit` s."""

    def host_of(self, worker: int) -> str | None:
        """None while there is nowhere to run it."""

    def close(self) -> None: ...
