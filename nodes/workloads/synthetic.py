"""The built-in workloads. Every rank checks all that it gets, in every step."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable

import numpy as np

from fabriclab.core.rng import generator
from fabriclab.core.units import SECOND
from fabriclab.model.job import Incast, Inference, Moe, Permutation, Training, WorkloadProgram
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.workloads.checked_data import reduction_data, require_equal
from fabriclab.nodes.workloads.collective import line_up, prepare_algorithm
from fabriclab.nodes.workloads.flows import random_bytes
from fabriclab.nodes.workloads.moe import Layer, routes_for
from fabriclab.numerics.dtypes import Array, item_size

# The destination, and the start and end in picoseconds.
SentFlow = tuple[int, int, int]

# By all ranks together, so that an endless job does not fill the memory.
_MAX_FLOWS_KEPT = 100_000


async def main(job: WorkloadProgram, xpu: Xpu) -> list[SentFlow] | None:
    work = job.work
    steps = range(job.iters) if job.iters else itertools.count()
    if isinstance(work, Incast | Permutation):
        return await _puts(work, xpu, steps)
    if job.file:
        await prepare_algorithm(xpu, job.file, work.max_bytes(xpu.size))
    if isinstance(work, Moe):
        await _moe(work, job.algo, xpu, steps)
    elif isinstance(work, Training):
        await _training(work, job.algo, xpu, steps)
    else:
        await _inference(work, job.algo, xpu, steps)
    return None


async def _moe(work: Moe, algo: str | None, xpu: Xpu, steps: Iterable[int]) -> None:
    for step in steps:
        routes = routes_for(xpu._seed, step, xpu.size * work.tokens, work.experts, work.top_k, work.skew)
        layer = Layer(xpu, step, routes, work.experts, work.hidden, work.dtype, algo)
        xpu._services.steps.start()
        got = await layer.dispatch()
        require_equal(
            got, layer.dispatched(), f"rank {xpu.rank}'s dispatch in step {step}", layer.tidy_dispatched
        )
        await _pass(work.compute * len(got.tokens))
        y = await layer.combine(got)
        require_equal(y, layer.combined(), f"rank {xpu.rank}'s combine in step {step}", layer.tidy_combined)
        xpu.step()


async def _training(work: Training, algo: str | None, xpu: Xpu, steps: Iterable[int]) -> None:
    """The backward pass takes two thirds of the computing, and sends each bucket as soon as it is ready."""
    forward = work.compute // 3
    for step in steps:
        data = reduction_data(
            xpu._seed, step, xpu.size, work.size // item_size(work.dtype), work.dtype, "sum"
        )
        xpu._services.steps.start()
        await _pass(forward)
        sums: list[asyncio.Future[Array]] = []
        for bucket in np.array_split(data.input_of(xpu.rank), work.buckets):
            await _pass((work.compute - forward) // work.buckets)
            if sums and algo in xpu._files:
                # The calls of a user's algorithm share one state, so they must not overlap.
                await sums[-1]
            sums.append(asyncio.ensure_future(xpu.allreduce(bucket, "sum", algo)))
        got = await asyncio.gather(*sums)
        require_equal(got, data.result(), f"rank {xpu.rank}'s gradient in step {step}", np.concatenate)
        xpu.step()


async def _inference(work: Inference, algo: str | None, xpu: Xpu, steps: Iterable[int]) -> None:
    """Requests are served in turn by all ranks together. A step starts when its request arrives."""
    clock = xpu._services.context.queue
    count = work.size // item_size(work.dtype)
    gaps = generator(xpu._seed, "arrivals")
    arrival = clock.now
    for step in steps:
        arrival += round(gaps.exponential(work.interval))
        await _pass(arrival - clock.now)
        xpu._services.steps.start(arrival)
        for layer in range(work.layers):
            data = reduction_data(xpu._seed, step * work.layers + layer, xpu.size, count, work.dtype, "sum")
            await _pass(work.compute // work.layers)
            got = await xpu.allreduce(data.input_of(xpu.rank), "sum", algo)
            require_equal(got, data.result(), f"rank {xpu.rank}'s layer {layer} of request {step}")
        xpu.step()


async def _puts(work: Incast | Permutation, xpu: Xpu, steps: Iterable[int]) -> list[SentFlow]:
    clock = xpu._services.context.queue
    size = work.size
    room = sum(dst == xpu.rank for dst in _destinations(work, xpu, 0).values())
    # All ranks start in the same instant, so these need no handshake.
    memory = np.zeros((room, size), np.uint8)
    window = Window(xpu, "puts", memory)
    landed = Window(xpu, "puts landed", np.zeros(1, np.int64))
    sent: list[SentFlow] = []
    for step in steps:
        if step:
            # Nobody writes again until all have checked.
            await line_up(xpu)
        xpu._services.steps.start()
        destinations = _destinations(work, xpu, step)
        start = clock.now
        if (dst := destinations.get(xpu.rank)) is not None:
            slot = [src for src, each in destinations.items() if each == dst].index(xpu.rank)
            data = random_bytes(size, xpu._seed, "put", step, xpu.rank)
            await window.put(dst, slot * size, data, signal=(landed, 0, 1))
            if step * xpu.size < _MAX_FLOWS_KEPT:
                sent.append((dst, start, clock.now))
        sources = [src for src, each in destinations.items() if each == xpu.rank]
        await landed.wait_until(0, ">=", room * (step + 1))
        for got, src in zip(memory, sources, strict=True):
            expected = random_bytes(size, xpu._seed, "put", step, src)
            require_equal(got, expected, f"the put from rank {src} to {xpu.rank} in step {step}")
        xpu.step()
    return sent


def _destinations(work: Incast | Permutation, xpu: Xpu, step: int) -> dict[int, int]:
    if isinstance(work, Incast):
        return {(work.root + 1 + each) % xpu.size: work.root for each in range(work.senders)}
    # One cycle through all ranks, so that none sends to itself unless it is alone.
    order = generator(xpu._seed, "permutation", step).permutation(xpu.size).tolist()
    return dict(zip(order, order[1:] + order[:1], strict=True))


async def _pass(duration: int) -> None:
    if duration > 0:
        await asyncio.sleep(duration / SECOND)
