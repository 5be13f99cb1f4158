"""PyTorch's own kinds of parallel training, which have no race. It takes a GPU if there seems to be one."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group()
RANK = dist.get_rank()
MESH = init_device_mesh(DEVICE, (dist.get_world_size(),))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).to(DEVICE)


def train(model, accumulating=None):
    optimiser = torch.optim.Adam(model.parameters())
    for _ in range(3):
        if accumulating:
            with accumulating():
                model(torch.randn(8, 16).to(DEVICE)).sum().backward()
        model(torch.randn(8, 16).to(DEVICE)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
        optimiser.step()
        optimiser.zero_grad(set_to_none=False)


def ddp(hook=None, state=None, **options):
    model = DistributedDataParallel(
        layers().append(nn.BatchNorm1d(16).to(DEVICE)), bucket_cap_mb=0.002, **options
    )
    if hook:
        model.register_comm_hook(state, hook)
    train(model, None if options.get("static_graph") else model.no_sync)


def fsdp(dtype=None, *, defers_sums=False):
    model = layers()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=MESH, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    model[0].set_modules_to_forward_prefetch([model[2]])
    model[2].set_modules_to_backward_prefetch([model[0]])

    @contextlib.contextmanager
    def accumulating():
        model.set_requires_gradient_sync(not defers_sums)
        yield
        model.set_requires_gradient_sync(True)

    train(model, accumulating)


def tensor_parallel():
    model = parallelize_module(layers(), MESH, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.ones(8, 16, device=DEVICE)).sum().backward()
        optimiser.step()


def pipeline(kind):
    model = layers()
    x = torch.ones(8, 16, device=DEVICE)
    schedule = kind(PipelineStage(model, RANK, 2, x.device), 4, nn.functional.mse_loss)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        schedule.step(target=x) if RANK else schedule.step(x)
        optimiser.step()


ddp()
ddp(gradient_as_bucket_view=True)
ddp(static_graph=True)
ddp(find_unused_parameters=True)
ddp(default_hooks.allreduce_hook, gradient_as_bucket_view=True)
ddp(default_hooks.fp16_compress_hook)
ddp(powerSGD_hook.powerSGD_hook, powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2))
fsdp()
fsdp(torch.bfloat16)
fsdp(torch.bfloat16, defers_sums=True)
tensor_parallel()
pipeline(Schedule1F1B)
pipeline(ScheduleGPipe)
dist.destroy_process_group()
