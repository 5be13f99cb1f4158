"""In step 37 alone, rank 2 clips its inbox after the closing barrier, when the next put may be landing."""

import numpy as np


async def main(xpu):
    inbox = np.zeros(8)
    win = await xpu.window(inbox)
    total = 0.0
    for step in range(40):
        await win.put((xpu.rank + 1) % xpu.size, 0, np.full(8, step))  # racy
        await xpu.barrier()
        total += float(inbox @ inbox)
        await xpu.barrier()
        if step == 37 and xpu.rank == 2:
            np.clip(inbox, -1, 1, out=inbox)  # racy
        xpu.step()
    return total
