"""A group's sends and receives, and the scope in which each of its collective calls runs.

A message matches a receive only under the same key, which plays the part of an MPI communicator's context.
A collective call runs on a scope: a copy of the group whose key is a hash of the group's key, the call's
number and its signature. Ranks whose calls differ therefore exchange nothing. They wait, and the
orchestrator's hang analysis then names the mismatch.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar

from fabriclab.core.errors import ConfigError
from fabriclab.core.rng import stable_hash
from fabriclab.core.units import SECOND, parse_time
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.management import CollectiveCall
from fabriclab.model.trees import GroupTree, GroupTrees
from fabriclab.nodes.program.arguments import movable, rank_in, whole_number
from fabriclab.nodes.program.handle import Handle
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.races import hooks
from fabriclab.nodes.services.base.waits import current_call
from fabriclab.nodes.services.sendrecv.flags import Posting
from fabriclab.nodes.services.sendrecv.send import EAGER_BYTES
from fabriclab.nodes.services.services import Services
from fabriclab.numerics.dtypes import Array

T = TypeVar("T")


class Messaging:
    rank: int
    size: int
    # A scope that moves one of a pipeline's segments in large bursts raises this. Its own scopes inherit it.
    _coarseness = 1
    # In a scope of `library: nccl`, this takes a message's peer and size, and says how it is sent.
    _posting: Callable[[int, int], Posting] | None = None

    def __init__(
        self,
        services: Services,
        modules: Modules,
        key: int,
        members: Sequence[int],
        lineage: int | None = None,
    ) -> None:
        """`members` are the ranks' xPUs, in the group's order. Messages match only under the same `key`."""
        self._services = services
        self._modules = modules
        # The key of the first group in the line of shrinks that led to this one.
        self._lineage = key if lineage is None else lineage
        self._become(key, members)

    def _become(self, key: int, members: Sequence[int]) -> None:
        """Makes this object another group in place, as `shrink` does when spares fill every gap."""
        self.rank = members.index(self._services.context.address)
        self.size = len(members)
        self._members = members
        # The network whose engines serve the group, and the members' NICs on it.
        self._network = self._services.networks.of_group(members)
        self._nics = self._network.nics_of(members)
        self._group_trees = GroupTrees(self._services.context.fabric.engines, self._nics)
        self._start_afresh(key, in_collective=False)

    @property
    def _is_blank(self) -> bool:
        """Whether a built-in job is to make its tensors without elements."""
        return self._services.context.fabric.fidelity is Fidelity.TIMING

    def _trees(self) -> list[GroupTree]:
        """The group's reduction trees that work, as far as this xPU has been told."""
        return self._group_trees.usable(self._network.engines_for(self._key))

    def _start_afresh(self, key: int, *, in_collective: bool) -> None:
        self._key = key
        self._in_collective = in_collective
        # What a built-in algorithm does inside a call is no guarantee, so the race checker is not told.
        self._is_users = not in_collective
        self._calls = 0

    def start_send(self, peer: int, x: Any, tag: int = 0) -> Handle[None]:
        """Copies `x` and starts to send it. The send goes on whether or not the handle is awaited."""
        member = self._members[rank_in(self.size, peer)]
        tag = whole_number(tag, "a tag")
        array = movable(x)
        sent = self._services.outbox.post(
            self._key,
            member,
            tag,
            array,
            expected=self._in_collective,
            coarseness=self._coarseness,
            posting=self._posting(peer, array.nbytes) if self._posting else None,
        )
        if (races := self._services.races) and self._is_users:
            hooks.passed(x)
            is_rendezvous = array.nbytes > EAGER_BYTES and not self._in_collective
            races.sent(member, self._services.outbox.last_number(member), sent, is_rendezvous=is_rendezvous)
        waits = self._services.waits
        return Handle(waits, sent, f"send to rank {waits.rank_of(member)} with tag {tag}", (member,))

    async def send(self, peer: int, x: Any, tag: int = 0) -> None:
        """Returns once the peer's NIC has all of `x`. Above 64 KiB that is only after the peer's `recv`."""
        await self.start_send(peer, x, tag)

    async def recv(self, peer: int, tag: int = 0) -> Array:
        """The oldest array that `peer` has sent here with this tag."""
        member = self._members[rank_in(self.size, peer)]
        _, array = await self._services.inbox.receive(self._key, member, whole_number(tag, "a tag"))
        return array

    async def recv_any(self, tag: int = 0) -> tuple[int, Array]:
        """The first array to arrive with this tag from any rank, and that rank: `peer, x = ...`."""
        member, array = await self._services.inbox.receive(self._key, None, whole_number(tag, "a tag"))
        return self._members.index(member), array

    async def compute(self, duration: str) -> None:
        """Lets virtual time pass, as if computing: `await xpu.compute("5us")`."""
        if duration and isinstance(duration, int | float):
            raise ConfigError(
                f"compute takes a time with its unit, as in '5us' or '{duration}s', not {duration}"
            )
        if work := parse_time(duration):
            await self._services.processor.compute(work)
        else:
            await asyncio.sleep(0)

    def _scope(self, *name: int | str) -> Self:
        """A copy of the group, whose messages match only those of a copy with the same name."""
        scope = object.__new__(type(self))
        scope.__dict__.update(self.__dict__)
        scope._start_afresh(stable_hash(self._key, *name), in_collective=True)
        return scope

    def _subscope(self, ranks: Sequence[int], *name: int | str) -> Self:
        """A scope of only these ranks, of which this is one."""
        scope = self._scope(*name)
        scope._become(scope._key, [self._members[rank] for rank in ranks])
        scope._in_collective = True
        scope._is_users = False
        return scope

    def _meeting(self) -> contextlib.AbstractContextManager[None]:
        """Tells the race checker that what is inside returns only once the whole scope has come to it."""
        races = self._services.races
        return races.meeting(self._key, self.size) if races else contextlib.nullcontext()

    async def _collective(
        self, signature: str, body: Callable[[Self], Awaitable[T]], *, waits_for_all: bool = True
    ) -> T:
        """Runs `body` in a scope that only equal calls share, so that calls which differ exchange nothing."""
        call = CollectiveCall(self._key, self._calls, signature)
        self._calls += 1
        self._services.note_call(call)
        scope = self._scope(call.number, signature)

        async def serve() -> T:
            stopwatch = self._services.waits.stopwatch
            is_inner = current_call.get() is not None
            current_call.set((call, self._members))
            # A call that an algorithm makes is timed and charged as part of the outer one.
            if is_inner:
                return await body(scope)
            timed = stopwatch.start_call(signature.partition("(")[0])
            if cost := self._services.networks.call_cost(self._members):
                await asyncio.sleep(cost / SECOND)
            result = await body(scope)
            stopwatch.end_call(*timed)
            return result

        # The others depend on this rank's part, so a caller that stops waiting does not stop it.
        serving = asyncio.shield(self._services.loop.create_task(serve()))
        if races := self._services.races:
            if self._is_users and waits_for_all:
                with scope._meeting():
                    return await serving
            races.local.drop_sources()
        return await serving
