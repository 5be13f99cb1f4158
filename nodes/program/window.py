"""A window: one array on each rank of a group, open to remote reads, writes and atomics."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from fabriclab.core.dtypes import Array, DType, snapshot
from fabriclab.core.errors import AccessError, ConfigError, suggest
from fabriclab.nodes.program.arguments import addend, as_elements, one_element, rank_in, whole_number
from fabriclab.nodes.xpu.descriptors import CompareSwap, FetchAdd, Get, Put, Signal
from fabriclab.nodes.xpu.services import Services

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


class Window:
    """Made by `await xpu.window(array)`. Indexes count elements, flat; a peer may be oneself."""

    def __init__(
        self,
        services: Services,
        key: int,
        members: Sequence[int],
        dtype: DType,
        meet_to_free: Callable[[], Awaitable[None]],
    ) -> None:
        self._services = services
        self._key = key
        self._members = members
        self._dtype = dtype
        self._meet_to_free = meet_to_free
        self._freed = False

    async def put(self, peer: int, index: int, x: Any, signal: tuple[Window, int, Any] | None = None) -> None:
        """Writes `x` from `index` on, and returns once it is in the peer's memory.

        `signal=(flags, i, n)` then adds n to `flags[i]` on that peer, never before the data is there.
        """
        target, place = self._address(peer, index)
        data = snapshot(as_elements(x, self._dtype))
        await self._services.accesses.ask(target, Put(*place, signal and _signal(*signal)), "put", data)

    async def get(self, peer: int, index: int, count: int) -> Array:
        """A new array of `count` elements from `index` on."""
        target, place = self._address(peer, index)
        request = Get(*place, whole_number(count, "a count", AccessError))
        return np.frombuffer(await self._services.accesses.ask(target, request, "get"), self._dtype)

    async def fetch_add(self, peer: int, index: int, value: Any) -> Any:
        """Adds `value` to one element, exactly once, and returns what it held before."""
        target, place = self._address(peer, index)
        return await self._atomic(target, FetchAdd(*place), "fetch_add", addend(value, self._dtype))

    async def compare_swap(self, peer: int, index: int, expected: Any, new: Any) -> Any:
        """Stores `new` if the element has the bits of `expected`, and returns what it held before."""
        target, place = self._address(peer, index)
        operands = one_element(expected, self._dtype) + one_element(new, self._dtype)
        return await self._atomic(target, CompareSwap(*place), "compare_swap", operands)

    async def wait_until(self, index: int, comparison: str, value: Any) -> None:
        """Returns once this rank's own element compares so with `value`; at once if it already does."""
        if comparison not in _COMPARISONS:
            raise ConfigError(f"'{comparison}' is not a comparison; {suggest(str(comparison), _COMPARISONS)}")
        memory, compare = self._services.memory, _COMPARISONS[comparison]
        cell = memory.span(self._open_key(), whole_number(index, "an index", AccessError), 1, write=False)
        what = f"wait_until({index}, '{comparison}', {value})"
        await memory.wait_for(self._key, lambda: bool(compare(cell[0], value)), what)

    async def free(self) -> None:
        """Collective. Returns once no rank can touch this rank's array any more."""
        key = self._open_key()
        self._freed = True
        await self._services.accesses.settle(key, "free")
        await self._meet_to_free()
        self._services.memory.withdraw(key)

    async def _atomic(self, target: int, request: FetchAdd | CompareSwap, what: str, operands: bytes) -> Any:
        old = await self._services.accesses.ask(target, request, what, memoryview(operands))
        return np.frombuffer(old, self._dtype).item()

    def _open_key(self) -> int:
        if self._freed:
            raise AccessError("the window has been freed")
        return self._key

    def _address(self, peer: int, index: int) -> tuple[int, tuple[int, int, int]]:
        """The peer's xPU, and the fields that every request starts with."""
        target = self._members[rank_in(len(self._members), peer, AccessError)]
        index = whole_number(index, "an index", AccessError)
        return target, (self._services.accesses.next_number(), self._open_key(), index)


def _signal(flags: Window, index: int, value: Any) -> Signal:
    if not isinstance(flags, Window):
        raise ConfigError("a signal is (window, index, value), with a window made by xpu.window")
    return Signal(
        flags._open_key(), whole_number(index, "an index", AccessError), addend(value, flags._dtype)
    )
