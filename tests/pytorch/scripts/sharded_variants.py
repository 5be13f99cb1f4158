"""Trains one model under FSDP in many ways, on 4 ranks. It also runs under gloo."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

BF16 = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)


class Model(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.unused = nn.Linear(64, 64)
        self.recomputes = recomputes

    def forward(self, x):
        for layer in self.layers:
            x = (checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)).tanh()
        return x


def train(model, batches=1, sync=lambda is_last: None):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    inputs = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(3):
        for batch in range(batches):
            sync(batch == batches - 1)
            loss = (model(torch.randn(8, 64, generator=inputs)).float() - 0.5).square().mean()
            loss.backward()
            losses.append(loss.item())
        optimiser.step()
        optimiser.zero_grad()
    return losses


def sharded(mesh, recomputes=False, **options):
    model = Model(recomputes)
    for module in (*model.layers, model.unused, model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def first_fsdp(group, **options):
    model = Model(recomputes=False)
    del model.unused
    policy = ModuleWrapPolicy([nn.Linear])
    return fsdp.FullyShardedDataParallel(
        model, group, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def pipelined(hybrid, kind):
    """Two stages, each of which is sharded over two ranks."""
    group = hybrid.get_group("replicate")
    model = sharded(hybrid["shard"])
    stage = PipelineStage(model, group.rank(), 2, torch.device("cpu"), group=group)
    schedule = kind(stage, 4, nn.functional.mse_loss)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(dist.get_rank()))
    totals = []
    for _ in range(2):
        losses = []
        if stage.is_first:
            schedule.step(x)
        else:
            schedule.step(target=torch.full_like(x, 0.5), losses=losses)
        optimiser.step()
        optimiser.zero_grad()
        total = torch.tensor(sum(loss.item() for loss in losses), dtype=torch.float32)
        dist.all_reduce(total, group=group)
        totals.append(total.item())
    return totals


def losses_of_all(hybrid):
    """Each sum is of two ranks, so its order cannot change a bit."""
    pair = hybrid["shard"]
    held_back = sharded(hybrid, mp_policy=BF16)
    prefetching = sharded(pair)
    prefetching.layers[2].set_modules_to_backward_prefetch([prefetching.unused])
    half = fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    return {
        "bf16, accumulating": train(sharded(pair, mp_policy=BF16), batches=2),
        "hybrid, accumulating": train(sharded(hybrid), batches=2),
        "hybrid, bf16, one all-reduce": train(held_back, 2, held_back.set_requires_all_reduce),
        "offload": train(sharded(pair, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)), batches=2),
        "recomputing": train(sharded(pair, recomputes=True, mp_policy=BF16)),
        "prefetching what never runs": train(prefetching),
        "GPipe": pipelined(hybrid, ScheduleGPipe),
        "1F1B": pipelined(hybrid, Schedule1F1B),
        "FSDP1": train(first_fsdp(pair.get_group(), forward_prefetch=True), batches=2),
        "FSDP1, bf16": train(first_fsdp(pair.get_group(), mixed_precision=half), batches=2),
    }


def hybrid_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    losses = losses_of_all(hybrid_mesh())
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(losses))
    dist.destroy_process_group()
