"""The accesses that a rank has started on windows, from request to reply."""

from __future__ import annotations

import asyncio
import itertools
from dataclasses import dataclass

from fabriclab.core.errors import AccessError
from fabriclab.core.frames import NO_BYTES
from fabriclab.nodes.xpu.descriptors import CompareSwap, FetchAdd, Get, Put, Reply
from fabriclab.nodes.xpu.progress import Progress
from fabriclab.nodes.xpu.transfers import Landing, Transfers
from fabriclab.nodes.xpu.waits import Waits, reject, resolve, silent_peer

Access = Put | Get | FetchAdd | CompareSwap


@dataclass(slots=True)
class _Pending:
    peer: int
    request: Access
    # The caller's, then those of anyone who waits for the window to fall quiet.
    futures: list[asyncio.Future[memoryview]]


class Accesses:
    def __init__(self, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self.next_number = itertools.count().__next__
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._pending: dict[int, _Pending] = {}
        transfers.accept(Reply, self._open_reply)

    async def ask(self, peer: int, request: Access, what: str, payload: memoryview = NO_BYTES) -> memoryview:
        """The bytes that the peer answers with. Cancelling the wait does not call the request back."""
        future: asyncio.Future[memoryview] = self._waits.new_future()
        self._pending[request.number] = _Pending(peer, request, [future])
        self._transfers.send(peer, request, payload)
        return await self._waits.on(future, f"{what} on rank {peer}", (peer,))

    async def settle(self, window: int, what: str) -> None:
        """Waits until every access started on `window` so far has been answered."""
        for number in [number for number, each in self._pending.items() if each.request.window == window]:
            if pending := self._pending.get(number):
                pending.futures.append(self._waits.new_future())
                await self._waits.on(pending.futures[-1], what, (pending.peer,))

    def on_unreachable(self, peer: int) -> None:
        for number in [number for number, each in self._pending.items() if each.peer == peer]:
            for future in self._pending.pop(number).futures:
                reject(future, silent_peer(peer))

    def _open_reply(self, peer: int, reply: Reply, size: int) -> Landing:
        data = memoryview(bytearray(size))

        def landed() -> None:
            pending = self._pending.pop(reply.request, None)
            if pending is None:
                return
            if reply.refusal:
                reject(pending.futures[0], AccessError(reply.refusal))
            elif size:
                self._progress.was_read(data, peer, pending.request.window, pending.request.index)
            for future in pending.futures:
                resolve(future, data)

        return Landing(data, landed)
