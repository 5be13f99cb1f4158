"""A group of ranks as far as messages go, and the frame in which each collective call runs."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar

from fabriclab.core.dtypes import Array
from fabriclab.core.management import Call
from fabriclab.core.streams import stable_hash
from fabriclab.core.trees import GroupTree, trees_for
from fabriclab.nodes.program.arguments import movable, rank_in, whole_number
from fabriclab.nodes.program.handle import Handle
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.xpu.services import Services
from fabriclab.nodes.xpu.waits import current_call

T = TypeVar("T")


class Messaging:
    rank: int
    size: int

    def __init__(self, services: Services, modules: Modules, key: int, members: Sequence[int]) -> None:
        """`members` are the ranks' xPUs, in the group's order. Messages match only under the same `key`."""
        self.rank = members.index(services.context.address)
        self.size = len(members)
        self._services = services
        self._modules = modules
        self._members = members
        self._trees: Callable[[], list[GroupTree]] = functools.cache(
            functools.partial(trees_for, services.context.fabric.engines, members)
        )
        self._start_afresh(key, in_collective=False)

    def _start_afresh(self, key: int, *, in_collective: bool) -> None:
        self._key = key
        self._in_collective = in_collective
        self._calls = 0

    def start_send(self, peer: int, x: Any, tag: int = 0) -> Handle[None]:
        """Copies `x` and starts to send it. The send goes on whether or not the handle is awaited."""
        member, tag = self._members[rank_in(self.size, peer)], whole_number(tag, "a tag")
        sent = self._services.outbox.post(self._key, member, tag, movable(x), expected=self._in_collective)
        return Handle(self._services.waits, sent, f"send to rank {member} with tag {tag}", (member,))

    async def send(self, peer: int, x: Any, tag: int = 0) -> None:
        """Returns once the peer's NIC has all of `x`. Above 64 KiB that is only after the peer's `recv`."""
        await self.start_send(peer, x, tag)

    async def recv(self, peer: int, tag: int = 0) -> Array:
        """The oldest array that `peer` has sent here with this tag."""
        member = self._members[rank_in(self.size, peer)]
        return (await self._services.inbox.receive(self._key, member, whole_number(tag, "a tag")))[1]

    async def recv_any(self, tag: int = 0) -> tuple[int, Array]:
        """The first array to arrive with this tag from any rank, and that rank: `peer, x = ...`."""
        member, array = await self._services.inbox.receive(self._key, None, whole_number(tag, "a tag"))
        return self._members.index(member), array

    def _scope(self, *name: int | str) -> Self:
        """A copy of the group, whose messages match only those of a copy with the same name."""
        scope = object.__new__(type(self))
        scope.__dict__.update(self.__dict__)
        scope._start_afresh(stable_hash(self._key, *name), in_collective=True)
        return scope

    async def _collective(self, signature: str, body: Callable[[Self], Awaitable[T]]) -> T:
        """Runs `body` in a scope that only equal calls share, so that calls which differ exchange nothing."""
        call = Call(self._key, self._calls, signature)
        self._calls += 1
        self._services.note_call(call)
        scope = self._scope(call.number, signature)

        async def serve() -> T:
            current_call.set((call, self._members))
            return await body(scope)

        # The others depend on this rank's part, so a caller that stops waiting does not stop it.
        return await asyncio.shield(self._services.loop.create_task(serve()))
