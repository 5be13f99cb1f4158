"""What a rank is waiting for, kept so that a wait that cannot end is named instead of hanging."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from fabriclab.core.errors import PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.core.management import Call, WaitState

T = TypeVar("T")

_CALLS_REMEMBERED = 256

# The collective that the running task serves, and its group's members.
current_call: ContextVar[tuple[Call, Sequence[int]] | None] = ContextVar("current_call", default=None)


class _Wait(NamedTuple):
    future: asyncio.Future[Any]
    what: str
    peers: Sequence[int] | None
    call: Call | None


class Waits:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.new_future = loop.create_future
        self.new_calls: deque[Call] = deque(maxlen=_CALLS_REMEMBERED)
        self._numbers = itertools.count()
        self._waits: dict[int, _Wait] = {}

    async def on(self, future: asyncio.Future[T], what: str, peers: Sequence[int] | None) -> T:
        """Awaits a future that only `peers` (None for any rank) can complete."""
        number, serving = next(self._numbers), current_call.get()
        if serving:
            call, members = serving
            self._waits[number] = _Wait(future, call.signature, members, call)
        else:
            self._waits[number] = _Wait(future, what, peers, None)
        try:
            return await future
        finally:
            del self._waits[number]

    def take_new_calls(self) -> list[Call]:
        calls = list(self.new_calls)
        self.new_calls.clear()
        return calls

    def states(self) -> list[WaitState]:
        return [
            WaitState(number, wait.what, None if wait.peers is None else tuple(wait.peers), wait.call)
            for number, wait in self._waits.items()
        ]

    def fail(self, failures: dict[int, Failure]) -> None:
        for number, failure in failures.items():
            if number in self._waits:
                reject(self._waits[number].future, failure.exception())


def resolve(future: asyncio.Future[T], value: T) -> None:
    """The program may have cancelled the wait meanwhile."""
    if not future.done():
        future.set_result(value)


def reject(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)


def silent_peer(peer: int) -> PeerUnreachable:
    return PeerUnreachable(f"{name_ranks([peer])} did not answer within transport.give_up", [peer])


def silent_engine(others: Collection[int]) -> PeerUnreachable:
    loss = f", so {name_ranks(others)} cannot be reached" if others else ""
    return PeerUnreachable(f"the reducing switch did not answer within transport.give_up{loss}", others)


def settle(future: asyncio.Future[Any], peer: int, delivered: bool) -> None:
    """Ends a wait for the transport's acknowledgement."""
    if delivered:
        resolve(future, None)
    else:
        reject(future, silent_peer(peer))
