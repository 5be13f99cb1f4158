"""The accesses that a rank has started on windows, from request to reply."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from fabriclab.core.errors import AccessError
from fabriclab.core.payload import Payload
from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.descriptors import Reply
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Arriving, Landing, Transfers
from fabriclab.nodes.services.base.waits import Waits, reject, resolve

# Of the accesses that were lost with one peer, this many are kept for the next flush.
_LOST_REMEMBERED = 16


@dataclass(slots=True)
class _Pending:
    # The peers whose reply is missing.
    unanswered: set[int]
    window: int
    index: int
    # The caller's future comes first, and then those of the flushes that wait for the access.
    futures: list[asyncio.Future[Payload]]
    # For an access that went through the engines: their network, and what sends it straight to one peer.
    network: Attachment | None = None
    detour: Callable[[int], None] | None = None


def _has_unseen_error(future: asyncio.Future[Payload]) -> bool:
    """asyncio sets this flag with a future's exception, and clears it when that is retrieved."""
    return future._log_traceback


class Accesses:
    def __init__(self, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self._waits = waits
        self._progress = progress
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        # By peer: accesses that were lost with it. A flush raises the error of any that nobody has seen.
        self._lost: dict[int, list[asyncio.Future[Payload]]] = {}
        transfers.accept(Reply, self._open_reply)

    def expect(self, peers: Collection[int], window: int, index: int) -> tuple[int, asyncio.Future[Payload]]:
        """A number for a request, and the future that its answers end. Cancelling that recalls nothing."""
        number = next(self._numbers)
        future = self._waits.new_future()
        self._pending[number] = _Pending(set(peers), window, index, [future])
        return number, future

    @property
    def oldest(self) -> int:
        """Every request with a lower number is over."""
        return next(iter(self._pending))

    def plan_detour(self, number: int, network: Attachment, detour: Callable[[int], None]) -> None:
        self._pending[number].network = network
        self._pending[number].detour = detour

    def in_engines(self, network: Attachment) -> list[object]:
        return [each for each in self._pending.values() if each.detour and each.network is network]

    def on_new_generation(self, network: Attachment) -> None:
        """The engines have forgotten the accesses that went through them, so those are sent directly."""
        for pending in self._pending.values():
            if pending.detour and pending.network is network:
                for peer in sorted(pending.unanswered):
                    pending.detour(peer)
                pending.detour = None

    def forget(self, number: int) -> None:
        if pending := self._pending.pop(number, None):
            for future in pending.futures:
                resolve(future, NO_BYTES)

    def answer(self, peer: int, number: int, data: Payload = NO_BYTES, refusal: str | None = None) -> None:
        pending = self._pending.get(number)
        if pending is None or peer not in pending.unanswered:
            return
        if refusal:
            reject(pending.futures[0], AccessError(refusal))
        elif data:
            self._progress.was_read(data, peer, pending.window, pending.index)
        pending.unanswered.discard(peer)
        if not pending.unanswered:
            for future in self._pending.pop(number).futures:
                resolve(future, data)

    async def settle(self, peers: set[int], what: str) -> None:
        """Waits until every access started on `peers` so far has been answered."""
        for peer in sorted(peers & self._lost.keys()):
            if any(map(_has_unseen_error, self._lost.pop(peer))):
                raise self._waits.silent_peer(peer)
        under_way = [
            (each, self._waits.new_future()) for each in self._pending.values() if each.unanswered & peers
        ]
        for pending, future in under_way:
            pending.futures.append(future)
        for pending, future in under_way:
            await self._waits.on(future, what, sorted(pending.unanswered))

    def on_unreachable(self, peer: int) -> None:
        failed = [number for number, pending in self._pending.items() if peer in pending.unanswered]
        for number in failed:
            futures = self._pending.pop(number).futures
            if len(futures) == 1:
                # No flush is waiting for it, so the next one must hear of the loss.
                earlier = self._lost.get(peer, [])[:_LOST_REMEMBERED]
                self._lost[peer] = [*filter(_has_unseen_error, earlier), *futures]
            for future in futures:
                reject(future, self._waits.silent_peer(peer))

    def _open_reply(self, peer: int, reply: Reply, arriving: Arriving) -> Landing:
        data = arriving.new_memory()
        return Landing(data, lambda: self.answer(peer, reply.request, data, reply.refusal))
