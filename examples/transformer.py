"""Trains a small transformer with DistributedDataParallel. It knows nothing of fabriclab.

torchrun --nproc-per-node 4 examples/transformer.py
fabriclab torchrun upn512 --nproc-per-node 4 --compute-rate 20TFLOPS examples/transformer.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORDS, LENGTH, WIDTH, BATCH = 64, 32, 128, 16


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, WORDS)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.layers(self.words(text) + self.places, mask, is_causal=True))


def batch(step: int) -> torch.Tensor:
    """Counting in threes, from random starts."""
    dice = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    return (torch.randint(WORDS, (BATCH, 1), generator=dice) + 3 * torch.arange(LENGTH + 1)) % WORDS


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, help="saved after each step, and resumed from")
    flags = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(Model(), bucket_cap_mb=0.5)
    optimiser, first = torch.optim.AdamW(model.parameters(), 1e-3), 0
    if flags.checkpoint and flags.checkpoint.exists():
        weights, moments, first = torch.load(flags.checkpoint)
        model.load_state_dict(weights)
        optimiser.load_state_dict(moments)
    for step in range(first, flags.steps):
        text = batch(step)
        loss = nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if dist.get_rank() == 0 and (step + 1) % 5 == 0:
            print(f"step {step + 1}: loss {loss.item():.6f}")
        if dist.get_rank() == 0 and flags.checkpoint:
            torch.save((model.state_dict(), optimiser.state_dict(), step + 1), f"{flags.checkpoint}.new")
            Path(f"{flags.checkpoint}.new").replace(flags.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
