"""The built-in collective job: every rank checks every element of every iteration."""

from __future__ import annotations

import asyncio
import itertools

from fabriclab.core.errors import WrongResult
from fabriclab.core.units import SECOND, format_time
from fabriclab.model.job import CollectiveProgram, FileProgram, Measurement
from fabriclab.nodes.collectives.choice import ROOTED
from fabriclab.nodes.program.algorithms import UserFile
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.workloads.cases import Case, case_for
from fabriclab.nodes.workloads.checked_data import differences, tidied


async def main(job: CollectiveProgram, xpu: Xpu) -> Measurement | None:
    """A job that is measured counts wrong elements, where any other stops at the first."""
    services = xpu._services
    clock = xpu._services.context.queue
    measured = Measurement([], [], 0)
    if job.file:
        await prepare_algorithm(xpu, job.file, job.max_bytes)
    for step in range(job.iters) if job.iters else itertools.count():
        case = await case_for(job, xpu, step)
        if job.collective == "combine" or (0 < step == job.warmup and job.collective in ROOTED):
            await line_up(xpu)
        services.steps.start()
        start = clock.now
        got = await case.call()
        if job.measured:
            measured.starts.append(start)
            measured.ends.append(clock.now)
        wrong, problem = _judge(case, got) if job.checked else (0, "")
        if wrong and not job.measured:
            raise WrongResult(f"rank {xpu.rank}'s result in step {step} {problem}")
        measured.wrong += wrong
        xpu.step()
        # Or they would be held while the next step makes its own.
        del case, got
    services.algorithms = {each for each in services.algorithms if each[0] == job.collective}
    if job.collective == "barrier" and job.checked and job.file:
        await _check_barrier(job, xpu, measured)
    return measured if job.measured else None


async def _check_barrier(job: CollectiveProgram, xpu: Xpu, measured: Measurement) -> None:
    """A barrier returns no data. In one more round, nobody may leave before the last has come."""
    late = xpu._services.context.fabric.transport.rtt_ps * 4 * xpu.size
    await asyncio.sleep(late / SECOND * (xpu.rank == xpu._seed % xpu.size))
    came = xpu.now
    await xpu.barrier(job.algo)
    left = xpu.now
    last = float(await xpu._collective("arrivals", lambda scope: scope.allreduce(came, "max", "tree")))
    if left < last and not job.measured:
        raise WrongResult(f"rank {xpu.rank} left the barrier {format_time((last - left) * SECOND)} too early")
    measured.wrong += int(left < last)


async def prepare_algorithm(xpu: Xpu, file: FileProgram, max_bytes: int) -> None:
    algorithm = xpu._files[file.path] = UserFile(xpu, file)
    await algorithm.prepare(xpu, max_bytes)
    await line_up(xpu)


async def line_up(xpu: Xpu) -> None:
    """Keeps a rank that was slow in the untimed part from making the others' timed part look slow."""
    await xpu._collective("line up", lambda scope: scope.barrier())


def _judge(case: Case, got: object) -> tuple[int, str]:
    return differences(tidied(got, case.tidy), case.expected())
