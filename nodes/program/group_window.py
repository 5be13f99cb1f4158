"""A window that also has an address in the switches: one store reaches every member, one load sums them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fabriclab.core.arithmetic import fold, parse_op
from fabriclab.core.dtypes import Array, name_of, parse_dtype, snapshot
from fabriclab.core.errors import AccessError
from fabriclab.core.offload import Fetch, Pull, Register, encode
from fabriclab.nodes.program.arguments import as_elements, whole_number
from fabriclab.nodes.program.window import SignalSpec, Window, checked_index, checked_signal
from fabriclab.nodes.xpu.descriptors import Put
from fabriclab.nodes.xpu.pulls import Question, frame_sized
from fabriclab.nodes.xpu.waits import reject, resolve, silent_engine

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


class GroupWindow(Window):
    """Made by `await xpu.group_window(array)`. Where the fabric has no engine, the host does the work."""

    async def push_all(self, index: int, x: Any, signal: SignalSpec | None = None) -> None:
        """A `put` to every member, this one included, that crosses this rank's cable once."""
        group, services = self._group, self._services
        index, x, flag = checked_index(index), as_elements(x, self._dtype), checked_signal(signal)
        # Checked for all before any is written.
        for member in map(self._member, range(group.size)):
            self._check(member, index, x.size, write=True)
            if signal and flag:
                signal[0]._check(member, flag.index, 1, write=True)
        if not group._trees():
            await asyncio.gather(
                *(self.push(peer, [(index, x)], signal=signal) for peer in range(group.size))
            )
            return
        data = snapshot(x)
        await self._let_posted_land()
        number, done = services.accesses.expect(group._members, self._key, index)
        put = Put(number, self._key, [(index, x.size)], 0, flag)
        services.transfers.multicast([tree.whole for tree in group._trees()], put, data, self._key)
        await services.waits.on(done, "push_all", group._members)

    async def pull_reduced(self, index: int, count: int, op: str = "sum") -> Array:
        """The reduction of every member's `count` elements from `index` on, which arrives as one reply."""
        group, services, op = self._group, self._services, parse_op(op)
        index, count = checked_index(index), whole_number(count, "a count", AccessError)
        dtype, trees = parse_dtype(name_of(self._dtype)), group._trees()
        self._check(self._member(group.rank), index, count, write=False)
        if not trees:
            return fold(
                op, await asyncio.gather(*(self.get(peer, index, count) for peer in range(group.size)))
            )
        result = np.empty(count, self._dtype)

        def question(offset: int, length: int, ticket: int) -> Pull:
            return Pull(Fetch(ticket, 0, self._key, index + offset, length), self._key, dtype, op)

        def questions() -> Iterator[Question]:
            for turn, (offset, part) in enumerate(frame_sized(result, services.context.fabric.transport.mtu)):
                yield trees[(group.rank + turn) % len(trees)].root, partial(question, offset, len(part)), part

        await self._let_posted_land()
        # Counted as an access, so that `flush` and `free` wait for it.
        number, _ = services.accesses.expect([services.context.address], self._key, index)
        try:
            await services.pulls.ask(questions(), "pull_reduced", group._members)
        finally:
            services.accesses.answer(services.context.address, number)
        return result

    async def _let_posted_land(self) -> None:
        """What goes through an engine could otherwise pass this rank's earlier stores."""
        if self._services.loadstore.unconfirmed():
            await self._flush("an access to a group's address")

    async def _open(self, scope: Group) -> None:
        if scope.rank == 0:
            await asyncio.gather(
                *(self._register(Register(self._key, t.whole), t.root) for t in scope._trees())
            )
        await super()._open(scope)

    async def _close(self, scope: Group) -> None:
        await super()._close(scope)
        for tree in scope._trees() if scope.rank == 0 else ():
            self._services.transfers.tell_engine(tree.root, encode(Register(self._key, None)))

    async def _register(self, message: Register, engine: int) -> None:
        members, registered = self._group._members, self._services.waits.new_future()

        def settled(delivered: bool) -> None:
            resolve(registered, None) if delivered else reject(registered, silent_engine(members[1:]))

        self._services.transfers.tell_engine(engine, encode(message), on_settled=settled)
        await self._services.waits.on(registered, "group_window", members)
