"""Clean: the fancy indexes select rows on both sides of the one that a peer replaces, but never that one."""

import numpy as np


async def main(xpu):
    embeddings = np.ones((8, 4), np.float32)
    win = await xpu.window(embeddings)
    if xpu.rank == 3:
        await win.put(1, 3 * 4, np.full(4, 9))
    if xpu.rank == 1:
        hot = np.array([7, 0, 4, 2])
        embeddings[hot] += 1
        assert embeddings[[2, -4, 5]].sum() == 20
        assert embeddings[[0, 6], [3, 3]].tolist() == [2, 1]
    await xpu.barrier()
    if xpu.rank == 1:
        assert embeddings[:, 0].tolist() == [2, 1, 2, 9, 2, 1, 1, 2]
