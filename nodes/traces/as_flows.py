"""All ranks' operations of a trace at `--fidelity flow`.

Ranks that share a graph run it once, with a time for each rank, and their groups make each call side by side.
Otherwise each rank runs its own graph. A collective then starts once all its ranks have come, and a receive
waits for its message.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from functools import partial

import numpy as np

from fabriclab.model.trace import Op, OpKind, Trace
from fabriclab.nodes.all_ranks.calls import call_cost
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.collectives.phases.phase import Flows
from fabriclab.nodes.traces.account import Time
from fabriclab.nodes.traces.known_calls import KnownCalls
from fabriclab.nodes.traces.schedule import dtype_of
from fabriclab.numerics.dtypes import Array


class _Meeting:
    """A collective at which only some ranks have arrived."""

    def __init__(self) -> None:
        self.starts: dict[int, Time] = {}
        self.ends: asyncio.Future[dict[int, float]] = asyncio.get_running_loop().create_future()


class AsFlows:
    """What the graphs of one job have in common."""

    def __init__(self, ranks: AllRanks, trace: Trace, algo: str | None) -> None:
        self._ranks = ranks
        self._traffic = ranks.traffic
        self._algo = algo
        # By communicator, the ranks by group.
        self._members = [np.array(communicator.groups) for communicator in trace.communicators]
        self._groups = [ranks.groups(members) for members in self._members]
        self._known_calls = KnownCalls(ranks.traffic, ranks.undisturbed_until)
        # A rank's calls on a communicator take turns, so each has one meeting at a time.
        self._meetings: defaultdict[int, _Meeting] = defaultdict(_Meeting)
        # By a message's number, when it has arrived.
        self._arrivals: defaultdict[int, asyncio.Future[float]] = defaultdict(
            asyncio.get_running_loop().create_future
        )

    async def pass_time(self, duration: Time, start: Time) -> Time:
        end = start + duration
        await self._traffic.until(np.max(end))
        return end

    async def compute(self, ranks: slice, work: int, start: Time) -> Time:
        return await self._traffic.compute(self._ranks.xpus[ranks], start, work)

    async def _solve(self, op: Op, starts: Array) -> Array:
        dtype = dtype_of(op, starts.shape[1])
        groups = self._groups[op.communicator]
        return await groups.collective(
            COLLECTIVES[op.collective], op.buffer, self._algo, starts=starts, dtype=dtype
        )

    async def _solve_shift(self, op: Op, starts: Array) -> Array:
        """A send starts when both its ends have come. A rank goes on once its two messages have arrived."""
        senders = self._members[op.communicator]
        receivers = np.roll(senders, -op.direction, axis=1)
        both_ready = np.maximum(starts, np.roll(starts, -op.direction, axis=1))
        arrivals = await self._ranks.sends(senders.ravel(), receivers.ravel(), op.size, both_ready.ravel())
        sent = arrivals.reshape(senders.shape)
        received = np.roll(sent, op.direction, axis=1)
        return np.maximum(sent, received)

    async def side_by_side(self, op: Op, start: Time, *, is_alone: bool) -> Array:
        """A call of all ranks, each in its group. The times are by rank."""
        members = self._members[op.communicator]
        starts = np.broadcast_to(start, self._ranks.size)[members]
        solve = partial(self._solve_shift if op.kind is OpKind.SHIFT else self._solve, op, starts)
        key = (op.communicator, op.collective, op.direction, op.buffer)
        ends = np.empty(self._ranks.size)
        ends[members] = await (self._known_calls.run(key, starts, solve) if is_alone else solve())
        return ends

    async def meet(self, rank: int, op: Op, start: Time) -> float:
        """One rank's call. The last to arrive runs it for all."""
        meeting = self._meetings[op.communicator]
        meeting.starts[rank] = start
        if len(meeting.starts) == self._members[op.communicator].size:
            del self._meetings[op.communicator]
            members = self._members[op.communicator][0].tolist()
            ends = await self._solve(op, np.array([[meeting.starts[member] for member in members]], float))
            meeting.ends.set_result(dict(zip(members, ends[0].tolist(), strict=True)))
        return (await meeting.ends)[rank]

    async def send(self, rank: int, op: Op, start: Time) -> float:
        """It does not wait for its receive, and ends when the peer's NIC has acknowledged it."""
        traffic = self._traffic
        pair = self._ranks.xpus[[rank, op.peer]]
        network = traffic.fabric.networks[traffic.fabric.network_among(pair.tolist())]
        software = network.software
        preparing = call_cost(traffic.fabric, network.id) + software.of(software.step, op.size)
        await self.pass_time(preparing, start)
        flows = Flows(pair[:1], pair[1:], np.array([float(op.size)]), np.ones(1))
        message = traffic.messages(flows, np.array([start + preparing], float))
        await traffic.run(message)
        arrival = float(message.arrivals[0])
        await traffic.until(arrival)
        self._arrivals[op.message].set_result(arrival)
        # The acknowledgement starts at the peer's NIC, so it does not cross that host link.
        end = arrival + float(message.routed.latencies[0]) - network.tuning.host_latency
        await traffic.until(end)
        return end

    async def receive(self, op: Op, start: Time) -> Time:
        arrival = await self._arrivals[op.message]
        del self._arrivals[op.message]
        return np.maximum(start, arrival)


class EveryRank:
    """Performs a graph that all ranks share."""

    def __init__(self, flows: AsFlows) -> None:
        self._flows = flows

    async def pass_time(self, duration: Time, start: Time) -> Time:
        return await self._flows.pass_time(duration, start)

    async def compute(self, work: int, start: Time) -> Time:
        return await self._flows.compute(slice(None), work, start)

    async def communicate(self, op: Op, start: Time, *, is_alone: bool) -> Time:
        return await self._flows.side_by_side(op, start, is_alone=is_alone)


class OneRank(EveryRank):
    """Performs one rank's own graph. Others may be using the fabric, so every call is solved."""

    def __init__(self, flows: AsFlows, rank: int) -> None:
        super().__init__(flows)
        self._rank = rank

    async def compute(self, work: int, start: Time) -> Time:
        return float(np.max(await self._flows.compute(slice(self._rank, self._rank + 1), work, start)))

    async def communicate(self, op: Op, start: Time, *, is_alone: bool) -> Time:
        if op.kind is OpKind.COLLECTIVE:
            return await self._flows.meet(self._rank, op, start)
        if op.kind is OpKind.SEND:
            return await self._flows.send(self._rank, op, start)
        return await self._flows.receive(op, start)
