"""The built-in flows job: puts between ranks, with every byte checked where it lands."""

from __future__ import annotations

import asyncio

import numpy as np

from fabriclab.core.rng import generator
from fabriclab.core.units import SECOND
from fabriclab.model.job import Flow, FlowsProgram
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.workloads.checked_data import require_equal
from fabriclab.numerics.dtypes import Array, Sealed

_ROW_WORDS = 1021


def random_bytes(size: int, seed: int, *name: int | str) -> Array:
    """Each row is the same random words plus one of its own, which is quicker to make."""
    draw = generator(seed, *name).bit_generator.random_raw
    words = -(-size // 8)
    row = draw(min(words, _ROW_WORDS))
    rows = Sealed((-(-words // _ROW_WORDS), len(row)), np.uint64)
    np.add(row, draw(len(rows))[:, None], out=rows)
    return np.asarray(rows).reshape(-1).view(np.uint8)[:size]


async def main(job: FlowsProgram, xpu: Xpu) -> dict[int, int]:
    """Returns when each flow from this rank ended, in picoseconds, by its place in the job."""
    filled = [0] * xpu.size
    arriving = [0] * xpu.size
    # By the flow's number. Only this rank's own are kept, or memory would grow as ranks times flows.
    offsets: dict[int, int] = {}
    slots: dict[int, int] = {}
    for number, flow in enumerate(job.flows):
        if xpu.rank in (flow.src, flow.dst):
            offsets[number] = filled[flow.dst]
            slots[number] = arriving[flow.dst]
        filled[flow.dst] += flow.size
        arriving[flow.dst] += 1
    # All ranks start in the same instant, so these need no handshake, and a flow can start at 0.
    memory = np.zeros(filled[xpu.rank], np.uint8)
    window = Window(xpu, "flows", memory)
    landed = Window(xpu, "flows landed", np.zeros(arriving[xpu.rank], np.int8))
    ends: dict[int, int] = {}

    def payload(number: int, flow: Flow) -> Array:
        return random_bytes(flow.size, xpu._seed, "flow", number)

    async def send(number: int, flow: Flow) -> None:
        await asyncio.sleep(flow.start / SECOND)
        await window.put(flow.dst, offsets[number], payload(number, flow), signal=(landed, slots[number], 1))
        ends[number] = xpu._services.context.queue.now

    async def check_arrivals() -> None:
        for number, flow in enumerate(job.flows):
            if flow.dst == xpu.rank:
                await landed.wait_until(slots[number], "==", 1)
                got = memory[offsets[number] : offsets[number] + flow.size]
                require_equal(got, payload(number, flow), f"flow {number} from rank {flow.src} to {flow.dst}")

    sends = [send(number, flow) for number, flow in enumerate(job.flows) if flow.src == xpu.rank]
    await asyncio.gather(*sends, check_arrivals())
    xpu.step()
    return ends
