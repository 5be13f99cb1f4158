"""A put replaces a whole record while the owner ages one field of every record."""

import numpy as np

ENTRY = np.dtype([("key", np.int64), ("age", np.int32), ("score", np.float32)])


async def main(xpu):
    table = np.zeros(8, ENTRY)
    win = await xpu.window(table)
    if xpu.rank == 3:
        await win.put(1, 5, np.array([(42, 0, 0.5)], ENTRY))  # racy
    elif xpu.rank == 1:
        table["age"] += 1  # racy
    await xpu.barrier()
