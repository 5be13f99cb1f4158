"""Copies a frame to every branch of its tree."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

from fabriclab.model.device import Context
from fabriclab.model.offload import CREDIT_LOT, Copy, MulticastFrame, Spent, Tree, encode
from fabriclab.transport.endpoint import Endpoint


@dataclass(slots=True)
class _Held:
    origin: int
    unacknowledged: int


class EngineMulticast:
    def __init__(self, context: Context, endpoint: Endpoint) -> None:
        self._counters = context.counters
        self._endpoint = endpoint
        self.held = 0
        self._credit_owed: Counter[int] = Counter()

    def spread(self, tree: Tree, copy: Copy, payload: memoryview) -> None:
        for_members = encode(copy)
        branches = {
            child.engine if isinstance(child, Tree) else child: (
                encode(MulticastFrame(child, copy)) if isinstance(child, Tree) else for_members
            )
            for child in tree.children
        }
        settle = partial(self._settle, _Held(copy.origin, len(branches)))
        self.held += 1
        self._counters.switch_copies += len(branches)
        for peer, descriptor in branches.items():
            self._endpoint.send(peer, descriptor, payload, ack_at_once=False, on_delivered=settle)

    def _settle(self, frame: _Held) -> None:
        frame.unacknowledged -= 1
        if frame.unacknowledged:
            return
        self.held -= 1
        self._credit_owed[frame.origin] += 1
        if self._credit_owed[frame.origin] == CREDIT_LOT:
            del self._credit_owed[frame.origin]
            self._endpoint.send(frame.origin, encode(Spent()), express=True, ack_at_once=False)
