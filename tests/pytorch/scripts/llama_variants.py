"""Usual ways to build and train the layers of examples/llama.py. Rank 0 writes each step's seconds."""

import json
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

Layer = runpy.run_path(sys.argv[1])["Layer"]
SIZES = SimpleNamespace(hidden=1024, heads=8, kv_heads=2, ffn=2048)
TOKENS = 8192
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group()
if DEVICE == "cuda":
    torch.cuda.set_device(dist.get_rank())


def layers(device=DEVICE, wrap=lambda layer: layer):
    with torch.device(device):
        return nn.Sequential(*(wrap(Layer(SIZES)) for _ in range(2)))


def sharded(model):
    for unit in (*model, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def from_meta():
    model = sharded(layers("meta")).to_empty(device=DEVICE)
    for weight in model.parameters():
        nn.init.trunc_normal_(weight, std=0.02)
    return model


def step(model, **options):
    optimiser = torch.optim.AdamW(model.parameters(), **options)
    x = torch.randn(1, TOKENS, SIZES.hidden, device=DEVICE, requires_grad=True)
    start = time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(x).float().mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()
    assert loss.item() == norm.item() == 1
    return time.perf_counter() - start


seconds = {
    "direct": step(sharded(layers()), foreach=True),
    "meta": step(from_meta(), fused=True),
    "compiled": step(sharded(layers(wrap=torch.compile))),
    "recomputed": step(sharded(layers(wrap=checkpoint_wrapper))),
    "ddp": step(nn.parallel.DistributedDataParallel(layers())),
}
if dist.get_rank() == 0:
    Path("seconds.json").write_text(json.dumps(seconds))
dist.destroy_process_group()
