"""Says where it is, on stdout, and trains for a few steps."""

import os
import sys

import torch
import torch.distributed as dist

KEYS = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "WORLD_SIZE"
print("place", *(os.environ[key] for key in KEYS))
print(*(os.environ[key] for key in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")), end="")
print(os.environ["TORCHELASTIC_ERROR_FILE"], file=sys.stderr)
dist.init_process_group()
optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
for _ in range(3):
    x = torch.ones(1000)
    dist.all_reduce(x)
    assert (x == int(os.environ["WORLD_SIZE"])).all()
    optimiser.step()
