"""Copies a frame to every branch of its tree, and returns its sender's credit once all have it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

from fabriclab.core.payload import Payload
from fabriclab.model.device import NetworkContext
from fabriclab.model.offload import CREDIT_LOT, Copy, MulticastCredit, MulticastFrame, Tree, encode
from fabriclab.transport.endpoint import Endpoint


@dataclass(slots=True)
class _HeldFrame:
    origin: int
    unacknowledged_copies: int


class EngineMulticast:
    def __init__(self, context: NetworkContext, endpoint: Endpoint) -> None:
        self.frames_held = 0
        self._counters = context.counters
        self._endpoint = endpoint
        self._mtu = context.network.transport.mtu
        # In frames, by the NIC that sent them.
        self._credit_owed: Counter[int] = Counter()

    def spread(self, tree: Tree, copy: Copy, payload: Payload) -> None:
        for_members = encode(copy)
        descriptors: dict[int, bytes] = {}
        for child in tree.children:
            if isinstance(child, Tree):
                descriptors[child.engine] = encode(MulticastFrame(child, copy))
            else:
                descriptors[child] = for_members
        on_delivered = partial(self._on_copy_delivered, _HeldFrame(copy.origin, len(descriptors)))
        self.frames_held += 1
        # A burst is copied whole, and takes the credit of one frame.
        frames = -(-len(payload) // self._mtu) or 1
        self._counters.switch_copies += frames * len(descriptors)
        for peer, descriptor in descriptors.items():
            self._endpoint.send(
                peer, descriptor, payload, ack_at_once=False, on_delivered=on_delivered, burst=frames
            )

    def _on_copy_delivered(self, frame: _HeldFrame) -> None:
        frame.unacknowledged_copies -= 1
        if frame.unacknowledged_copies:
            return
        self.frames_held -= 1
        self._credit_owed[frame.origin] += 1
        if self._credit_owed[frame.origin] == CREDIT_LOT:
            del self._credit_owed[frame.origin]
            self._endpoint.send(frame.origin, encode(MulticastCredit()), express=True, ack_at_once=False)
