import numpy as np
from scaling import scaled


async def main(xpu):
    return await xpu.allreduce(scaled(np.arange(3) + xpu.rank, xpu.params["factor"]))
