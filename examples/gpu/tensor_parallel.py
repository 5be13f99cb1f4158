"""Tensor parallelism as it is written for GPUs: the ranks share each matrix product.

fabriclab torchrun dgx-h100 --nproc-per-node 2 --as-gpu examples/gpu/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, tokens):
        return tokens + self.down(self.up(tokens).relu())


mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = FeedForward(width=32).to("cuda")
plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
parallelize_module(model, mesh, plan)
optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)

# Each rank has its own part of the sequence.
torch.manual_seed(1 + mesh.get_rank())
for step in range(6):
    tokens = torch.randn(64, 32, device="cuda")
    loss = nn.functional.mse_loss(model(tokens), tokens.sin())
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    if mesh.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.6f}")

dist.destroy_process_group()
