"""The job that makes the puts of a flow file. Every byte is checked where it lands."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fabriclab.core.parsing import whole_number
from fabriclab.core.units import MAX_TIME, SECOND
from fabriclab.core.wording import count
from fabriclab.model.job import Flow
from fabriclab.model.management import FlowsSoFar
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.checking.compare import require_equal
from fabriclab.nodes.checking.data import random_bytes
from fabriclab.nodes.job_kinds.base import FlowTime, Main, Program
from fabriclab.nodes.job_kinds.memory import (
    BYTES_PER_CONNECTION,
    BYTES_PER_MESSAGE,
    COPIES_OF_TENSORS,
    MemoryNeeds,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.services.base.descriptors import Put
from fabriclab.numerics.blank_array import new_zeros
from fabriclab.numerics.dtypes import Array

# A flow takes this much for the task that waits for its start, and for its record in the result.
_BYTES_PER_FLOW = 5 * 2**10
_MAX_FLOW_BYTES = 2**50


class FlowsProgram(Program, frozen=True):
    flows: list[Flow]

    def require_in_range(self, ranks: int) -> None:
        """For flows that were sent to a cluster. Those of a file are checked as it is read."""
        for flow in self.flows:
            whole_number(flow.src, 0, ranks - 1)
            whole_number(flow.dst, 0, ranks - 1)
            whole_number(flow.size, 0, _MAX_FLOW_BYTES)
            whole_number(flow.start, 0, MAX_TIME)

    @property
    def runs_user_code(self) -> bool:
        return False

    def options(self) -> dict[str, Any]:
        return {"flows": self}

    def describe(self) -> str:
        return count(len(self.flows), "flow")

    def proof(self) -> str:
        return "every byte right" if self._total_bytes() else "every flow ended, with no byte to check"

    def payload_per_rank(self, ranks: int) -> float:
        return self._total_bytes() / ranks

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        pairs = {frozenset((flow.src, flow.dst)) for flow in self.flows}
        most_at_once = max(Counter(flow.start for flow in self.flows).values(), default=0)
        # Further flows between a pair have connections of their own, but only while they are under way.
        further_flows = min(most_at_once, len(self.flows) - len(pairs))
        connections = (2 * len(pairs) + further_flows) * BYTES_PER_CONNECTION
        messages = len(self.flows) * _BYTES_PER_FLOW + most_at_once * BYTES_PER_MESSAGE
        return MemoryNeeds(tensors=COPIES_OF_TENSORS * self._total_bytes(), traffic=connections + messages)

    def _total_bytes(self) -> int:
        return sum(flow.size for flow in self.flows)

    def xpus_in_use(self, xpus: Sequence[int]) -> Iterable[int]:
        return [xpus[rank] for flow in self.flows for rank in (flow.src, flow.dst)] or xpus

    def has_checked_anything(self, ranks: int, finished: Collection[int], has_ended_a_step: bool) -> bool:
        return any(flow.dst in finished for flow in self.flows)

    @property
    def may_outlast_a_time_limit(self) -> bool:
        return True

    def flow_times(self, returned: Sequence[Any], so_far: Sequence[FlowsSoFar]) -> list[FlowTime]:
        ends: dict[int, int] = {}
        for own_ends in returned:
            ends |= own_ends or {}
        delivered: dict[int, int] = {}
        for known in so_far:
            ends |= known.ends
            delivered |= known.delivered
        return [
            FlowTime(
                src=flow.src,
                dst=flow.dst,
                size=flow.size,
                start=flow.start,
                end=ends.get(number),
                delivered=flow.size if number in ends else delivered.get(number, 0),
            )
            for number, flow in enumerate(self.flows)
        ]

    def load_main(self, modules: Modules) -> Main:
        return self.main

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        return len(self.flows)

    async def flow_main(self, ranks: AllRanks) -> list[dict[int, int]]:
        columns = np.array([(flow.src, flow.dst, flow.size, flow.start) for flow in self.flows])
        ends = await ranks.puts(*columns.T)
        ranks.step()
        ends_by_rank: list[dict[int, int]] = [{} for _ in range(ranks.size)]
        for number, (flow, end) in enumerate(zip(self.flows, ends.tolist(), strict=True)):
            ends_by_rank[flow.src][number] = end
        return ends_by_rank

    async def main(self, xpu: Xpu) -> dict[int, int]:
        """Returns when each flow from this rank ended, in picoseconds, by the flow's number."""
        bytes_to = [0] * xpu.size
        flows_to = [0] * xpu.size
        # Where each flow lands in its receiver's two windows, by the flow's number. Only this rank's own
        # flows are kept, or memory would grow as ranks times flows.
        offsets: dict[int, int] = {}
        flag_indexes: dict[int, int] = {}
        for number, flow in enumerate(self.flows):
            if xpu.rank in (flow.src, flow.dst):
                offsets[number] = bytes_to[flow.dst]
                flag_indexes[number] = flows_to[flow.dst]
            bytes_to[flow.dst] += flow.size
            flows_to[flow.dst] += 1
        # All ranks start in the same instant, so the windows need no handshake, and a flow can start at 0.
        memory = new_zeros((bytes_to[xpu.rank],), np.uint8, is_blank=xpu._is_blank)
        window = Window(xpu, "flows", memory)
        flags = np.zeros(flows_to[xpu.rank], np.int8)
        landed = Window(xpu, "flows landed", flags)
        ends: dict[int, int] = {}
        xpu._services.flows_so_far = lambda: FlowsSoFar(ends.copy(), self._bytes_landed(xpu, flags))

        def payload(number: int, flow: Flow) -> Array:
            return random_bytes(flow.size, xpu._seed, "flow", number, is_blank=xpu._is_blank)

        async def send(number: int, flow: Flow) -> None:
            await asyncio.sleep(flow.start / SECOND)
            signal = (landed, flag_indexes[number], 1)
            await window._put_flow(number + 1, flow.dst, offsets[number], payload(number, flow), signal)
            ends[number] = xpu._services.context.queue.now

        async def check_arrivals() -> None:
            for number, flow in enumerate(self.flows):
                if flow.dst == xpu.rank:
                    await landed.wait_until(flag_indexes[number], "==", 1)
                    got = memory[offsets[number] : offsets[number] + flow.size]
                    subject = f"flow {number} from rank {flow.src} to {flow.dst}"
                    require_equal(got, payload(number, flow), subject)

        sends = [send(number, flow) for number, flow in enumerate(self.flows) if flow.src == xpu.rank]
        await asyncio.gather(*sends, check_arrivals())
        xpu.step()
        return ends

    def _bytes_landed(self, xpu: Xpu, flags: Array) -> dict[int, int]:
        """By the number of each flow to this rank. `flags` has a 1 for each of those that is whole."""
        numbers = [number for number, flow in enumerate(self.flows) if flow.dst == xpu.rank]
        landed = {numbers[index]: self.flows[numbers[index]].size for index in np.flatnonzero(flags)}
        for landing in xpu._services.transfers.partly_landed():
            if isinstance(landing.descriptor, Put) and landing.descriptor.signal:
                landed[numbers[landing.descriptor.signal.index]] = landing.landed
        return landed
