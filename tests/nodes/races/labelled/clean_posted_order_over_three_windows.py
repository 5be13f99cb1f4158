"""Posted accesses to one peer act in order on any window, so the last store vouches for the overwritten keys
too."""

import numpy as np


async def main(xpu):
    arrays = {"keys": np.zeros(4, np.int32), "values": np.zeros(64), "commit": np.zeros(1, np.int8)}
    wins = {name: await xpu.window(array) for name, array in arrays.items()}
    if xpu.rank == 3:
        wins["keys"].push(0, [(0, np.full(4, -1))], ack="implicit")
        wins["values"].push(0, [(0, np.ones(64))], ack="implicit")
        for index in range(4):
            await wins["keys"].store(0, index, index)
        await wins["commit"].store(0, 0, 1)
    elif xpu.rank == 0:
        await wins["commit"].wait_until(0, ">", 0)
        assert np.take(arrays["values"], arrays["keys"]).sum() == 4
        assert list(arrays["keys"]) == [0, 1, 2, 3]
