"""The sending side of messages: eager while they are small and few, and by rendezvous otherwise."""

from __future__ import annotations

import asyncio
from collections import Counter
from functools import partial

from fabriclab.model.delay_line import DelayLine
from fabriclab.model.device import Context
from fabriclab.model.offload import Tree
from fabriclab.nodes.services.base.descriptors import ClearToSend, CreditReturn, RendezvousData, SendHeader
from fabriclab.nodes.services.base.transfers import Transfers
from fabriclab.nodes.services.base.waits import Waits
from fabriclab.numerics.dtypes import Array, name_of, snapshot

EAGER_BYTES = 64 * 2**10
# The most that one sender's unreceived messages take of a receiver's memory.
ALLOWANCE = 4 * 2**20
_BYTES_PER_LETTER = 64


class Outbox:
    def __init__(self, context: Context, transfers: Transfers, waits: Waits) -> None:
        self._clock = context.queue
        self._software = context.fabric.software
        # The messages of collectives, while software prepares them.
        self.preparing = DelayLine(context)
        self._transfers = transfers
        self._waits = waits
        self._sent: Counter[int] = Counter()
        self._charged: Counter[int] = Counter()
        # By peer and letter number.
        self._held: dict[tuple[int, int], tuple[memoryview, asyncio.Future[None]]] = {}
        transfers.accept_note(ClearToSend, self._proceed)
        transfers.accept_note(CreditReturn, self._refund)

    def post(self, group: int, peer: int, tag: int, array: Array, *, expected: bool) -> asyncio.Future[None]:
        """Sends a copy of `array`. The future ends when the peer's NIC has all of it.

        An `expected` message is part of a collective, whose size the peer has agreed to hold.
        """
        number = self._sent[peer]
        data = snapshot(array)
        future = self._waits.new_future()
        letter = SendHeader(number, group, tag, name_of(array.dtype), array.shape)
        self._sent[peer] += 1
        if not expected:
            charge = len(data) + _BYTES_PER_LETTER
            letter.enclosed = len(data) <= EAGER_BYTES and self._charged[peer] + charge <= ALLOWANCE
            letter.charge = charge if letter.enclosed else 0
            self._charged[peer] += letter.charge
        if letter.enclosed:
            send = partial(
                self._transfers.send, peer, letter, data, partial(self._waits.settle, future, peer)
            )
            if expected and self._software.step:
                self.preparing.at(self._clock.now + self._software.of(self._software.step, len(data)), send)
            else:
                send()
        else:
            self._held[peer, number] = (data, future)
            self._transfers.send(peer, letter)
        return future

    def multicast(self, group: int, trees: list[Tree], tag: int, array: Array) -> None:
        """Sends one copy up, which the engines bring to every member of the trees."""
        letter = SendHeader(None, group, tag, name_of(array.dtype), array.shape)
        self._transfers.multicast(trees, letter, snapshot(array))

    def on_unreachable(self, peer: int) -> None:
        for key in [key for key in self._held if key[0] == peer]:
            self._waits.settle(self._held.pop(key)[1], peer, False)

    def _proceed(self, peer: int, proceed: ClearToSend) -> None:
        if held := self._held.pop((peer, proceed.letter), None):
            self._transfers.send(
                peer, RendezvousData(proceed.letter), held[0], partial(self._waits.settle, held[1], peer)
            )

    def _refund(self, peer: int, refund: CreditReturn) -> None:
        self._charged[peer] -= refund.amount
