"""A first program: every rank brings an array, and all get the sum.

fabriclab run upn512 --program examples/allreduce.py
"""

import numpy as np


async def main(xpu):
    x = np.arange(4, dtype=np.float32) + xpu.rank
    total = await xpu.allreduce(x)
    if xpu.rank == 0:
        print(f"{xpu.size} ranks summed to {total} in {xpu.now * 1e6:.2f} us")
    return total
