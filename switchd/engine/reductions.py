"""Reductions that members push, as in SHARP: allreduce, reduce and reduce_scatter.

Every member joins first. The engine then takes slots for the first chunks, and tells the members by credit.
Each slot that fills is added up and freed for the next chunk, and the new credit rides on the result.

In a tree of two tiers, each leaf joins the spine as one member, once all of its own have joined. It takes a
slot only for a chunk that has one in the spine, sends partial sums up in a wider type, and passes results
down. Only the root rounds to the final type.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from fabriclab.core.payload import Payload
from fabriclab.core.recent import RecentKeys
from fabriclab.core.units import wire_time
from fabriclab.model.delay_line import DelayLine
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import (
    Contribution,
    Credit,
    Join,
    ReducedChunk,
    ReductionMessage,
    Withdraw,
    encode,
)
from fabriclab.numerics.arithmetic import accumulate, finish, wide_type
from fabriclab.numerics.dtypes import Array, DType, dtype_named, elements_of, snapshot
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint


@dataclass(slots=True)
class _Member:
    # Its place in the order of additions.
    position: int
    # The type of its operands. Those of an engine are partial sums, and so are wide.
    dtype: DType
    # The bytes of the result that it wants, from and to.
    wants: tuple[int, int]
    # The latest credit that it was sent.
    credit: int = -1


class _Reduction:
    def __init__(
        self,
        context: NetworkContext,
        terms: Join,
        *,
        endpoint: Endpoint,
        pool: Slots,
        miscompute: MiscomputeFault,
        adding_rates: dict[int, int],
        adds_until: dict[int, int],
        on_delayed_sum: Callable[[], None],
    ) -> None:
        self.terms = terms
        # By address.
        self.members: dict[int, _Member] = {}
        self._context = context
        self._endpoint = endpoint
        self._pool = pool
        self._miscompute = miscompute
        self._adding_rates = adding_rates
        self._adds_until = adds_until
        self._adder = DelayLine(context) if adding_rates else None
        self._on_delayed_sum = on_delayed_sum
        self._chunks = terms.chunks
        self._dtype = dtype_named(terms.dtype)
        self._wide = wide_type(self._dtype, terms.op)
        # The operands so far, by chunk and then by position.
        self._slots: dict[int, dict[int, Array]] = {}
        self._all_have_joined = False
        # How many chunks the tier above has a slot for, how many have had one here, and how many are summed.
        self._allowed = 0
        self._granted = 0
        self._summed = 0
        # The bytes of the result that the tier above has yet to send.
        self._bytes_from_above = 0
        # While this is set, new credit waits for the result that is about to be sent.
        self._result_follows = False

    @property
    def is_over(self) -> bool:
        return self._all_have_joined and self._summed == self._chunks and not self._bytes_from_above

    def slots_held(self) -> int:
        return len(self._slots)

    def slots_wanted(self) -> int:
        wanted = self._allowed - self._granted
        if self.terms.burst == 1:
            return wanted
        # A chunk of several frames takes one slot, so it holds only as many as its frames would have fitted.
        slots_per_chunk = min(self.terms.burst, self._context.network.transport.bursts.slots_per_chunk)
        most = max(1, self._pool.total // slots_per_chunk)
        return min(wanted, most - len(self._slots))

    def take_slots(self, count: int) -> None:
        for chunk in range(self._granted, self._granted + count):
            self._slots[chunk] = {}
        self._granted += count
        if not self._result_follows:
            self._tell_members(0, NO_BYTES)

    def join(self, peer: int, terms: Join) -> None:
        dtype = self._wide if self._context.fabric.is_switch(peer) else self._dtype
        self.members[peer] = _Member(terms.place.position, dtype, terms.wants)
        if len(self.members) < terms.place.members:
            return
        if terms.above is None:
            self.on_credit(self._chunks)
            return
        wants = [member.wants for member in self.members.values()]
        start = min((start for start, end in wants if start < end), default=0)
        end = max((end for start, end in wants if start < end), default=0)
        self._bytes_from_above = end - start
        own_join = replace(terms, place=terms.above, above=None, wants=(start, end))
        self._endpoint.send(terms.above.engine, encode(own_join))

    def on_credit(self, limit: int, offset: int = 0, result: Payload = NO_BYTES) -> None:
        """Takes credit from the tier above, and passes on the result that may have come with it."""
        self._all_have_joined = True
        self._allowed = max(self._allowed, limit)
        self._bytes_from_above -= len(result)
        self._advance(0, offset, result)

    def contribute(self, peer: int, chunk: int, operand: Payload) -> None:
        slot = self._slots[chunk]
        member = self.members[peer]
        slot[member.position] = elements_of(operand, member.dtype)
        if len(slot) < len(self.members):
            return
        if not self._adding_rates and not self._adder:
            self._reduce(chunk)
            return
        # A fault may have changed the rates since the reduction began. Its sums still keep their order.
        if self._adder is None:
            self._adder = DelayLine(self._context)
        end = self._context.queue.now
        if self._adding_rates:
            start = max(end, *(self._adds_until.get(address, 0) for address in self.members))
            rate = min(self._adding_rates[address] for address in self.members)
            end = start + wire_time(len(operand), rate)
            self._adds_until.update(dict.fromkeys(self.members, end))
        self._adder.at(end, partial(self._reduce_after_delay, chunk))

    def _reduce_after_delay(self, chunk: int) -> None:
        self._reduce(chunk)
        self._on_delayed_sum()

    def _reduce(self, chunk: int) -> None:
        terms = self.terms
        slot = self._slots.pop(chunk)
        total = accumulate(terms.op, [slot[position] for position in range(len(slot))], self._wide)
        size = len(total) * self._dtype.itemsize
        frames = -(-size * terms.burst // terms.chunk_bytes)
        self._context.counters.switch_reductions += frames
        self._summed += 1
        if terms.above is None:
            result = snapshot(finish(terms.op, total, self._dtype, terms.ranks))
        else:
            result = NO_BYTES
            self._endpoint.send(
                terms.above.engine,
                encode(Contribution(terms.key, chunk)),
                snapshot(total),
                ack_at_once=self._summed == self._chunks,
                burst=terms.burst,
            )
        self._advance(1, chunk * terms.chunk_bytes, result)

    def _advance(self, slots_released: int, offset: int, result: Payload) -> None:
        """Takes what slots it can, and sends the members their new credit together with this result."""
        self._result_follows = True
        self._pool.update(self, slots_released)
        self._result_follows = False
        self._tell_members(offset, self._miscompute.spoil(result, self._dtype.itemsize))

    def _tell_members(self, offset: int, result: Payload) -> None:
        """Sends each member the part of a result that it wants, or else credit alone if that is due."""
        key = self.terms.key
        burst = self.terms.burst
        limit = self._granted
        result_end = offset + len(result)
        whole = encode(ReducedChunk(key, limit, offset))
        is_last = self.is_over
        for peer, member in self.members.items():
            start, end = member.wants
            if start <= offset < result_end <= end:
                self._endpoint.send(peer, whole, result, ack_at_once=is_last, burst=burst)
                member.credit = limit
                continue
            start = max(start, offset)
            end = min(end, result_end)
            if start < end:
                part = result[start - offset : end - offset]
                self._endpoint.send(peer, encode(ReducedChunk(key, limit, start)), part, burst=burst)
                member.credit = limit
            elif self._is_credit_due(member, limit):
                self._endpoint.send(peer, encode(Credit(key, limit)), express=True)
                member.credit = limit

    def _is_credit_due(self, member: _Member, limit: int) -> bool:
        """Credit takes a frame of its own only once it would double what the member has left."""
        return limit - member.credit >= max(1, member.credit - self._summed)

    def neighbouring_engines(self) -> list[int]:
        above = [self.terms.above.engine] if self.terms.above else []
        return above + [peer for peer in self.members if self._context.fabric.is_switch(peer)]

    def halt(self) -> None:
        """Cancels the additions that are under way."""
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
        context: NetworkContext,
        endpoint: Endpoint,
        slots: Slots,
        miscompute: MiscomputeFault,
        adding_rates: dict[int, int],
    ) -> None:
        """A reduction adds at the least of its members' `adding_rates`. With none, adding takes no time."""
        # By key.
        self.active: dict[int, _Reduction] = {}
        self._context = context
        self._endpoint = endpoint
        self._slots = slots
        self._miscompute = miscompute
        self._adding_rates = adding_rates
        # By neighbour. Reductions that share one share its rate, or cutting a tensor up would beat that rate.
        self._adds_until = dict.fromkeys(adding_rates, 0)
        # A late `Join` must not start one of these again.
        self._withdrawn = RecentKeys()

    def on_message(self, peer: int, message: ReductionMessage, payload: Payload) -> None:
        # There is none if the reduction ended while this message was on its way.
        reduction = self.active.get(message.key)
        if isinstance(message, Contribution):
            if reduction:
                reduction.contribute(peer, message.chunk, payload)
        elif isinstance(message, ReducedChunk):
            if reduction:
                reduction.on_credit(message.limit, message.offset, payload)
        elif isinstance(message, Credit):
            if reduction:
                reduction.on_credit(message.limit)
        elif isinstance(message, Join):
            self._join(peer, message)
        elif isinstance(message, Withdraw):
            self._abandon(message.key, told_by=peer)
        else:
            assert_never(message)
        self._retire_if_over(message.key)

    def halt(self) -> None:
        for reduction in self.active.values():
            reduction.halt()

    def _join(self, peer: int, terms: Join) -> None:
        if terms.key in self._withdrawn:
            return
        if terms.key not in self.active:
            self.active[terms.key] = _Reduction(
                self._context,
                terms,
                endpoint=self._endpoint,
                pool=self._slots,
                miscompute=self._miscompute,
                adding_rates=self._adding_rates,
                adds_until=self._adds_until,
                on_delayed_sum=partial(self._retire_if_over, terms.key),
            )
        self.active[terms.key].join(peer, terms)

    def _retire_if_over(self, key: int) -> None:
        if key in self.active and self.active[key].is_over:
            del self.active[key]

    def _abandon(self, key: int, told_by: int) -> None:
        """Frees a reduction's slots throughout its tree, and releases no partial sum."""
        self._withdrawn.add(key)
        if reduction := self.active.pop(key, None):
            reduction.abandon()
            for engine in reduction.neighbouring_engines():
                if engine != told_by:
                    self._endpoint.send(engine, encode(Withdraw(key)))
