"""Four kinds of parallel training, with calls that are too large to carry data at fidelity timing."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group()
RANK, WIDTH, ROWS = dist.get_rank(), 1024, 272
DEVICE = torch.device("cuda", RANK) if torch.cuda.is_available() else torch.device("cpu")
if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
MESH = init_device_mesh(DEVICE.type, (2,))


def layers():
    return nn.Sequential(nn.Linear(WIDTH, 272), nn.GELU(), nn.Linear(272, WIDTH)).to(DEVICE)


def train(model, backward=None, rows=ROWS):
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        x = torch.randn(rows, WIDTH, device=DEVICE)
        if backward:
            backward(x)
        else:
            loss = model(x).float().square().mean()
            loss.backward()
            dist.all_reduce(loss := loss.detach())
            assert torch.isfinite(loss)
        optimiser.step()
        optimiser.zero_grad()


train(DistributedDataParallel(layers(), bucket_cap_mb=1))

for policy in (MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)):
    model = layers()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=MESH, mp_policy=policy)
    train(model, rows=8)

train(parallelize_module(layers(), MESH, {"0": ColwiseParallel(), "2": RowwiseParallel()}))

model = layers()
schedule = ScheduleGPipe(PipelineStage(model, RANK, 2, DEVICE), 2, nn.functional.mse_loss)
train(model, lambda x: schedule.step(target=x) if RANK else schedule.step(x), rows=2 * ROWS)
dist.destroy_process_group()
