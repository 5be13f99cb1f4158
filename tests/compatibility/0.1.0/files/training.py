"""Data-parallel linear regression. Each rank has a shard of the data, and all average their gradients.

fabriclab run upn512 --program examples/training.py --fault flap=nic3-sw0,at=20us,duration=10us
"""

import asyncio

import numpy as np

SAMPLES, FEATURES, LEARNING_RATE = 64, 8, 0.5


def shard(rank):
    rng = np.random.default_rng(rank)
    x = rng.normal(size=(SAMPLES, FEATURES))
    return x, x @ np.arange(FEATURES) + rng.normal(scale=0.1, size=SAMPLES)


async def main(xpu):
    x, y = shard(xpu.rank)
    weights = await xpu.broadcast(xpu.rng.normal(size=FEATURES), root=0)

    for _ in range(xpu.params.get("steps", 40)):
        error = x @ weights - y
        await xpu.compute("5us")
        # Two collectives in flight at once.
        gradient, loss = await asyncio.gather(
            xpu.allreduce(x.T @ error / SAMPLES, op="avg"), xpu.allreduce(np.mean(error**2), op="avg")
        )
        weights -= LEARNING_RATE * gradient
        xpu.step()

    return {"loss": float(loss), "weights": weights}
