"""An xPU's windows: their bounds and rights, and the waits on their contents."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from fabriclab.core.errors import AccessError
from fabriclab.model.device import Context
from fabriclab.nodes.services.base.waits import Waits, reject, resolve
from fabriclab.numerics.blank_array import is_writable
from fabriclab.numerics.dtypes import Array, as_array


def check_access(rank: int, size: int, writable: bool, index: int, count: int, write: bool) -> None:
    if index + count > size:
        asked = f"element {index} is" if count <= 1 else f"elements {index} to {index + count - 1} are"
        raise AccessError(f"{asked} outside rank {rank}'s window of {size} elements")
    if write and not writable:
        raise AccessError(f"rank {rank}'s window is read-only")


def foreign_key(context: Context, peer: int) -> str:
    """Why an access from another job's xPU is refused."""
    key = context.fabric.tenancy.key(peer)
    return f"xpu{context.address} is in another job, and refuses partition key {key:#06x}"


class Memory:
    def __init__(self, xpu: int, waits: Waits) -> None:
        self._xpu = xpu
        self._waits = waits
        self._windows: dict[int, Array] = {}
        # For each `wait_until`: its window, and its condition.
        self._watches: dict[asyncio.Future[None], tuple[int, Callable[[], bool]]] = {}

    def expose(self, window: int, array: Array) -> None:
        self._windows[window] = as_array(array).reshape(-1)

    def withdraw(self, window: int) -> None:
        del self._windows[window]
        for future, (watched, _) in self._watches.items():
            if watched == window:
                reject(future, AccessError("the window was freed while wait_until was watching it"))

    def span(self, window: int, index: int, count: int, *, write: bool) -> Array:
        """A view of `count` elements from `index`, if the window allows the access."""
        array = self._windows.get(window)
        rank = self._waits.rank_of(self._xpu)
        if array is None:
            raise AccessError(f"the window is not open on rank {rank}")
        check_access(rank, array.size, writable=is_writable(array), index=index, count=count, write=write)
        return array[index : index + count]

    async def wait_for(self, window: int, holds: Callable[[], bool], what: str) -> None:
        if holds():
            if self._waits.linger:
                await self._waits.linger()
            return
        future = self._waits.new_future()
        self._watches[future] = (window, holds)
        try:
            await self._waits.on(future, what, None)
        finally:
            del self._watches[future]

    def check_watches(self) -> None:
        for future, (_, holds) in self._watches.items():
            if holds():
                resolve(future, None)
