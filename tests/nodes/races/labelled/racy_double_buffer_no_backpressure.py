"""Racy: the third put reuses the first buffer, and nothing says that the consumer is done with it."""

import numpy as np


async def main(xpu):
    memory = np.zeros(32, np.float32)
    front, back = memory[:16], memory[16:]
    win, sent = await xpu.window(memory), await xpu.window(np.zeros(1, np.int64))
    outputs = []
    for step in range(3):
        if xpu.rank == 0:
            await win.put(1, 16 * (step % 2), np.full(16, step), signal=(sent, 0, 1))  # racy
            await xpu.compute("20us")
        elif xpu.rank == 1:
            await sent.wait_until(0, ">", step)
            outputs.append(front.astype(np.float64))  # racy
            front, back = back, front
    return outputs
