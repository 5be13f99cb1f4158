"""Racy: a rank clears its gradients while the others' pull_reduced may still read them."""

import numpy as np


async def main(xpu):
    grads = np.zeros(32, np.float32)
    win = await xpu.group_window(grads)
    grads[:] = xpu.rank
    await xpu.barrier()
    shard = await win.pull_reduced(8 * xpu.rank, 8)  # racy
    np.multiply(grads, 0, out=grads)  # racy
    return shard
