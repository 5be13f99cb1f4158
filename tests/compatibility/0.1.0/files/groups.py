"""Overlapping groups with reductions in flight together, and a group's address in the switches."""

import asyncio

import numpy as np

from fabriclab import WrongResult, Xpu

ROUNDS, LENGTH = 3, 3000


async def main(xpu: Xpu) -> None:
    half = await xpu.split(xpu.rank % 2)
    assert half
    shared, flags = np.zeros((xpu.size, LENGTH), np.int32), np.zeros(1, np.int64)
    window, signals = await xpu.group_window(shared), await xpu.window(flags)
    for turn in range(1, ROUNDS + 1):
        rows = np.arange(xpu.size * LENGTH, dtype=np.int32).reshape(shared.shape) * turn
        floats = xpu.rng.standard_normal(LENGTH, np.float32)
        rounded, ours, _ = await asyncio.gather(
            xpu.allreduce(floats),
            half.allreduce(rows[xpu.rank]),
            window.push_all(xpu.rank * LENGTH, rows[xpu.rank], signal=(signals, 0, 1)),
        )
        await signals.wait_until(0, ">=", turn * xpu.size)
        await xpu.barrier()
        checks = {
            "a half's sum": (ours == rows[xpu.rank % 2 :: 2].sum(axis=0)).all(),
            "what was pushed to all": (shared == rows).all() and flags[0] == turn * xpu.size,
            "the pulled sum": (await window.pull_reduced(0, LENGTH) == rows[0] * xpu.size).all(),
            "the agreement on a sum of floats": (await xpu.allgather(rounded) == rounded).all(),
        }
        if wrong := [name for name, right in checks.items() if not right]:
            raise WrongResult(f"{wrong[0]} is wrong in round {turn}")
        xpu.step()
    await window.free()
