"""The built-in collective job: every rank checks every element of every iteration."""

from __future__ import annotations

from fabriclab.core.dtypes import item_size
from fabriclab.nodes.jobs.checked_data import ReductionData, require_equal
from fabriclab.nodes.jobs.spec import CollectiveProgram
from fabriclab.nodes.program.xpu import Xpu


async def main(job: CollectiveProgram, xpu: Xpu) -> None:
    count = job.size // item_size(job.dtype)
    for step in range(job.iters):
        data = ReductionData(xpu._seed, step, xpu.size, count, job.dtype, job.op)
        got = await xpu.allreduce(data.input_of(xpu.rank), job.op, job.algo)
        require_equal(got, data.result(), f"rank {xpu.rank}'s result in step {step}")
        xpu.step()
