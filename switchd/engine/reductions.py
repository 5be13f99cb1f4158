"""Reductions that members push: allreduce, reduce and reduce_scatter, alone or as a tier of a tree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from fabriclab.core.recent import RecentKeys
from fabriclab.core.units import wire_time
from fabriclab.model.delay_line import DelayLine
from fabriclab.model.device import Context
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import Contribution, Credit, Join, Message, ReducedChunk, Withdraw, encode
from fabriclab.numerics.arithmetic import accumulate, finish, wide_type
from fabriclab.numerics.dtypes import Array, dtype_named, snapshot
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint


@dataclass(slots=True)
class _Member:
    position: int
    wants: tuple[int, int]
    told: int = -1


class _Reduction:
    def __init__(
        self,
        context: Context,
        endpoint: Endpoint,
        pool: Slots,
        glitches: MiscomputeFault,
        terms: Join,
        rates: dict[int, int],
        on_late_sum: Callable[[], None],
    ) -> None:
        self._rates = rates
        self._on_late_sum = on_late_sum
        self._adder = DelayLine(context) if rates else None
        self._glitches = glitches
        self.terms = terms
        self.members: dict[int, _Member] = {}
        self._context = context
        self._endpoint = endpoint
        self._pool = pool
        self._chunks = terms.chunks
        self._dtype = dtype_named(terms.dtype)
        self._wide = wide_type(self._dtype, terms.op)
        # A slot holds every member's operand, so that arrival order cannot change the bits.
        self._slots: dict[int, dict[int, Array]] = {}
        self._agreed = False
        # Chunks that the tier above has a slot for, that have one here, and that are summed here.
        self._allowed = self._granted = self._summed = 0
        self._bytes_from_above = 0
        self._result_follows = False

    @property
    def is_over(self) -> bool:
        return self._agreed and self._summed == self._chunks and not self._bytes_from_above

    def slots_held(self) -> int:
        return len(self._slots)

    def slots_wanted(self) -> int:
        """A chunk of several frames takes one slot, but it asks for no more than would hold its frames."""
        wanted = self._allowed - self._granted
        burst = self.terms.burst
        return wanted if burst == 1 else min(wanted, max(1, self._pool.total // burst) - len(self._slots))

    def take_slots(self, count: int) -> None:
        for chunk in range(self._granted, self._granted + count):
            self._slots[chunk] = {}
        self._granted += count
        if not self._result_follows:
            self._tell_members(0, NO_BYTES)

    def join(self, peer: int, terms: Join) -> None:
        self.members[peer] = _Member(terms.seat.position, terms.wants)
        if len(self.members) < terms.seat.members:
            return
        if terms.above is None:
            self.on_credit(self._chunks)
            return
        wants = [each.wants for each in self.members.values() if each.wants[0] < each.wants[1]]
        first = min((w[0] for w in wants), default=0)
        end = max((w[1] for w in wants), default=0)
        self._bytes_from_above = end - first
        joining = replace(terms, seat=terms.above, above=None, wants=(first, end))
        self._endpoint.send(terms.above.engine, encode(joining))

    def on_credit(self, limit: int, offset: int = 0, result: memoryview = NO_BYTES) -> None:
        self._agreed = True
        self._allowed = max(self._allowed, limit)
        self._bytes_from_above -= len(result)
        self._move_on(0, offset, result)

    def contribute(self, peer: int, chunk: int, operand: memoryview) -> None:
        slot = self._slots[chunk]
        dtype = self._dtype if peer < self._context.fabric.xpus else self._wide
        slot[self.members[peer].position] = np.frombuffer(operand, dtype)
        if len(slot) < len(self.members):
            return
        if self._adder is None:
            self._reduce(chunk)
        else:
            start = max(self._context.queue.now, self._adder.end)
            rate = min(self._rates[member] for member in self.members)
            self._adder.at(start + wire_time(len(operand), rate), partial(self._reduce_late, chunk))

    def _reduce_late(self, chunk: int) -> None:
        self._reduce(chunk)
        self._on_late_sum()

    def _reduce(self, chunk: int) -> None:
        terms = self.terms
        slot = self._slots.pop(chunk)
        total = accumulate(terms.op, [slot[position] for position in range(len(slot))], self._wide)
        self._context.counters.switch_reductions += -(
            -len(total) * self._dtype.itemsize * terms.burst // terms.chunk_bytes
        )
        self._summed += 1
        result = NO_BYTES
        if terms.above is None:
            result = snapshot(finish(terms.op, total, self._dtype, terms.ranks))
        else:
            descriptor = encode(Contribution(terms.key, chunk))
            last = self._summed == self._chunks
            self._endpoint.send(
                terms.above.engine, descriptor, snapshot(total), ack_at_once=last, burst=terms.burst
            )
        self._move_on(1, chunk * terms.chunk_bytes, result)

    def _move_on(self, released: int, offset: int, result: memoryview) -> None:
        self._result_follows = True
        self._pool.update(self, released)
        self._result_follows = False
        self._tell_members(offset, self._glitches.spoil(result, self._dtype.itemsize))

    def _tell_members(self, offset: int, result: memoryview) -> None:
        """Credit rides on results. Without one it goes when half of what a member was told is used."""
        key = self.terms.key
        limit = self._granted
        end = offset + len(result)
        whole = encode(ReducedChunk(key, limit, offset))
        last = self.is_over
        for peer, member in self.members.items():
            first, stop = member.wants
            if first <= offset < end <= stop:
                self._endpoint.send(peer, whole, result, ack_at_once=last, burst=self.terms.burst)
            elif (first := max(first, offset)) < (stop := min(stop, end)):
                part = result[first - offset : stop - offset]
                self._endpoint.send(
                    peer, encode(ReducedChunk(key, limit, first)), part, burst=self.terms.burst
                )
            elif limit - member.told >= max(1, member.told - self._summed):
                self._endpoint.send(peer, encode(Credit(key, limit)))
            else:
                continue
            member.told = limit

    def engines_around(self) -> list[int]:
        above = [self.terms.above.engine] if self.terms.above else []
        return above + [peer for peer in self.members if peer >= self._context.fabric.xpus]

    def halt(self) -> None:
        if self._adder is not None:
            self._adder.clear()

    def abandon(self) -> None:
        self.halt()
        held = len(self._slots)
        self._slots = {}
        self._allowed = self._granted
        self._pool.update(self, held)


class EngineReductions:
    def __init__(
        self,
        context: Context,
        endpoint: Endpoint,
        slots: Slots,
        glitches: MiscomputeFault,
        rates: dict[int, int],
    ) -> None:
        """A reduction adds at the least of its members' `rates`. With none, adding takes no time."""
        self._rates = rates
        self._glitches = glitches
        self._withdrawn = RecentKeys()
        self._context = context
        self._endpoint = endpoint
        self._slots = slots
        self.active: dict[int, _Reduction] = {}

    def on_message(self, peer: int, message: Message, payload: memoryview) -> None:
        assert isinstance(message, Contribution | Credit | Join | Withdraw), message
        reduction = self.active.get(message.key)
        if isinstance(message, Withdraw):
            self._abandon(message.key, peer)
            return
        if isinstance(message, Join) and message.key not in self._withdrawn:
            reduction = reduction or _Reduction(
                self._context,
                self._endpoint,
                self._slots,
                self._glitches,
                message,
                self._rates,
                partial(self._retire, message.key),
            )
            self.active[message.key] = reduction
            reduction.join(peer, message)
        elif reduction is None:
            return  # It ended while this was on its way.
        elif isinstance(message, Contribution):
            reduction.contribute(peer, message.chunk, payload)
        elif isinstance(message, Credit):
            reduction.on_credit(
                message.limit, message.offset if isinstance(message, ReducedChunk) else 0, payload
            )
        self._retire(message.key)

    def _retire(self, key: int) -> None:
        if key in self.active and self.active[key].is_over:
            del self.active[key]

    def _abandon(self, key: int, because_of: int) -> None:
        """Frees its slots, and releases no partial sum."""
        self._withdrawn.add(key)
        if reduction := self.active.pop(key, None):
            reduction.abandon()
            for engine in reduction.engines_around():
                if engine != because_of:
                    self._endpoint.send(engine, encode(Withdraw(key)))
