"""FSDP2 as it is written for GPUs: each rank keeps a shard of every layer, and gathers a layer to use it.

fabriclab torchrun dgx-h100 --nproc-per-node 2 --as-gpu examples/gpu/fsdp2.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

WORDS, WIDTH = 64, 32

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
torch.cuda.set_device(device)
dist.init_process_group("nccl")

# On the meta device the model takes no memory until it has been sharded.
with torch.device("meta"):
    blocks = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for block in blocks:
    fully_shard(block, mp_policy=policy)
fully_shard(model, mp_policy=policy)

torch.manual_seed(dist.get_rank())
model.to_empty(device=device)
for layer in model.modules():
    if hasattr(layer, "reset_parameters"):
        layer.reset_parameters()
optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(6):
    # The model learns that each word is followed by the next one.
    words = torch.randint(WORDS, (256,), device=device)
    loss = nn.functional.cross_entropy(model(words).float(), (words + 1) % WORDS)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimiser.step()
    optimiser.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.6f}")

dist.destroy_process_group()
