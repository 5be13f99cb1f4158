"""The leader pulls the sum after every rank's fetch_add, and its push_all's signal lets each rank write
again."""

import numpy as np


async def main(xpu):
    gradient, total = np.zeros(16, np.float32), np.zeros(16, np.float32)
    gradients, totals = await xpu.group_window(gradient), await xpu.group_window(total)
    published = await xpu.group_window(np.zeros(1, np.int64))
    written = await xpu.window(np.zeros(1, np.int64))
    for step in range(8):
        lap, leader = divmod(step, xpu.size)
        gradient[...] = step + xpu.rank
        await written.fetch_add(leader, 0, 1)
        if xpu.rank == leader:
            await written.wait_until(0, ">=", xpu.size * (lap + 1))
            await totals.push_all(0, await gradients.pull_reduced(0, 16), signal=(published, 0, 1))
        await published.wait_until(0, ">=", step + 1)
        np.testing.assert_allclose(total, 4 * step + 6)
