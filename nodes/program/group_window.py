"""A window that also has an address in the switches: one store reaches every member, one load sums them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fabriclab.core.errors import AccessError
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import Fetch, Pull, Register, encode
from fabriclab.model.trees import GroupTree
from fabriclab.nodes.program.arguments import as_elements, whole_number
from fabriclab.nodes.program.window import SignalSpec, Window, checked_index, checked_signal
from fabriclab.nodes.services.base.descriptors import Get, Put
from fabriclab.nodes.services.base.waits import resolve
from fabriclab.nodes.services.offload.pulls import Question, frame_sized
from fabriclab.numerics.arithmetic import fold_branches, parse_op
from fabriclab.numerics.dtypes import Array, bytes_of, elements_of, name_of, parse_dtype

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


class GroupWindow(Window):
    """Made by `await xpu.group_window(array)`. Where the fabric has no engine, the host does the work."""

    async def push_all(self, index: int, x: Any, signal: SignalSpec | None = None) -> None:
        """A `put` to every member, this one included, that crosses this rank's cable once."""
        services = self._services
        peers = range(len(self._members))
        index = checked_index(index)
        x = np.array(as_elements(x, self._dtype))
        flag = checked_signal(signal)
        # Every member's bounds are checked before any member is written to.
        for member in map(self._member, peers):
            self._check(member, index, x.size, write=True)
            if signal and flag:
                signal[0]._check(member, flag.index, 1, write=True)
        number, done = services.accesses.expect(self._members, self._key, index)
        put = Put(number, self._key, [(index, x.size)], after=0, signal=flag, oldest=services.accesses.oldest)
        self._tell_checker(put, self._members, done)

        def send_unicast(member: int) -> None:
            services.transfers.send(member, put, bytes_of(x))

        try:
            await self._fence_stores()
        except BaseException:
            services.accesses.forget(number)
            raise
        if trees := self._trees():
            # If the engines fail, the members that have not replied get the put by unicast.
            services.accesses.plan_detour(number, self._network, send_unicast)
            services.transfers.multicast([tree.whole for tree in trees], put, bytes_of(x), self._address())
        else:
            for member in self._members:
                send_unicast(member)
        await services.waits.on(done, "push_all", self._members)

    async def pull_reduced(self, index: int, count: int, op: str = "sum") -> Array:
        """The reduction of every member's `count` elements from `index` on, which arrives as one reply."""
        services = self._services
        op = parse_op(op)
        own = services.context.address
        index = checked_index(index)
        count = whole_number(count, "a count", AccessError)
        parse_dtype(name_of(self._dtype))
        self._live_key()
        self._check(own, index, count, write=False)
        # The call counts as an access, so that `flush` and `free` wait for it.
        number, _ = services.accesses.expect([own], self._key, index)
        races = self._races
        try:
            with (
                races.remote.getting_from_all(self._members, self._key, (index, count))
                if races
                else nullcontext()
            ):
                return await self._reduce(index, count, op)
        finally:
            services.accesses.forget(number)

    async def _reduce(self, index: int, count: int, op: str) -> Array:
        await self._fence_stores()
        result = np.empty(count, self._dtype)
        if self._trees():
            requests = self._pull_requests(index, op, result)
            pulls = self._services.pulls[self._network.id]
            if await pulls.ask(requests, "pull_reduced", self._members):
                return result
        return await self._reduce_here(index, count, op)

    async def _reduce_here(self, index: int, count: int, op: str) -> Array:
        """Gets every member's elements, and adds them in the engines' order, which gives the same bits."""
        services = self._services
        if self._group_trees.planned:
            services.context.counters.host_fallbacks += 1
        gets = [self._request(Get, member, [(index, count)], NO_BYTES) for member in self._members]
        operands = []
        for get in gets:
            data = await services.waits.on(get, "pull_reduced", self._members)
            operands.append(elements_of(data, self._dtype))
        by_branch = [[operands[rank] for rank in branch] for branch in self._group_trees.branches]
        return fold_branches(op, by_branch)

    def _pull_requests(self, index: int, op: str, result: Array) -> Iterator[Question]:
        """One for each frame of the result. They go to the trees in turn, to spread the load."""
        context = self._services.context
        trees = self._trees()
        address = self._address()

        def request(tree: GroupTree, offset: int, length: int, ticket: int) -> Pull:
            route = tree.whole if address is None else address
            fetch = Fetch(ticket, position=0, window=self._key, index=index + offset, count=length)
            return Pull(fetch, route, name_of(self._dtype), op)

        for turn, (offset, part) in enumerate(frame_sized(result, self._network.transport.mtu)):
            tree = trees[(context.address + turn) % len(trees)]
            yield tree.root, partial(request, tree, offset, len(part)), part

    def _trees(self) -> list[GroupTree]:
        return self._group_trees.usable(self._network.engines)

    def _address(self) -> int | None:
        """The group's address in the engines. None once they have lost it, and accesses carry their tree."""
        registered_in = self._extents[0].trees_version
        return self._key if registered_in == self._network.trees_version else None

    async def _fence_stores(self) -> None:
        """What goes through an engine could otherwise pass this rank's earlier stores."""
        for fence in self._fences():
            await self._services.waits.on(fence, "an access to a group's address", self._members)

    async def _open(self, scope: Group) -> None:
        if scope.rank == 0:
            await asyncio.gather(*map(self._register, self._trees()))
        await super()._open(scope)

    async def _close(self, scope: Group) -> None:
        await super()._close(scope)
        if scope.rank == 0 and self._address() is not None:
            for tree in self._trees():
                self._services.transfers.tell_engine(tree.root, encode(Register(self._key, None)))

    async def _register(self, tree: GroupTree) -> None:
        message = encode(Register(self._key, tree.whole))
        registered = self._services.waits.new_future()
        self._services.transfers.tell_engine(tree.root, message, on_settled=partial(resolve, registered))
        await self._services.waits.on(registered, "group_window", self._members)
