"""Workers may run ahead, so a total of three additions a round does not prove that each has sent that
round."""

import numpy as np


async def main(xpu):
    results = np.zeros((4, 3, 2))
    win, total = await xpu.window(results), await xpu.window(np.zeros(1, np.int64))
    means = []
    for step in range(4):
        await xpu.compute("50us")
        if xpu.rank:
            at = (step * 3 + xpu.rank - 1) * 2
            await win.put(0, at, np.full(2, step), signal=(total, 0, 1))  # racy
        else:
            await total.wait_until(0, ">=", 3 * (step + 1))
            means.append(float(np.mean(results[step])))  # racy
    return means
