"""Runs a collective in the engines, and finishes it on the hosts, with the same bits, if they fail it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.services.offload.host_fallback import RetainedInput
from fabriclab.numerics.arithmetic import fold_branches
from fabriclab.numerics.dtypes import Array, bytes_of

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

T = TypeVar("T")

# The part of every input that is empty. Its reduction shows only that all members have made the call.
_NOTHING = -1
_LEAST_PART_BYTES = 16 * 2**10


class Offload:
    """One collective on one member. `part_of_input` must give the same bytes for as long as it is kept."""

    def __init__(
        self,
        group: Group,
        size: int,
        part_of_input: Callable[[int], Array],
        reduce: Callable[[list[memoryview]], memoryview] = lambda _: NO_BYTES,
    ) -> None:
        def as_bytes(part: int) -> memoryview:
            return NO_BYTES if part == _NOTHING else bytes_of(np.ascontiguousarray(part_of_input(part)))

        self._group = group
        self._standby = group._services.standby
        self._kept = RetainedInput(group._key, group._members, size, as_bytes, reduce)

    async def run(
        self, in_switch: Callable[[], Coroutine[Any, Any, T]], on_hosts: Callable[[], Awaitable[T]]
    ) -> T:
        """Neither may end before every member has made the call, and `on_hosts` must ask them all."""
        self._standby.keep(self._kept)
        try:
            result = await self._either(in_switch, on_hosts)
        except BaseException:
            self._standby.drop(self._kept.key)
            raise
        self._standby.finish(self._kept)
        return result

    async def _either(
        self, in_switch: Callable[[], Coroutine[Any, Any, T]], on_hosts: Callable[[], Awaitable[T]]
    ) -> T:
        kept = self._kept
        services = self._group._services
        task = asyncio.current_task()
        assert task
        if self._group._trees() and not kept.moved:
            kept.offloaded = True
            kept.interrupt = task.cancel
            try:
                return await in_switch()
            except asyncio.CancelledError:
                if not kept.moved or task.uncancel():
                    raise
            finally:
                kept.interrupt = None
        services.inbox.close(kept.key)
        services.context.counters.host_fallbacks += 1
        return await on_hosts()

    async def inputs(self, part: int, ranks: range) -> list[memoryview]:
        asks = [(self._group._members[rank], part) for rank in ranks]
        return await self._standby.fetch(self._kept, asks, reduced=False)

    async def reductions(self, parts: range) -> list[memoryview]:
        """Each part is reduced once, by its owner, for all who ask."""
        members = self._kept.members
        key = self._kept.key
        asks = [(members[(key + part) % len(members)], part) for part in parts]
        return await self._standby.fetch(self._kept, asks, reduced=True)

    async def meet(self) -> None:
        await self.reductions(range(_NOTHING, _NOTHING + 1))


async def reduction(
    group: Group, x: Array, op: str, wanted: range, in_switch: Callable[[], Coroutine[Any, Any, Array]]
) -> Array:
    """The `wanted` elements of the flat result."""
    flat = x.reshape(-1)
    dtype = x.dtype
    branches = group._forest.branches
    length = max(-(-x.size // group.size), _LEAST_PART_BYTES // x.itemsize)

    def reduce(operands: list[memoryview]) -> memoryview:
        arrays = [[np.frombuffer(operands[place], dtype) for place in branch] for branch in branches]
        return bytes_of(fold_branches(op, arrays))

    async def on_hosts() -> Array:
        if not wanted:
            await offload.meet()
            return np.empty(0, dtype)
        first = wanted.start // length
        parts = await offload.reductions(range(first, -(-wanted.stop // length)))
        whole = np.frombuffer(bytearray().join(parts), dtype)
        return whole[wanted.start - first * length :][: len(wanted)]

    offload = Offload(group, x.nbytes, lambda part: flat[part * length :][:length], reduce)
    return await offload.run(in_switch, on_hosts)
