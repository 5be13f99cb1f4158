"""The job that replays a trace. Each pass through its graphs is a step.

A rank that only sends, or is only a root, waits for nobody. Pass after pass, its messages would pile up at a
slower rank. So no rank of such a trace starts a pass until all have ended the one before the last.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from fabriclab.model.trace import Op, OpKind, Trace
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.collectives.kinds import ALLTOALL, COLLECTIVES
from fabriclab.nodes.job_kinds.base import SteppedProgram, untimed_barrier
from fabriclab.nodes.job_kinds.memory import (
    BYTES_PER_CONNECTION,
    COPIES_OF_TENSORS,
    MemoryNeeds,
    traffic_bytes,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.traces.account import Account
from fabriclab.nodes.traces.as_flows import AsFlows, EveryRank, OneRank
from fabriclab.nodes.traces.schedule import Graph, Pass
from fabriclab.nodes.traces.with_data import WithData


class TraceProgram(SteppedProgram, frozen=True, kw_only=True, dict=True):
    trace: Trace

    @property
    def may_compute(self) -> bool:
        return True

    def describe(self) -> str:
        trace = self.trace
        return f"trace {trace.name}" + (f" ({', '.join(trace.changes)})" if trace.changes else "")

    def proof(self) -> str:
        if any(op.buffer for op, _ in self._transfers()):
            return "every element right"
        return "every rank passed, with no element to check"

    def _transfers(self) -> Iterator[tuple[Op, int]]:
        """Each call or send that crosses the fabric, with the number of ranks that it stands for."""
        trace = self.trace
        ranks = trace.ranks if trace.is_shared else 1
        for graph in trace.graphs:
            for op in graph:
                if op.kind is not OpKind.RECV and trace.crosses_the_fabric(op):
                    yield op, ranks

    @cached_property
    def _bytes_of_a_pass(self) -> tuple[int, float]:
        """Those that all ranks hand over, and about those that reach them."""
        handed_over = 0
        received = 0.0
        for op, ranks in self._transfers():
            factor = 1.0
            if op.kind is OpKind.COLLECTIVE:
                factor = COLLECTIVES[op.collective].bus_factor(self.trace.communicators[op.communicator].size)
            handed_over += op.buffer * ranks
            received += op.buffer * ranks * factor
        return handed_over, received

    def payload_per_rank(self, ranks: int) -> float:
        return self._bytes_of_a_pass[0] / ranks

    def bus_factor(self, ranks: int) -> float:
        handed_over, received = self._bytes_of_a_pass
        return received / handed_over if handed_over else 1

    def _largest_calls(self) -> dict[tuple[int, str], int]:
        """The largest buffer of each collective on each communicator."""
        largest: dict[tuple[int, str], int] = {}
        for op, _ in self._transfers():
            if op.kind is OpKind.COLLECTIVE:
                key = (op.communicator, op.collective)
                largest[key] = max(op.buffer, largest.get(key, 0))
        return largest

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        """Each communicator has one call at a time, and every message may be waiting for its receive."""
        tensors: dict[int, int] = {}
        traffic: dict[int, int] = {}
        for (number, name), buffer in self._largest_calls().items():
            communicator = self.trace.communicators[number]
            groups = len(communicator.groups)
            held = COPIES_OF_TENSORS * groups * communicator.size * buffer
            tensors[number] = max(held, tensors.get(number, 0))
            connections = groups * traffic_bytes(COLLECTIVES[name], self.algo, communicator.size)
            traffic[number] = max(connections, traffic.get(number, 0))
        sends = [op.size for op, _ in self._transfers() if op.kind is OpKind.SEND]
        passes_under_way = 1 if self.iters == 1 else 2
        pairs = min(len(sends), ranks**2)
        shifted = max((op.size for op, _ in self._transfers() if op.kind is OpKind.SHIFT), default=0)
        if shifted:
            pairs += 2 * ranks
        in_messages = 2 * passes_under_way * sum(sends) + COPIES_OF_TENSORS * ranks * shifted
        return MemoryNeeds(
            tensors=sum(tensors.values()) + in_messages,
            traffic=sum(traffic.values()) + pairs * BYTES_PER_CONNECTION,
        )

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        flows: dict[int, int] = {}
        for number, name in self._largest_calls():
            communicator = self.trace.communicators[number]
            size = communicator.size
            has_all_pairs = name == ALLTOALL.name or self.algo == "direct"
            peers = size - 1 if has_all_pairs else 2 * size.bit_length()
            flows[number] = max(len(communicator.groups) * size * peers, flows.get(number, 0))
        return ranks + sum(flows.values())

    @cached_property
    def _shared_graph(self) -> Graph:
        return Graph(self.trace, self.trace.graphs[0])

    def _graph_of(self, rank: int) -> Graph:
        return self._shared_graph if self.trace.is_shared else Graph(self.trace, self.trace.graphs[rank])

    @cached_property
    def _may_run_ahead(self) -> bool:
        """Whether a rank might end a pass without waiting for those that it sends to."""
        return any(
            op.kind is OpKind.SEND or (op.kind is OpKind.COLLECTIVE and COLLECTIVES[op.collective].is_rooted)
            for op, _ in self._transfers()
        )

    def _lines_up_after(self, step: int) -> bool:
        """Whether the pass after the next has to wait until all ranks have ended this one."""
        return self._may_run_ahead and (self.is_endless or step + 2 < self.iters)

    async def main(self, xpu: Xpu) -> dict[str, Any]:
        graph = self._graph_of(xpu.rank)
        performer = WithData(xpu, self.trace, self.algo)
        account = Account(self.trace)
        # It runs beside the next pass, so it delays only a rank that is a whole pass ahead.
        lining_up: asyncio.Future[None] | None = None
        try:
            for step in self.steps():
                performer.step = step
                await Pass(graph, performer, account, performer.now).run()
                if lining_up:
                    await lining_up
                if self._lines_up_after(step):
                    lining_up = asyncio.ensure_future(untimed_barrier(xpu))
                xpu.step()
        finally:
            if lining_up:
                lining_up.cancel()
        return account.returned()

    async def flow_main(self, ranks: AllRanks) -> list[dict[str, Any]]:
        trace = self.trace
        flows = AsFlows(ranks, trace, self.algo)
        graphs = [self._graph_of(rank) for rank in range(len(trace.graphs))]
        accounts = [Account(trace) for _ in graphs]
        lined_up_at = 0.0
        for step in self.steps():
            ranks.start_step()
            if trace.is_shared:
                ends = await Pass(graphs[0], EveryRank(flows), accounts[0], ranks.ready).run()
            else:
                passes = [
                    Pass(graphs[rank], OneRank(flows, rank), accounts[rank], start)
                    for rank, start in enumerate(ranks.ready.tolist())
                ]
                ends = np.array(await asyncio.gather(*map(Pass.run, passes)))
            await ranks.wait_until(np.maximum(ends, lined_up_at))
            if self._lines_up_after(step):
                lined_up_at = float(np.max(ends))
            ranks.step()
        returned = [account.returned() for account in accounts]
        return returned * ranks.size if trace.is_shared else returned
