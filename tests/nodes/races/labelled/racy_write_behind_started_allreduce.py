"""The noise is drawn after the allreduce has started, so that collective does not order it before the peer's
get."""

import asyncio

import numpy as np


async def main(xpu):
    noise = np.zeros(16)
    win = await xpu.window(noise)
    loss = asyncio.create_task(xpu.allreduce(np.ones(1024)))
    await xpu.compute("10ns")
    xpu.rng.standard_normal(out=noise)  # racy
    await loss
    return await win.get((xpu.rank + 1) % xpu.size, 0, 16)  # racy
