"""What the checks share."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

FOLDER = Path(sys.argv[1])
RANK = int(os.environ["LOCAL_RANK"])
GPU = torch.device("cuda", RANK)
CPU = torch.device("cpu")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def batch(rank):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(rank))


def train(model, inputs, **options):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1, **options)
    for _ in range(2):
        optimiser.zero_grad()
        model(inputs).square().mean().backward()
        optimiser.step()
    return optimiser


def assert_trained_as_by_one_process(model):
    alone = network()
    train(alone, torch.cat([batch(0), batch(1)]))
    assert_close(model(batch(0).cuda()), alone(batch(0)))


def of_each_rank(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor)
    return parts
