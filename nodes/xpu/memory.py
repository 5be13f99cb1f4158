"""An xPU's windows, and how it serves remote accesses to them without its program taking part."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

import numpy as np

from fabriclab.core.dtypes import Array, bytes_of, snapshot
from fabriclab.core.errors import AccessError
from fabriclab.core.frames import NO_BYTES
from fabriclab.nodes.xpu.descriptors import CompareSwap, FetchAdd, Get, Put, Reply, Request
from fabriclab.nodes.xpu.progress import Progress
from fabriclab.nodes.xpu.transfers import Landing, Transfers
from fabriclab.nodes.xpu.waits import Waits, reject, resolve


class Memory:
    def __init__(self, rank: int, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self._rank = rank
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._windows: dict[int, Array] = {}
        self._watches: dict[asyncio.Future[None], tuple[int, Callable[[], bool]]] = {}
        for kind, opener in (
            (Put, self._open_put),
            (Get, self._open_get),
            (FetchAdd, self._open_atomic),
            (CompareSwap, self._open_atomic),
        ):
            transfers.accept(kind, partial(self._open, opener))

    def expose(self, window: int, array: Array) -> None:
        self._windows[window] = np.asarray(array).reshape(-1)

    def withdraw(self, window: int) -> None:
        del self._windows[window]
        for future, (watched, _) in self._watches.items():
            if watched == window:
                reject(future, AccessError("the window was freed while wait_until was watching it"))

    def span(self, window: int, index: int, count: int, *, write: bool) -> Array:
        """A view of `count` elements from `index`, if the window allows the access."""
        array = self._windows.get(window)
        if array is None:
            raise AccessError(f"the window is not open on rank {self._rank}")
        if index + count > array.size:
            asked = f"element {index} is" if count <= 1 else f"elements {index} to {index + count - 1} are"
            raise AccessError(f"{asked} outside rank {self._rank}'s window of {array.size} elements")
        if write and not array.flags.writeable:
            raise AccessError(f"rank {self._rank}'s window is read-only")
        return array[index : index + count]

    async def wait_for(self, window: int, holds: Callable[[], bool], what: str) -> None:
        if holds():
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

    def _open(self, opener: Callable[..., Landing], peer: int, request: Request, size: int) -> Landing:
        try:
            return opener(peer, request, size)
        except AccessError as refusal:
            return Landing(None, partial(self._transfers.send, peer, Reply(request.number, str(refusal))))

    def _open_put(self, peer: int, put: Put, size: int) -> Landing:
        # Both ranges are checked before the first byte is written.
        count = size // self.span(put.window, 0, 0, write=True).itemsize
        target = bytes_of(self.span(put.window, put.index, count, write=True))
        flag = self.span(put.signal.window, put.signal.index, 1, write=True) if put.signal else None

        def landed() -> None:
            if put.signal and flag is not None:
                _add(flag, put.signal.addend)
            self._progress.was_sent_here(target, put.window, put.index)
            self._reply(peer, put)

        return Landing(target, landed)

    def _open_get(self, peer: int, get: Get, _size: int) -> Landing:
        data = snapshot(self.span(get.window, get.index, get.count, write=False))
        return Landing(None, partial(self._reply, peer, get, data))

    def _open_atomic(self, peer: int, atomic: FetchAdd | CompareSwap, size: int) -> Landing:
        cell = self.span(atomic.window, atomic.index, 1, write=True)
        operands = memoryview(bytearray(size))

        def landed() -> None:
            old = snapshot(cell)
            if isinstance(atomic, FetchAdd):
                _add(cell, operands)
            elif old == operands[: len(old)]:
                bytes_of(cell)[:] = operands[len(old) :]
            self._reply(peer, atomic, old)

        return Landing(operands, landed)

    def _reply(self, peer: int, request: Request, data: memoryview = NO_BYTES) -> None:
        self._transfers.send(peer, Reply(request.number), data)


def _add(cell: Array, addend: bytes | memoryview) -> None:
    with np.errstate(all="ignore"):
        cell += np.frombuffer(addend, cell.dtype)
