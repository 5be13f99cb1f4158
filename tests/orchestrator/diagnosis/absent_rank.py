"""Three switch reductions. In step `step`, the rank `absent` does something else instead."""

import numpy as np


async def main(xpu):
    x = np.ones(1024, np.float32)
    for step in range(3):
        if (xpu.rank, step) == (xpu.params.get("absent"), xpu.params.get("step", 0)):
            match xpu.params["way"]:
                case "returns":
                    return
                case "receives":
                    await xpu.recv((xpu.rank + 1) % xpu.size)
                case "differs":
                    x = x[:512]
        await xpu.allreduce(x, algo="switch")
        xpu.step()
