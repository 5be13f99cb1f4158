"""Reductions that the engine fetches itself: a load from a group's address, and MoE's combine."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from fabriclab.model.device import Context
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import Combine, Fetch, Fetched, Pull, Tree, encode
from fabriclab.model.trees import count_members
from fabriclab.numerics.arithmetic import accumulate, finish, weighted_sum, wide_type
from fabriclab.numerics.dtypes import Array, dtype_named, snapshot
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint


@dataclass(slots=True)
class _Job:
    ticket: int
    asker: int
    answer: Fetched
    # Whom to ask what, in order of addition.
    questions: list[tuple[int, Fetch | Pull]]
    reduce: Callable[[list[memoryview]], Array]
    operands: dict[int, memoryview] = field(default_factory=dict)


class EnginePulls:
    """All pulls queue in order, and count as one user of the slots."""

    def __init__(self, context: Context, endpoint: Endpoint, slots: Slots, glitches: MiscomputeFault) -> None:
        self._glitches = glitches
        self._context = context
        self._endpoint = endpoint
        self._slots = slots
        self._tickets = itertools.count()
        self._queued: deque[_Job] = deque()
        self._running: dict[int, _Job] = {}

    def pull(self, asker: int, pull: Pull, tree: Tree) -> None:
        ticket = next(self._tickets)
        dtype = dtype_named(pull.dtype)
        wide = wide_type(dtype, pull.op)
        xpus = self._context.fabric.xpus
        questions: list[tuple[int, Fetch | Pull]] = []
        for position, child in enumerate(tree.children):
            fetch = replace(pull.fetch, ticket=ticket, position=position)
            questions.append(
                (child.engine, replace(pull, fetch=fetch, route=child))
                if isinstance(child, Tree)
                else (child, fetch)
            )

        def reduce(operands: list[memoryview]) -> Array:
            types = (dtype if peer < xpus else wide for peer, _ in questions)
            total = accumulate(pull.op, list(map(np.frombuffer, operands, types)), wide)
            return finish(pull.op, total, dtype, count_members(tree)) if asker < xpus else total

        self._queue(_Job(ticket, asker, Fetched(pull.fetch.ticket, pull.fetch.position), questions, reduce))

    def combine(self, asker: int, combine: Combine) -> None:
        ticket = next(self._tickets)
        dtype = dtype_named(combine.dtype)
        questions: list[tuple[int, Fetch | Pull]] = [
            (term.member, Fetch(ticket, position, term.window, term.index, combine.count))
            for position, term in enumerate(combine.terms)
        ]

        def reduce(operands: list[memoryview]) -> Array:
            rows = [np.frombuffer(operand, dtype) for operand in operands]
            return weighted_sum(rows, [term.weight for term in combine.terms])

        self._queue(_Job(ticket, asker, Fetched(combine.ticket, 0), questions, reduce))

    def _queue(self, job: _Job) -> None:
        self._queued.append(job)
        self._slots.update(self)

    def slots_held(self) -> int:
        return len(self._running)

    def slots_wanted(self) -> int:
        return len(self._queued)

    def take_slots(self, count: int) -> None:
        jobs = [self._queued.popleft() for _ in range(count)]
        self._running |= {job.ticket: job for job in jobs}
        for job in jobs:
            for peer, question in job.questions:
                self._endpoint.send(peer, encode(question), express=True, ack_at_once=False)

    def on_fetched(self, fetched: Fetched, operand: memoryview) -> None:
        job = self._running.get(fetched.ticket)
        if job is None:
            return
        job.operands[fetched.position] = operand
        if not operand:
            self._end(job, NO_BYTES)
        elif len(job.operands) == len(job.questions):
            self._context.counters.switch_reductions += 1
            total = job.reduce([job.operands[i] for i in range(len(job.operands))])
            is_final = job.asker < self._context.fabric.xpus
            self._end(
                job, self._glitches.spoil(snapshot(total), total.itemsize) if is_final else snapshot(total)
            )

    def _end(self, job: _Job, result: memoryview) -> None:
        if self._running.pop(job.ticket, None):
            self._endpoint.send(job.asker, encode(job.answer), result, ack_at_once=False)
            self._slots.update(self, 1)
