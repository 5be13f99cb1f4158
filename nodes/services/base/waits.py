"""What a rank is waiting for, kept so that a wait that cannot end is named instead of hanging."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from fabriclab.core.errors import PeerUnreachable, name_ranks
from fabriclab.core.units import SECOND
from fabriclab.model.management import CollectiveCall, Verdict, WaitState
from fabriclab.nodes.services.base.stopwatch import Stopwatch

T = TypeVar("T")

_CALLS_REMEMBERED = 256
_CAUSES_SHOWN = 3

# The collective that the running task serves, and its group's members.
current_call: ContextVar[tuple[CollectiveCall, Sequence[int]] | None] = ContextVar(
    "current_call", default=None
)


class _Wait(NamedTuple):
    future: asyncio.Future[Any]
    what: str
    peers: Sequence[int] | None
    call: CollectiveCall | None


class Waits:
    def __init__(self, loop: asyncio.AbstractEventLoop, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self.new_future = loop.create_future
        self.new_calls: deque[CollectiveCall] = deque(maxlen=_CALLS_REMEMBERED)
        self._numbers = itertools.count()
        self._waits: dict[int, _Wait] = {}
        # What the manager has told: how each dead xPU died, and what is wrong with links that seem up.
        self.dead: Mapping[int, str] = {}
        self.bad_links: Sequence[str] = ()
        # Why a peer that is alive is given up.
        self.silence = "did not answer within transport.give_up"
        # The rank that each spare has taken over. Every other xPU runs the rank of its own number.
        self.ranks: dict[int, int] = {}
        # The xPUs that this one has found unreachable.
        self.blames: set[int] = set()
        # The hostile schedule sets this. A call that need not wait awaits it, and may so stall the rank.
        self.linger: Callable[[], Awaitable[None]] | None = None
        # It sets this too, which draws the picoseconds by which the next step of a thread block is late.
        self.delay_of_block: Callable[[int], int] | None = None
        # The race checker sets this. It is told of each future that the program has stopped waiting for.
        self.on_end: Callable[[asyncio.Future[Any]], None] | None = None

    def rank_of(self, xpu: int) -> int:
        return self.ranks.get(xpu, xpu)

    async def on(self, future: asyncio.Future[T], what: str, peers: Sequence[int] | None) -> T:
        """Awaits a future that only the xPUs `peers` (None for any) can complete."""
        number = next(self._numbers)
        serving = current_call.get()
        if serving:
            call, members = serving
            self._waits[number] = _Wait(future, call.signature, members, call)
        else:
            self._waits[number] = _Wait(future, what, peers, None)
        if self.dead:
            self._fail_if_peer_is_dead(self._waits[number])
        self.stopwatch.start_wait()
        try:
            if self.linger and future.done():
                await self.linger()
            return await future
        finally:
            self.stopwatch.end_wait()
            del self._waits[number]
            if self.on_end:
                self.on_end(future)

    def take_new_calls(self) -> list[CollectiveCall]:
        calls = list(self.new_calls)
        self.new_calls.clear()
        return calls

    def states(self) -> list[WaitState]:
        return [
            WaitState(number, wait.what, None if wait.peers is None else tuple(wait.peers), wait.call)
            for number, wait in self._waits.items()
        ]

    def fail(self, verdicts: dict[int, Verdict]) -> None:
        for number, verdict in verdicts.items():
            if number in self._waits:
                self.blames.update(verdict.blames)
                reject(self._waits[number].future, verdict.failure.exception())

    def learn_of_deaths(self, dead: Mapping[int, str]) -> None:
        self.dead = dead
        for wait in self._waits.values():
            self._fail_if_peer_is_dead(wait)

    def _fail_if_peer_is_dead(self, wait: _Wait) -> None:
        if lost := [xpu for xpu in self.dead if xpu in (wait.peers or ())]:
            causes = "; ".join(dict.fromkeys(self.dead[xpu] for xpu in lost[:_CAUSES_SHOWN]))
            reject(wait.future, self._unreachable(f"{wait.what} depends on ", lost, f", but {causes}"))

    def silent_peer(self, peer: int) -> PeerUnreachable:
        if peer in self.dead:
            return self._unreachable("", [peer], f" is gone: {self.dead[peer]}")
        reasons = [self.silence, *self.bad_links[:_CAUSES_SHOWN]]
        return self._unreachable("", [peer], f" {'; '.join(reasons)}")

    def _unreachable(self, before: str, xpus: Collection[int], after: str) -> PeerUnreachable:
        """An error that names the ranks of these xPUs between two texts. It notes them in `blames`."""
        self.blames.update(xpus)
        ranks = [self.rank_of(xpu) for xpu in xpus]
        return PeerUnreachable(before + name_ranks(ranks) + after, ranks)

    def settle(self, future: asyncio.Future[Any], peer: int, delivered: bool) -> None:
        """Ends a wait for the transport's acknowledgement."""
        if delivered:
            resolve(future, None)
        else:
            reject(future, self.silent_peer(peer))


def shielded(future: asyncio.Future[T]) -> asyncio.Future[T]:
    """Like `asyncio.shield`, whose own future breaks if a verdict fails it just as the inner one ends."""
    if future.done():
        return future
    outer: asyncio.Future[T] = future.get_loop().create_future()

    def pass_on(_: object) -> None:
        if future.cancelled():
            outer.cancel()
        elif error := future.exception():
            reject(outer, error)
        else:
            resolve(outer, future.result())

    future.add_done_callback(pass_on)
    outer.add_done_callback(lambda _: future.remove_done_callback(pass_on))
    return outer


def resolve(future: asyncio.Future[T], value: T) -> None:
    """Does nothing if the program has cancelled the wait meanwhile."""
    if not future.done():
        future.set_result(value)


def reject(future: asyncio.Future[Any], error: BaseException) -> None:
    if not future.done():
        future.set_exception(error)


async def pass_time(picoseconds: int) -> None:
    if picoseconds > 0:
        await asyncio.sleep(picoseconds / SECOND)
