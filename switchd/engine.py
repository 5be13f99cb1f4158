"""The reduction engine. `fabriclab.core.reduction` describes the exchange with its members.

It is an endpoint of the transport, so each contribution reaches it exactly once and each result
reaches every member, whatever the wires do.
"""

from __future__ import annotations

import numpy as np

from fabriclab.core.arithmetic import fold
from fabriclab.core.device import Context
from fabriclab.core.dtypes import dtype_named, snapshot
from fabriclab.core.reduction import Contribution, Credit, Join, Outcome, decode_for_engine, encode
from fabriclab.core.settings import Routes
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.lane import Lane


class _Reduction:
    def __init__(self, terms: Join) -> None:
        self.terms = terms
        self.dtype = dtype_named(terms.dtype)
        # Each member's place in the order of additions, by address.
        self.positions: dict[int, int] = {}
        self.granted = 0
        self.finished = 0
        # A slot holds every member's operand, so that arrival order cannot change the bits.
        self.slots: dict[int, dict[int, memoryview]] = {}


class Engine:
    def __init__(self, context: Context, lanes: list[Lane], routes: Routes, slots: int) -> None:
        self.endpoint = Endpoint(context, lanes, routes, self._on_message, self._on_unreachable)
        self.free_slots = slots
        self._context = context
        self._slots = slots
        self._reductions: dict[int, _Reduction] = {}
        # Those that all members have joined and that want more slots, in order of their turns.
        self._hungry: dict[int, _Reduction] = {}

    def _on_message(self, peer: int, descriptor: bytes, parts: list[memoryview]) -> None:
        message = decode_for_engine(descriptor)
        reduction = self._reductions.get(message.key)
        if isinstance(message, Join):
            self._join(reduction or _Reduction(message), peer, message.position)
        elif reduction is None:
            return  # A member withdrew while this was on its way.
        elif isinstance(message, Contribution):
            slot = reduction.slots[message.chunk]
            slot[reduction.positions[peer]] = parts[0]
            if len(slot) == reduction.terms.members:
                self._reduce(reduction, message.chunk)
        else:
            self._abandon(reduction)

    def _join(self, reduction: _Reduction, peer: int, position: int) -> None:
        self._reductions[reduction.terms.key] = reduction
        reduction.positions[peer] = position
        if len(reduction.positions) == reduction.terms.members:
            self._hungry[reduction.terms.key] = reduction
            self._hand_out_slots()

    def _reduce(self, reduction: _Reduction, chunk: int) -> None:
        terms, slot = reduction.terms, reduction.slots.pop(chunk)
        operands = [np.frombuffer(slot[position], reduction.dtype) for position in range(terms.members)]
        result = snapshot(fold(terms.op, operands))
        self._context.counters.switch_reductions += 1
        reduction.finished += 1
        last = reduction.finished == terms.chunks
        if last:
            del self._reductions[terms.key]
        self.free_slots += 1
        self._hand_out_slots(told_anyway=reduction)
        descriptor = encode(Outcome(terms.key, chunk, reduction.granted))
        for peer in reduction.positions:
            self.endpoint.send(peer, descriptor, result, ack_at_once=last)

    def _hand_out_slots(self, told_anyway: _Reduction | None = None) -> None:
        """Shares the free slots equally. A slot that is given always fills, so nobody starves."""
        while self.free_slots and self._hungry:
            share = -(-self._slots // len(self._hungry))
            key = min(self._hungry, key=lambda key: len(self._hungry[key].slots))
            reduction = self._hungry.pop(key)
            wanted = min(reduction.terms.chunks - reduction.granted, max(1, share - len(reduction.slots)))
            for _ in range(min(wanted, self.free_slots)):
                reduction.slots[reduction.granted] = {}
                reduction.granted += 1
                self.free_slots -= 1
            if reduction.granted < reduction.terms.chunks:
                self._hungry[key] = reduction
            if reduction is not told_anyway:
                for peer in reduction.positions:
                    self.endpoint.send(peer, encode(Credit(key, reduction.granted)))

    def _on_unreachable(self, peer: int) -> None:
        for reduction in [each for each in self._reductions.values() if peer in each.positions]:
            self._abandon(reduction)

    def _abandon(self, reduction: _Reduction) -> None:
        """Frees its slots and releases no partial sum. The orchestrator tells the members why."""
        if self._reductions.pop(reduction.terms.key, None):
            self._hungry.pop(reduction.terms.key, None)
            self.free_slots += len(reduction.slots)
            self._hand_out_slots()
