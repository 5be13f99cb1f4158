"""Racy: the owner reuses its array before free, while a neighbour may still be reading it."""


async def main(xpu):
    keys = xpu.rng.permutation(16)
    win = await xpu.window(keys)
    sample = await win.get((xpu.rank + 1) % xpu.size, 4, 4)  # racy
    keys.sort()  # racy
    await win.free()
    return sample, keys
