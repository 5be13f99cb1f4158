"""Data parallelism as it is written for GPUs: each rank trains a whole copy of the model on its own data.

fabriclab torchrun dgx-h100 --nproc-per-node 2 --as-gpu examples/gpu/ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device(f"cuda:{local_rank}")
torch.cuda.set_device(device)
dist.init_process_group("nccl")

torch.manual_seed(0)
points = torch.randn(256, 32)
dataset = TensorDataset(points, points[:, :4].argmax(dim=1))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=32, sampler=sampler, pin_memory=True)

model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 4)).to(device)
model = DistributedDataParallel(model, device_ids=[local_rank])
optimiser = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

for epoch in range(4):
    sampler.set_epoch(epoch)
    total = torch.zeros((), device=device)
    for inputs, labels in loader:
        scores = model(inputs.to(device, non_blocking=True))
        loss = nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {total.item() / len(loader) / dist.get_world_size():.6f}")

dist.destroy_process_group()
