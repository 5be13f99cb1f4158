"""Peers write one field of each record through a word view, while the owner works on the other fields."""

import numpy as np

ENTRY = np.dtype([("key", np.int32), ("vote", np.int32), ("position", np.float32, (2,))])


async def main(xpu):
    table = np.zeros(4, ENTRY)
    words = await xpu.window(table.view(np.int32))
    if xpu.rank:
        await words.put(0, xpu.rank * 4 + 1, np.array([xpu.rank]))
    else:
        table["key"] = np.arange(4)
        table["position"] += 0.5
        table[2]["key"] = 9
        assert table["key"].max() == 9
    await xpu.barrier()
    assert xpu.rank or table["vote"].tolist() == [0, 1, 2, 3]
