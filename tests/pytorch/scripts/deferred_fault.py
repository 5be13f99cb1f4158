"""A script for GPUs whose side streams always have operators that wait, so that a fault finds them so."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
first, second = torch.cuda.Stream(), torch.cuda.Stream()
weight = torch.zeros(2**16, device="cuda")
optimiser = torch.optim.SGD([weight], lr=1)
ranks = dist.get_world_size()

for step in range(1, 5):
    gradient = torch.ones(2**16, device="cuda")
    first.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(first):
        dist.all_reduce(gradient)
        halved = (gradient / 2).bfloat16()
    second.wait_stream(first)
    with torch.cuda.stream(second):
        dist.all_reduce(halved)
        weight.grad = halved.float()
    assert not second.query()
    torch.cuda.current_stream().wait_stream(second)
    optimiser.step()
    assert (weight == -step * ranks**2 / 2).all()
