"""The calls that the manual shows, one after another."""

import numpy as np

import fabriclab


async def main0(xpu):
    return await xpu.allreduce(np.full(4, xpu.rank))


result = fabriclab.run("upn512", main0, seed=1, set={"links.loss": 0.05, "links.retry": False})
assert result.ranks[0].result.tolist() == [28, 28, 28, 28]

faults = [{"flap": "nic3-sw0", "at": "2us", "duration": "5us"}, "drop=nic0->sw0,nth=3"]
result = fabriclab.run("upn512", size="256KiB", set={"shape.planes": 2}, faults=faults, workers=2)
assert result.ok and result.counters.retransmitted > 0

jobs = [
    {"name": "noise", "workload": "permutation", "xpus": 4, "background": True},
    {"name": "serve", "workload": "inference", "xpus": "xpu4..7", "iters": 2, "reserve": {"reduce_slots": 8}},
]
result = fabriclab.run("upn512", job={"version": 1, "jobs": jobs})
assert result.jobs[1].p99_us < result.jobs[1].target_us


async def main3(xpu):
    layers = np.zeros((4, 8192), np.float32)
    win, ready = await xpu.window(layers), await xpu.window(np.zeros(4, np.int64))
    if xpu.rank == 0:
        batch = [(j * 8192, np.full(8192, j)) for j in range(4)]
        win.push_stream(1, batch, signal=(ready, 0, 1), compress="fp8")
        return await win.flush()
    await ready.wait_until(1, "==", 1)
    return layers[:, 0].tolist()


assert fabriclab.run("upn512", main3, ranks=2).ranks[1].result == [0, 1, 0, 0]
