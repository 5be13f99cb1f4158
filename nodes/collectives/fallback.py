"""Runs a collective in the switches' engines, and finishes it on the xPUs if the engines fail it.

This is the collectives' side of the hosts' fallback. `services/offload/host_fallback.py` explains why the
members do not agree on redoing a collective, and how each finishes alone from the inputs that all retain.

Every collective in the engines therefore has a second form, which fetches what it lacks. That form must ask
every member for something, even if it needs the data of only one, since being asked is how a member that made
its call late learns that the others have left the engines.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fabriclab.core.payload import Payload
from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.services.offload.host_fallback import RetainedInput
from fabriclab.numerics.arithmetic import fold_branches
from fabriclab.numerics.dtypes import Array, bytes_of, elements_of

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

T = TypeVar("T")

# This part of every input has no bytes. Its reduction shows only that all members have made the call.
_EMPTY_PART = -1
# A part costs a request to every member, so a small tensor is not cut into one part for each.
MIN_PART_BYTES = 16 * 2**10


class Offload:
    """One member's share of one collective in the engines."""

    def __init__(
        self,
        group: Group,
        size: int,
        part_of_input: Callable[[int], Array],
        reduce: Callable[[list[Payload]], Payload] = lambda _: NO_BYTES,
    ) -> None:
        """`part_of_input` gives contiguous arrays to other members, also after `run`, and always the same.

        `reduce` takes one part from every member, in the group's order.
        """

        def as_bytes(part: int) -> Payload:
            if part == _EMPTY_PART:
                return NO_BYTES
            return bytes_of(part_of_input(part))

        self._group = group
        self._fallback = group._services.host_fallback
        self._input = RetainedInput(group._key, group._members, group._network, size, as_bytes, reduce)

    async def run(
        self, in_switch: Callable[[], Coroutine[Any, Any, T]], on_hosts: Callable[[], Awaitable[T]]
    ) -> T:
        """Neither way may end before every member has made the call, and `on_hosts` must ask them all."""
        self._fallback.keep(self._input)
        try:
            result = await self._run_either(in_switch, on_hosts)
        except BaseException:
            self._fallback.drop(self._input.key)
            raise
        self._fallback.finish(self._input)
        return result

    async def _run_either(
        self, in_switch: Callable[[], Coroutine[Any, Any, T]], on_hosts: Callable[[], Awaitable[T]]
    ) -> T:
        retained = self._input
        services = self._group._services
        task = asyncio.current_task()
        assert task
        if self._group._trees() and not retained.moved:
            retained.offloaded = True
            retained.interrupt = task.cancel
            try:
                return await in_switch()
            except asyncio.CancelledError:
                # Only the fallback's own cancellation is caught. Any other means that the rank is stopping.
                if not retained.moved or task.uncancel():
                    raise
            finally:
                retained.interrupt = None
        # Multicasts of the abandoned attempt may still arrive, and nothing would ever receive them.
        services.inbox.close(retained.key)
        services.context.counters.host_fallbacks += 1
        return await on_hosts()

    async def fetch_inputs(self, part: int, ranks: range) -> list[Payload]:
        """That part of the input of each of these ranks."""
        requests = [(self._group._members[rank], part) for rank in ranks]
        return await self._fallback.fetch(self._input, requests, reduced=False)

    async def fetch_reduced(self, parts: range) -> list[Payload]:
        """These parts of the reduction. The owners rotate with the collective's key, to share the work."""
        members = self._input.members
        requests = [(members[(self._input.key + part) % len(members)], part) for part in parts]
        return await self._fallback.fetch(self._input, requests, reduced=True)

    async def barrier(self) -> None:
        """Returns once every member has made the call, and takes them all off the engines."""
        await self.fetch_reduced(range(_EMPTY_PART, _EMPTY_PART + 1))


async def reduction(
    group: Group, x: Array, op: str, wanted: range, in_switch: Callable[[], Coroutine[Any, Any, Array]]
) -> Array:
    """The `wanted` elements of the flat result, from the engines or else from the parts' owners."""
    flat = x.reshape(-1)
    dtype = x.dtype
    branches = group._group_trees.branches
    part_length = max(math.ceil(x.size / group.size), MIN_PART_BYTES // x.itemsize)

    def part_of_input(part: int) -> Array:
        return flat[part * part_length : (part + 1) * part_length]

    def reduce(operands: list[Payload]) -> Payload:
        arrays = [[elements_of(operands[rank], dtype) for rank in branch] for branch in branches]
        return bytes_of(fold_branches(op, arrays))

    async def on_hosts() -> Array:
        if not wanted:
            await offload.barrier()
            return np.empty_like(x, shape=0)
        parts = range(wanted.start // part_length, math.ceil(wanted.stop / part_length))
        fetched = np.concatenate([elements_of(data, dtype) for data in await offload.fetch_reduced(parts)])
        start = wanted.start - parts.start * part_length
        return fetched[start : start + len(wanted)]

    offload = Offload(group, x.nbytes, part_of_input, reduce)
    return await offload.run(in_switch, on_hosts)
