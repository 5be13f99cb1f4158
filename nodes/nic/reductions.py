"""The NIC's part in a switch reduction: it sends chunks as credit allows, and gathers the results."""

from __future__ import annotations

from collections import deque

from fabriclab.core.reduction import Contribution, Outcome, Withdraw, decode_for_member, encode
from fabriclab.nodes.hostlink import (
    CancelReduction,
    LinkToXpu,
    Operand,
    Reduced,
    StartReduction,
    frames_per_burst,
)
from fabriclab.transport.endpoint import Endpoint


class _Membership:
    def __init__(self, start: StartReduction) -> None:
        self.engine = start.engine
        self.terms = start.terms
        self.chunk_bytes = start.chunk_bytes
        self.unsent: deque[memoryview] = deque()
        self.sent = 0
        self.credit = 0
        self.received = 0
        self.results: dict[int, memoryview] = {}


class Reductions:
    def __init__(self, endpoint: Endpoint, host: LinkToXpu, mtu: int) -> None:
        self._endpoint = endpoint
        self._host = host
        self._chunks_per_burst = frames_per_burst(mtu)
        self._active: dict[int, _Membership] = {}

    def from_xpu(self, item: StartReduction | Operand | CancelReduction) -> None:
        if isinstance(item, StartReduction):
            self._active[item.terms.key] = _Membership(item)
            self._endpoint.send(item.engine, encode(item.terms))
            return
        membership = self._active.get(item.key)
        if membership is None:
            return
        if isinstance(item, CancelReduction):
            del self._active[item.key]
            self._endpoint.send(membership.engine, encode(Withdraw(item.key)))
            return
        # An empty operand is one empty chunk: its members still have to meet.
        payload, step = item.payload, membership.chunk_bytes
        membership.unsent.extend(payload[at : at + step] for at in range(0, len(payload) or 1, step))
        self._contribute(membership)

    def from_engine(self, descriptor: bytes, payload: memoryview) -> None:
        message = decode_for_member(descriptor)
        membership = self._active.get(message.key)
        if membership is None:
            return
        if isinstance(message, Outcome):
            membership.results[message.chunk] = payload
            membership.received += 1
            complete = membership.received == membership.terms.chunks
            if complete:
                del self._active[message.key]
            if complete or len(membership.results) == self._chunks_per_burst:
                self._host.send(Reduced(message.key, membership.results))
                membership.results = {}
        if message.limit > membership.credit:
            membership.credit = message.limit
            self._contribute(membership)

    def forget(self, engine: int) -> None:
        self._active = {key: each for key, each in self._active.items() if each.engine != engine}

    def _contribute(self, membership: _Membership) -> None:
        terms = membership.terms
        while membership.unsent and membership.sent < membership.credit:
            descriptor = encode(Contribution(terms.key, membership.sent))
            membership.sent += 1
            last = membership.sent == terms.chunks
            self._endpoint.send(membership.engine, descriptor, membership.unsent.popleft(), ack_at_once=last)
