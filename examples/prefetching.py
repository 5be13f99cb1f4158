"""Times a step of FSDP2 with and without explicit prefetching, and beside the same model's computing alone.

fabriclab torchrun upn512 --nproc-per-node 2 --compute-rate 10TFLOPS --as-gpu examples/prefetching.py
"""

import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH, TOKENS = 8, 512, 384

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")


def new_model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).cuda()


def sharded(model):
    for module in (*model, model):
        fully_shard(module)
    return model


def prefetching(model):
    for layer, following in itertools.pairwise(model):
        layer.set_modules_to_forward_prefetch([following])
        following.set_modules_to_backward_prefetch([layer])
    return model


def time_a_step(name, model):
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    dist.barrier()
    start.record()
    model(torch.ones(TOKENS, WIDTH, device="cuda")).sum().backward()
    end.record()
    end.synchronize()
    if dist.get_rank() == 0:
        print(f"{name:<24}{1000 * start.elapsed_time(end):.0f} us")


time_a_step("computing alone", new_model())
time_a_step("FSDP2", sharded(new_model()))
time_a_step("FSDP2 with prefetching", prefetching(sharded(new_model())))
dist.destroy_process_group()
