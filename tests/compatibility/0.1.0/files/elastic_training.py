"""Training that loses an xPU, takes in a spare, and ends with the very weights of a run without faults.

fabriclab run upn512 --program examples/elastic_training.py --spares 1 --fault kill=xpu3,step=10,after=2us
"""

import numpy as np

from fabriclab import PeerUnreachable

STEPS, SAMPLES, FEATURES, LEARNING_RATE = 30, 64, 8, 0.5


def batch(rank, step):
    """It follows from the rank and the step alone, so a spare can go on where the dead rank stopped."""
    x = np.random.default_rng([rank, step]).normal(size=(SAMPLES, FEATURES))
    return x, x @ np.arange(FEATURES)


async def catch_up(group, step, weights):
    """Some ranks may have finished the step that failed for others. All go on from the furthest."""
    steps = await group.allgather(step)
    return int(steps.max()), await group.broadcast(weights, root=steps.argmax())


async def main(xpu):
    group, step, weights, in_step = xpu, 0, np.zeros(FEATURES), not xpu.joined
    while step < STEPS:
        try:
            if not in_step:
                step, weights = await catch_up(group, step, weights)
                in_step = True
                continue
            x, y = batch(group.rank, step)
            await xpu.compute("5us")
            gradient = await group.allreduce(x.T @ (x @ weights - y) / SAMPLES, op="avg")
        except PeerUnreachable:
            group, in_step = await group.shrink(replace=True), False
        else:
            weights, step = weights - LEARNING_RATE * gradient, step + 1
            xpu.step()
    return weights
