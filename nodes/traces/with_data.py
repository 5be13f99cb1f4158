"""One rank's operations of a trace, in frames. All that it gets is checked."""

from __future__ import annotations

import asyncio

from fabriclab.core.errors import WrongResult
from fabriclab.core.rng import stable_hash
from fabriclab.core.units import SECOND
from fabriclab.model.trace import Op, OpKind, Trace
from fabriclab.nodes.checking.compare import difference, require_equal
from fabriclab.nodes.checking.data import random_bytes
from fabriclab.nodes.collectives.collective import CallSpec
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.program.group import Group
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.traces.account import Time
from fabriclab.nodes.traces.schedule import dtype_of
from fabriclab.numerics.dtypes import Array, item_size


class WithData:
    def __init__(self, xpu: Xpu, trace: Trace, algo: str | None) -> None:
        # The number of the pass, from which its data follows.
        self.step = 0
        self._xpu = xpu
        self._trace = trace
        self._algo = algo
        self._groups: dict[int, Group] = {}
        # A scope's sends do not wait for their receives. A trace may start with a send on every rank.
        self._messages = xpu._scope("trace")

    @property
    def now(self) -> int:
        return self._xpu._services.context.queue.now

    async def pass_time(self, duration: Time, start: Time) -> Time:
        await asyncio.sleep(float(duration) / SECOND)
        return self.now

    async def compute(self, work: int, start: Time) -> Time:
        await self._xpu._services.processor.compute(work)
        return self.now

    async def communicate(self, op: Op, start: Time, *, is_alone: bool) -> Time:
        if op.kind is OpKind.COLLECTIVE:
            await self._collective(op)
        elif op.kind is OpKind.SHIFT:
            await self._shift(op)
        elif op.kind is OpKind.SEND:
            await self._send(op, self._messages, op.peer)
        else:
            await self._receive(op, self._messages, op.peer)
        return self.now

    async def _shift(self, op: Op) -> None:
        group = self._group_of(op.communicator)
        receiver = (group.rank + op.direction) % group.size
        sender = (group.rank - op.direction) % group.size
        await asyncio.gather(self._send(op, group, receiver), self._receive(op, group, sender))

    async def _send(self, op: Op, group: Group, peer: int) -> None:
        own_xpu = group._members[group.rank]
        await self.pass_time(group._services.networks.call_cost((own_xpu, group._members[peer])), self.now)
        await group.send(peer, self._payload(op, own_xpu), op.message)

    async def _receive(self, op: Op, group: Group, peer: int) -> None:
        got = await group.recv(peer, op.message)
        require_equal(got, self._payload(op, group._members[peer]), self._subject(op))

    def _payload(self, op: Op, sending_xpu: int) -> Array:
        xpu = self._xpu
        name = ("trace", self.step, op.message, sending_xpu)
        return random_bytes(op.size, xpu._seed, *name, is_blank=xpu._is_blank)

    def _subject(self, op: Op) -> str:
        return f"rank {self._xpu.rank}'s result of {op.place} in pass {self.step}"

    async def _collective(self, op: Op) -> None:
        group = self._group_of(op.communicator)
        dtype = dtype_of(op, group.size)
        spec = CallSpec(
            group=group,
            # Each call of each group has data of its own, so that a mix-up between them would show.
            seed=stable_hash(self._xpu._seed, group._key),
            step=group._calls,
            count=op.buffer // item_size(dtype),
            dtype=dtype,
            op="sum",
            root=0,
            algo=self._algo,
        )
        call = await COLLECTIVES[op.collective].checked_call(spec)
        got = await call.start()
        if found := difference(got, call.expected(), call.normalise):
            raise WrongResult(f"{self._subject(op)} {found.problem}")

    def _group_of(self, communicator: int) -> Group:
        """Every rank knows all groups from the trace, so making one takes no exchange."""
        if communicator not in self._groups:
            xpu = self._xpu
            ranks = next(each for each in self._trace.communicators[communicator].groups if xpu.rank in each)
            key = stable_hash(xpu._key, "trace", communicator, ranks[0])
            members = tuple(xpu._members[rank] for rank in ranks)
            self._groups[communicator] = Group(xpu._services, xpu._modules, key, members)
        return self._groups[communicator]
