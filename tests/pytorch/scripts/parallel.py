"""Five kinds of parallel training. Each rank saves their losses and weights in the folder that is named."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
RANK, SIZE, WIDTH = dist.get_rank(), dist.get_world_size(), 16


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, WIDTH))


def trained(model, seed=RANK, backward=None):
    optimiser, dice, losses = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.Generator().manual_seed(seed),
        [],
    )
    for _ in range(4):
        x = torch.randn(8, WIDTH, generator=dice)
        optimiser.zero_grad()
        if backward:
            loss = backward(x)
        else:
            (loss := nn.functional.mse_loss(model(x), x.sin())).backward()
        optimiser.step()
        losses.append(loss.detach())
    weights = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    return torch.stack(losses), torch.cat([each.detach().flatten() for each in weights])


def ddp(hook=None, **options):
    model = DistributedDataParallel(layers(RANK), bucket_cap_mb=0.002, **options)
    if hook:
        model.register_comm_hook(None, hook)
    return trained(model)


def compiled():
    model = layers()
    model.register_buffer("shared", torch.zeros(1))
    return trained(torch.compile(DistributedDataParallel(model), backend="eager"))


def fsdp():
    model, mesh = layers(), init_device_mesh("cpu", (SIZE,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return trained(model)


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return trained(parallelize_module(layers(), init_device_mesh("cpu", (SIZE,)), plan), seed=0)


def pipeline():
    group, model = dist.new_subgroups(2)[0], layers(RANK)
    stage = PipelineStage(model, RANK % 2, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)

    def backward(x):
        losses = []
        schedule.step(target=x.sin(), losses=losses) if RANK % 2 else schedule.step(x)
        return sum(losses, torch.zeros(()))

    return trained(model, RANK // 2, backward)


class Experts(nn.Module):
    """One on each rank."""

    def __init__(self):
        super().__init__()
        self.expert, self.gate = layers(RANK), nn.Linear(WIDTH, SIZE)

    def forward(self, x):
        weight, choice = self.gate(x).softmax(1).max(1)
        order, sent = choice.argsort(stable=True), choice.bincount(minlength=SIZE)
        dist.all_to_all_single(got := torch.empty_like(sent), sent)
        tokens = all_to_all_single(x.new_empty(int(got.sum()), WIDTH), x[order], got.tolist(), sent.tolist())
        back = all_to_all_single(torch.empty_like(x), self.expert(tokens), sent.tolist(), got.tolist())
        return back[order.argsort()] * weight[:, None]


results = {
    "ddp": ddp(),
    "ddp, static graph": ddp(static_graph=True),
    "ddp, unused parameters": ddp(find_unused_parameters=True),
    "ddp, hook": ddp(default_hooks.allreduce_hook),
    "ddp, compiled": compiled(),
    "fsdp": fsdp(),
    "tensor parallel": tensor_parallel(),
    "pipeline": pipeline(),
    "moe": trained(Experts()),
}
torch.save(results, f"{sys.argv[1]}/{RANK}.pt")
dist.destroy_process_group()
