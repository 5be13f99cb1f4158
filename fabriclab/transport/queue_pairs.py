"""The queue pairs that share some traffic to one peer. Each is a connection of its own.

A NIC has `transport.connections` of them for each peer, which last for the job. Each further row of a flow
file gets as many of its own, which end with it. Their numbers count up for each peer and are never used
again, so a late frame of one that has ended cannot be taken for another's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fabriclab.transport.sender import Sender

OnDelivered = Callable[[], None] | None


class QueuePairs:
    __slots__ = ("_connect", "_latest", "_outstanding", "has_all_messages", "numbers", "senders")

    def __init__(self, numbers: range, connect: Callable[[int], Sender]) -> None:
        """`connect` makes the sender of the queue pair with a number, when that is first used."""
        self.numbers = numbers
        # By number.
        self.senders: dict[int, Sender] = {}
        # Of a flow: whether its last message has been queued.
        self.has_all_messages = False
        self._connect = connect
        # By number: the payload that has been queued and not yet delivered.
        self._outstanding = dict.fromkeys(numbers, 0)
        self._latest = numbers[-1]

    def first(self) -> Sender:
        """It takes all short messages, so that those can share frames."""
        return self._sender(self.numbers[0])

    def take(self, size: int, on_delivered: OnDelivered) -> tuple[Sender, OnDelivered]:
        """The sender for a message, and what it is to call once that is delivered.

        It is the one with the fewest bytes outstanding, so one on a crowded path gets less. Ties take turns.
        """
        numbers = self.numbers
        if len(numbers) == 1:
            return self.first(), on_delivered
        after_latest = numbers.index(self._latest) + 1
        in_turn = (*numbers[after_latest:], *numbers[:after_latest])
        number = min(in_turn, key=self._outstanding.__getitem__)
        self._latest = number
        self._outstanding[number] += size
        return self._sender(number), partial(self._on_delivered, number, size, on_delivered)

    def _on_delivered(self, number: int, size: int, on_delivered: OnDelivered) -> None:
        self._outstanding[number] -= size
        if on_delivered:
            on_delivered()

    def _sender(self, number: int) -> Sender:
        if number not in self.senders:
            self.senders[number] = self._connect(number)
        return self.senders[number]

    @property
    def is_finished(self) -> bool:
        return self.has_all_messages and not any(sender.frames_held() for sender in self.senders.values())
