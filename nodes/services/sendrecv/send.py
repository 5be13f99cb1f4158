"""The sending side of messages: eager while they are small and few, and by rendezvous otherwise."""

from __future__ import annotations

import asyncio
from collections import Counter
from functools import partial

from msgspec.structs import asdict

from fabriclab.core.payload import Payload
from fabriclab.model.delay_line import DelayLine
from fabriclab.model.device import Context
from fabriclab.model.offload import Tree
from fabriclab.nodes.services.base.descriptors import (
    ClearToSend,
    CreditReturn,
    FlaggedHeader,
    RendezvousData,
    SendHeader,
)
from fabriclab.nodes.services.base.networks import Networks
from fabriclab.nodes.services.base.transfers import Transfers
from fabriclab.nodes.services.base.waits import Waits
from fabriclab.nodes.services.sendrecv.flags import Posting, with_flags
from fabriclab.numerics.dtypes import Array, name_of, snapshot

EAGER_BYTES = 64 * 2**10
# The most that one sender's unreceived messages take of a receiver's memory.
ALLOWANCE = 4 * 2**20
# What a message takes of that beyond its data.
_BYTES_PER_MESSAGE = 64


class Outbox:
    def __init__(self, context: Context, networks: Networks, transfers: Transfers, waits: Waits) -> None:
        self._clock = context.queue
        self._networks = networks
        # The messages of collectives, while software prepares them.
        self._preparing = DelayLine(context)
        self._with_proxy = DelayLine(context)
        self._transfers = transfers
        self._waits = waits
        # By peer: the messages sent, and the part of the allowance that is in use.
        self._sent: Counter[int] = Counter()
        self._charged: Counter[int] = Counter()
        # By peer and number: the messages that wait for a `ClearToSend`.
        self._rendezvous: dict[tuple[int, int], tuple[Payload, asyncio.Future[None]]] = {}
        transfers.accept_note(ClearToSend, self._on_clear_to_send)
        transfers.accept_note(CreditReturn, self._on_credit_return)

    @property
    def is_preparing(self) -> bool:
        return bool(self._preparing or self._with_proxy)

    def last_number(self, peer: int) -> int:
        return self._sent[peer] - 1

    def post(
        self,
        group: int,
        peer: int,
        tag: int,
        array: Array,
        *,
        expected: bool,
        coarseness: int,
        posting: Posting | None,
    ) -> asyncio.Future[None]:
        """Sends a copy of `array`. The future ends when the peer's NIC has all of it.

        An `expected` message is part of a collective, whose size the peer has agreed to hold. With a
        `posting` it is the library's.
        """
        number = self._sent[peer]
        data = snapshot(array)
        future = self._waits.new_future()
        header = SendHeader(number, group, tag, name_of(array.dtype), array.shape)
        if posting and posting.line:
            data = with_flags(data, posting.line)
            header = FlaggedHeader(**asdict(header), line_data=posting.line.data, line_flag=posting.line.flag)
        self._sent[peer] += 1
        if not expected:
            self._choose_protocol(peer, header, len(data))
        if not header.is_eager:
            self._rendezvous[peer, number] = (data, future)
            self._transfers.send(peer, header)
            return future
        on_settled = partial(self._waits.settle, future, peer)
        send = partial(self._transfers.send, peer, header, data, on_settled, coarseness=coarseness)
        software = self._networks.towards(peer).plan.software
        if posting:
            waiting = self._with_proxy if posting.is_proxied else self._preparing
            waiting.at(self._clock.now + posting.delay, send)
        elif expected and software.step:
            self._preparing.at(self._clock.now + software.of(software.step, len(data)), send)
        else:
            send()
        return future

    def _choose_protocol(self, peer: int, header: SendHeader, size: int) -> None:
        """A message is eager if it is small and fits the allowance, from which it then takes its share."""
        charge = size + _BYTES_PER_MESSAGE
        header.is_eager = size <= EAGER_BYTES and self._charged[peer] + charge <= ALLOWANCE
        if header.is_eager:
            header.charge = charge
            self._charged[peer] += charge

    def multicast(
        self, group: int, trees: list[Tree], tag: int, array: Array, first_tree: int | None, coarseness: int
    ) -> None:
        """Sends one copy up, which the engines bring to every member of the trees."""
        header = SendHeader(None, group, tag, name_of(array.dtype), array.shape)
        self._transfers.multicast(
            trees, header, snapshot(array), first_tree=first_tree, coarseness=coarseness
        )

    def on_unreachable(self, peer: int) -> None:
        numbers = [number for to, number in self._rendezvous if to == peer]
        for number in numbers:
            _, future = self._rendezvous.pop((peer, number))
            self._waits.settle(future, peer, delivered=False)

    def _on_clear_to_send(self, peer: int, clear: ClearToSend) -> None:
        if waiting := self._rendezvous.pop((peer, clear.number), None):
            data, future = waiting
            on_settled = partial(self._waits.settle, future, peer)
            self._transfers.send(peer, RendezvousData(clear.number), data, on_settled)

    def _on_credit_return(self, peer: int, credit: CreditReturn) -> None:
        self._charged[peer] -= credit.amount
