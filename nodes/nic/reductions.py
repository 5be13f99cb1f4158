"""The NIC's part in a switch reduction: it sends chunks as credit allows, and gathers the results."""

from __future__ import annotations

from collections import deque
from typing import assert_never

from fabriclab.core.payload import Blank, Payload
from fabriclab.model.offload import Contribution, Credit, Join, ReducedChunk, Withdraw, encode
from fabriclab.nodes.hostlink import (
    CancelReduction,
    Operand,
    Reduced,
    StartReduction,
    frames_per_burst,
)
from fabriclab.nodes.hostlink_ends import LinkToXpu
from fabriclab.transport.endpoint import Endpoint


class _Membership:
    """This NIC's part in one reduction. `chunks`, `sent` and `credit` all count chunks."""

    def __init__(self, terms: Join) -> None:
        self.key = terms.key
        self.engine = terms.place.engine
        self.chunk_bytes = terms.chunk_bytes
        self.chunks = terms.chunks
        self.burst = terms.burst
        # Each holds whole chunks, but for the last of the input.
        self.unsent: deque[Payload] = deque()
        self.sent = 0
        # -1 until the engine says that every member has joined.
        self.credit = -1
        start, end = terms.wants
        self.bytes_wanted = end - start
        # By offset: the results that have not been passed to the xPU yet.
        self.results: dict[int, Payload] = {}

    def add_operand(self, payload: Payload) -> None:
        if self.unsent and isinstance(payload, Blank):
            # However far the host link runs ahead of the engine, what has no bytes then takes no memory.
            payload = Blank(len(self.unsent.pop()) + len(payload))
        self.unsent.append(payload)

    def take_chunk(self) -> Payload:
        first = self.unsent.popleft()
        if len(first) <= self.chunk_bytes:
            return first
        self.unsent.appendleft(first[self.chunk_bytes :])
        return first[: self.chunk_bytes]


class NicReductions:
    def __init__(self, endpoint: Endpoint, to_xpu: LinkToXpu, mtu: int) -> None:
        self._endpoint = endpoint
        self._to_xpu = to_xpu
        self._frames_per_burst = frames_per_burst(mtu)
        self.active: dict[int, _Membership] = {}

    def from_xpu(self, item: StartReduction | Operand | CancelReduction) -> None:
        if isinstance(item, StartReduction):
            self.active[item.terms.key] = _Membership(item.terms)
            # Behind the operands of other reductions, it would leave the engine with nothing to add.
            self._endpoint.send(item.terms.place.engine, encode(item.terms), express=True)
            return
        membership = self.active.get(item.key)
        if membership is None:
            return
        if isinstance(item, CancelReduction):
            del self.active[item.key]
            self._endpoint.send(membership.engine, encode(Withdraw(item.key)))
        elif isinstance(item, Operand):
            membership.add_operand(item.payload)
            self._advance(membership)
        else:
            assert_never(item)

    def from_engine(self, message: Credit, payload: Payload) -> None:
        membership = self.active.get(message.key)
        if membership is None:
            return
        if isinstance(message, ReducedChunk):
            membership.results[message.offset] = payload
            membership.bytes_wanted -= len(payload)
        if message.limit > membership.credit:
            membership.credit = message.limit
        self._advance(membership)

    def _advance(self, membership: _Membership) -> None:
        """Sends the chunks that have credit, and passes results to the xPU once they fill a burst."""
        while membership.unsent and membership.sent < membership.credit:
            descriptor = encode(Contribution(membership.key, membership.sent))
            membership.sent += 1
            is_last = membership.sent == membership.chunks
            self._endpoint.send(
                membership.engine,
                descriptor,
                membership.take_chunk(),
                ack_at_once=is_last,
                burst=membership.burst,
            )
        is_done = not membership.bytes_wanted and membership.sent == membership.chunks == membership.credit
        if is_done:
            self.active.pop(membership.key, None)
        if is_done or len(membership.results) * membership.burst >= self._frames_per_burst:
            self._to_xpu.send(Reduced(membership.key, membership.results, is_done))
            membership.results = {}
