"""Trains a Llama-shaped model under FSDP2, computing in bf16, and prints its own tokens a second.

Its sizes are those of Llama 3 8B unless flags say otherwise. At that size it needs GPUs, or no data:

    fabriclab torchrun dgx-h100 --fidelity timing --set transport.burst=auto examples/llama.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

SIZES = {"layers": 32, "hidden": 4096, "heads": 32, "kv-heads": 8, "ffn": 14336, "vocab": 128256, "seq": 8192}
ROPE_BASE = 500_000


def rotated(x, angles):
    """Rotary position embedding: each pair of a head's elements turns by its position's angle."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Layer(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.head_size = sizes.hidden // sizes.heads
        self.attention_norm = nn.RMSNorm(sizes.hidden)
        self.query = nn.Linear(sizes.hidden, sizes.hidden, bias=False)
        self.key = nn.Linear(sizes.hidden, sizes.kv_heads * self.head_size, bias=False)
        self.value = nn.Linear(sizes.hidden, sizes.kv_heads * self.head_size, bias=False)
        self.mix = nn.Linear(sizes.hidden, sizes.hidden, bias=False)
        self.ffn_norm = nn.RMSNorm(sizes.hidden)
        self.gate = nn.Linear(sizes.hidden, sizes.ffn, bias=False)
        self.up = nn.Linear(sizes.hidden, sizes.ffn, bias=False)
        self.down = nn.Linear(sizes.ffn, sizes.hidden, bias=False)

    def forward(self, x):
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        pairs = torch.arange(0, self.head_size, 2, device=x.device)
        angles = torch.arange(x.size(1), device=x.device)[:, None] * ROPE_BASE ** (-pairs / self.head_size)
        attended = functional.scaled_dot_product_attention(
            rotated(query, angles), rotated(key, angles), value, is_causal=True, enable_gqa=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def sharded_model(sizes, mesh):
    """Each layer is a unit of FSDP, and so are the embedding and the output layer."""
    head = nn.Sequential(nn.RMSNorm(sizes.hidden), nn.Linear(sizes.hidden, sizes.vocab, bias=False))
    layers = [Layer(sizes) for _ in range(sizes.layers)]
    model = nn.Sequential(nn.Embedding(sizes.vocab, sizes.hidden), *layers, head)
    reduce_dtype = torch.float32 if sizes.reduce_in_fp32 else torch.bfloat16
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype)
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in (SIZES | {"batch": 1, "steps": 1}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--reduce-in-fp32", action="store_true", help="add gradients up in fp32, not bf16")
    sizes = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = sharded_model(sizes, init_device_mesh(device, (ranks,)))
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
    if rank == 0:
        print(f"{sum(each.numel() for each in model.parameters()):,} parameters on {ranks} ranks")

    torch.manual_seed(rank)
    for step in range(1, sizes.steps + 1):
        tokens = torch.randint(sizes.vocab, (sizes.batch, sizes.seq + 1), device=device)
        start = time.perf_counter()
        logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        # Reading the loss waits for the device, so it comes before the stopwatch is read.
        value = loss.item()
        seconds = time.perf_counter() - start
        if rank == 0:
            rate = ranks * sizes.batch * sizes.seq / seconds
            print(f"step {step}: loss {value:.3f}, {seconds:.4g} s, {rate:,.0f} tokens/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
