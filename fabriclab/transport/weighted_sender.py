"""The sender of a NIC with several ports under `transport.paths: weighted`.

A plain sender lets whichever port is free take its next frame, so each port gets frames by its own rate. But
a fast port may lead to a slow path. So here a port that is ahead of its share waits for the others.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from fabriclab.model.frames import Frame
from fabriclab.transport.scheduler import TxQueue
from fabriclab.transport.sender import Sender


class WeightedSender(Sender):
    def __init__(self, *arguments: Any, weights: dict[TxQueue, int], **keywords: Any) -> None:
        """`weights` is empty if the ports and their paths are all alike. The rest are those of `Sender`."""
        super().__init__(*arguments, **keywords)
        self._weights = weights
        self._shares: list[_Share] = []
        self._divide()

    @property
    def largest_segment(self) -> int:
        return self._largest_burst * self._settings.full_frame

    def reweigh(self, weights: dict[TxQueue, int]) -> None:
        """The caller then calls `reroute`."""
        self._weights = weights

    def reroute(self, routed: list[TxQueue] | None = None) -> None:
        self._paths.choose(routed)
        if self._usable_weights() != {share.tx_queue: share.weight for share in self._shares}:
            self._divide()
            self._offer()

    def _usable_weights(self) -> dict[TxQueue, int]:
        return {tx_queue: self._weights.get(tx_queue, 1) for tx_queue in self._paths.usable}

    def _divide(self) -> None:
        for share in self._shares:
            share.is_withdrawn = True
        # The shares stand in the ports' queues, and the sender itself in none.
        self.idle_queues.clear()
        weights = self._usable_weights()
        self._shares = [_Share(self, tx_queue, weight) for tx_queue, weight in weights.items()]

    def _offer(self) -> None:
        self.offer_shares()
        super()._offer()

    def offer_shares(self) -> None:
        # The port that is furthest behind is asked first, so that lone frames keep to the shares too.
        for share in sorted(self._shares, key=_Share.next_finish):
            if share.idle_queues and share.can_send():
                share.idle_queues.clear()
                share.tx_queue.ready.append(share)
                share.tx_queue.kick()

    def is_ahead(self, share: _Share) -> bool:
        """Whether it has had more than another port will have had after one more frame."""
        if not self._weights:
            return False
        return any(share.progress > other.next_finish() for other in self._shares)


class _Share:
    """What one port sees of the sender."""

    __slots__ = ("_sender", "idle_queues", "is_withdrawn", "progress", "tx_queue", "weight")

    def __init__(self, sender: WeightedSender, tx_queue: TxQueue, weight: int) -> None:
        self.tx_queue = tx_queue
        self.weight = weight
        self.idle_queues = deque([tx_queue])
        # Once the ports have changed, it leaves its queue the next time that it is asked.
        self.is_withdrawn = False
        # Its virtual time, as in fair queueing: the bytes that it has sent, divided by its weight.
        self.progress = 0.0
        self._sender = sender

    def next_finish(self) -> float:
        return self.progress + self._sender.largest_segment / self.weight

    def can_send(self) -> bool:
        return not self.is_withdrawn and not self._sender.is_ahead(self) and self._sender.can_send()

    def next_frame(self, tx_queue: TxQueue) -> Frame:
        frame = self._sender.next_frame(tx_queue)
        self.progress += frame.size / self.weight
        self._sender.offer_shares()
        return frame
