"""Reductions that the engine fetches itself: a load from a group's address (NVLS), and MoE's combine."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from fabriclab.core.payload import Payload
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import Combine, Fetch, Fetched, Pull, Tree, encode
from fabriclab.model.trees import members_of
from fabriclab.numerics.arithmetic import accumulate, finish, weighted_sum, wide_type
from fabriclab.numerics.dtypes import Array, dtype_named, elements_of, snapshot
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint


@dataclass(slots=True)
class _Gather:
    """One pull or combine, which holds one slot while its operands are fetched."""

    ticket: int
    asker: int
    answer: Fetched
    # Whom to ask what, in order of addition.
    requests: list[tuple[int, Fetch | Pull]]
    reduce: Callable[[list[Payload]], Array]
    # By position.
    operands: dict[int, Payload] = field(default_factory=dict)


class EnginePulls:
    """All pulls queue in order, and count as one user of the slots."""

    def __init__(
        self, context: NetworkContext, endpoint: Endpoint, slots: Slots, miscompute: MiscomputeFault
    ) -> None:
        self._miscompute = miscompute
        self._context = context
        self._endpoint = endpoint
        self._slots = slots
        self._tickets = itertools.count()
        self._queued: deque[_Gather] = deque()
        self._running: dict[int, _Gather] = {}

    def pull(self, asker: int, pull: Pull, tree: Tree) -> None:
        ticket = next(self._tickets)
        dtype = dtype_named(pull.dtype)
        wide = wide_type(dtype, pull.op)
        fabric = self._context.fabric
        requests: list[tuple[int, Fetch | Pull]] = []
        for position, child in enumerate(tree.children):
            fetch = replace(pull.fetch, ticket=ticket, position=position)
            if isinstance(child, Tree):
                requests.append((child.engine, replace(pull, fetch=fetch, route=child)))
            else:
                requests.append((child, fetch))

        def reduce(operands: list[Payload]) -> Array:
            # Engines exchange partial sums in the wide type, and only the answer to an xPU is rounded.
            types = (dtype if fabric.is_nic(peer) else wide for peer, _ in requests)
            total = accumulate(pull.op, list(map(elements_of, operands, types)), wide)
            if fabric.is_switch(asker):
                return total
            return finish(pull.op, total, dtype, len(members_of(tree)))

        answer = Fetched(pull.fetch.ticket, pull.fetch.position)
        self._queue(_Gather(ticket, asker, answer, requests, reduce))

    def combine(self, asker: int, combine: Combine) -> None:
        ticket = next(self._tickets)
        dtype = dtype_named(combine.dtype)
        requests: list[tuple[int, Fetch | Pull]] = [
            (term.member, Fetch(ticket, position, term.window, term.index, combine.count))
            for position, term in enumerate(combine.terms)
        ]

        def reduce(operands: list[Payload]) -> Array:
            rows = [elements_of(operand, dtype) for operand in operands]
            return weighted_sum(rows, [term.weight for term in combine.terms])

        self._queue(_Gather(ticket, asker, Fetched(combine.ticket, 0), requests, reduce))

    def _queue(self, gather: _Gather) -> None:
        self._queued.append(gather)
        self._slots.update(self)

    def slots_held(self) -> int:
        return len(self._running)

    def slots_wanted(self) -> int:
        return len(self._queued)

    def take_slots(self, count: int) -> None:
        gathers = [self._queued.popleft() for _ in range(count)]
        self._running |= {gather.ticket: gather for gather in gathers}
        for gather in gathers:
            for peer, request in gather.requests:
                self._endpoint.send(peer, encode(request), express=True, ack_at_once=False)

    def on_fetched(self, fetched: Fetched, operand: Payload) -> None:
        gather = self._running.get(fetched.ticket)
        if gather is None:
            return
        gather.operands[fetched.position] = operand
        if not operand:
            # The member cannot serve its operand, so the asker is told that there will be no answer.
            self._end(gather, NO_BYTES)
        elif len(gather.operands) == len(gather.requests):
            self._context.counters.switch_reductions += 1
            total = gather.reduce([gather.operands[i] for i in range(len(gather.operands))])
            result = snapshot(total)
            if self._context.fabric.is_nic(gather.asker):
                result = self._miscompute.spoil(result, total.itemsize)
            self._end(gather, result)

    def _end(self, gather: _Gather, result: Payload) -> None:
        if self._running.pop(gather.ticket, None):
            self._endpoint.send(gather.asker, encode(gather.answer), result, ack_at_once=False)
            self._slots.update(self, released=1)
