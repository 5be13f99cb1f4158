"""Training that loses xPUs, and goes on in a smaller world with no restart and no checkpoint.

fabriclab torchrun upn512 --nproc-per-node 4 --fault kill=xpu0,step=3,after=2us examples/survivors.py

Each step's batch is shared among whoever is left, so the weights end as those of one process would.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

SAMPLES, FEATURES, LEARNING_RATE = 48, 8, 0.2
# Every survivor must have met the failure within this time of the first.
ROLL_CALL_SECONDS = 0.1


def batch(step):
    x = torch.randn(SAMPLES, FEATURES, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return x, x @ torch.arange(FEATURES, dtype=torch.float64)


def start_smaller_world(store):
    """The survivors answer a roll call, and keep their order."""
    old_rank, old_size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    store.set(f"alive/{old_rank}", "yes")
    time.sleep(ROLL_CALL_SECONDS)
    alive = [rank for rank in range(old_size) if store.check([f"alive/{rank}"])]
    dist.init_process_group("gloo", store=store, rank=alive.index(old_rank), world_size=len(alive))


def catch_up(step, weights):
    """Some ranks may have finished the step that failed for others. All go on from the furthest."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, (step, weights.tolist()))
    step, furthest = max(states, key=lambda state: state[0])
    weights.data.copy_(torch.tensor(furthest, dtype=weights.dtype))
    return step


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    # This store belongs to the launcher, so it outlives every rank.
    store = dist.distributed_c10d._get_default_store()
    weights = torch.zeros(FEATURES, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.SGD([weights], LEARNING_RATE)
    step, failures, is_in_step = 0, 0, True
    while step < steps:
        try:
            if not is_in_step:
                step, is_in_step = catch_up(step, weights), True
                continue
            x, y = (each[dist.get_rank() :: dist.get_world_size()] for each in batch(step))
            optimiser.zero_grad()
            ((x @ weights - y).square().sum() / (2 * SAMPLES)).backward()
            dist.all_reduce(weights.grad)
        except RuntimeError as error:
            print(f"rank {os.environ['RANK']} goes on after {error}")
            failures, is_in_step = failures + 1, False
            start_smaller_world(dist.PrefixStore(f"failure {failures}", store))
        else:
            optimiser.step()
            step += 1
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks end with", weights.tolist())


if __name__ == "__main__":
    main()
