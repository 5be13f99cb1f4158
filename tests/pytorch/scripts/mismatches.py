"""Two ranks disagree in each way that they can. No call may return another type's bits, or misplaced data."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

RANK = int(os.environ["RANK"])
assert __debug__ and os.environ["PYTHONHASHSEED"] == "0"

dist.init_process_group("gloo", store=dist.HashStore(), rank=RANK, world_size=2)


def mismatch(*words):
    return pytest.raises(
        RuntimeError, match="CollectiveMismatch" + "".join(f"(?=.*{each})" for each in words)
    )


def zeros(*lengths, dtype=torch.float32):
    return [torch.zeros(length, dtype=dtype) for length in lengths]


# The types of each pair have one width, so the counts of bytes agree.
PAIRS = {
    ("fp32", "int32"): (torch.float32, torch.int32),
    ("fp16", "bf16"): (torch.float16, torch.bfloat16),
    ("bool", "uint8"): (torch.bool, torch.uint8),
    ("e4m3", "e5m2"): (torch.float8_e4m3fn, torch.float8_e5m2),
    ("int16", "uint16"): (torch.int16, torch.uint16),
}
for names, dtypes in PAIRS.items():
    x, *parts = zeros(2, 2, 2, dtype=dtypes[RANK])
    if RANK == 0:
        dist.send(x, 1)
        dist.send(x, 1)
        dist.scatter(x, parts, 0)
    else:
        with mismatch(*names):
            dist.recv(x, 0)
        with mismatch(*names):
            dist.recv(x)
        with mismatch(*names):
            dist.scatter(x, None, 0)
    with mismatch(*names):
        dist.broadcast(x, 0)
    with mismatch(*names):
        dist.all_gather(parts, x)
    with mismatch(*names):
        dist.gather(x, parts if RANK == 0 else None, 0)
    with mismatch(*names):
        dist.all_to_all_single(x, parts[0])
    # Rank 1 sends nothing, so only its output says what it takes.
    if RANK == 0:
        dist.all_to_all_single(x[:0], x, [0, 0], [0, 2])
    else:
        with mismatch(*names):
            dist.all_to_all_single(x, x[:0], [2, 0], [0, 0])

# These are reduced in one type.
for dtypes in ((torch.int16, torch.int32), (torch.bool, torch.uint8)):
    with mismatch(str(dtypes[0]).removeprefix("torch.")):
        dist.all_reduce(torch.ones(2, dtype=dtypes[RANK]), ReduceOp.MAX)
with mismatch("BAND", "BOR"):
    dist.all_reduce(torch.ones(2, dtype=torch.int32), (ReduceOp.BAND, ReduceOp.BOR)[RANK])

# The totals agree, and the parts do not.
SIZES = ((1, 3), (3, 1))[RANK]
with mismatch("1 x fp32, 3 x fp32", "3 x fp32, 1 x fp32"):
    dist.reduce_scatter(torch.zeros(SIZES[RANK]), zeros(*SIZES))
with mismatch("1 x fp32, 3 x fp32", "3 x fp32, 1 x fp32"):
    dist.all_reduce_coalesced(zeros(*SIZES))
with mismatch("1 x fp32, 3 x fp32", "3 x fp32, 1 x fp32"):
    dist.all_gather_coalesced([zeros(*SIZES), zeros(*SIZES)], zeros(*SIZES))
with mismatch("gives 2 elements", "takes 1"):
    dist.gather(torch.zeros(2), zeros(1, 3), RANK)
with mismatch("gives 4 elements", "takes 6"):
    dist.all_gather_into_tensor(torch.zeros(6), torch.zeros(2))
with mismatch("gives 2 elements", "takes 3"):
    dist.reduce_scatter(torch.zeros(3), zeros(2, 2))
with mismatch("has 4 bytes", "takes 12"):
    dist.all_gather(zeros(*SIZES), torch.zeros(1))

# Ranks that agree still get the right bits, also in a type that the fabric does not know.
x = torch.tensor([1 + RANK, -2], dtype=torch.int16)
dist.all_to_all_single(swapped := torch.empty_like(x), x)
assert swapped.tolist() == [[1, 2], [-2, -2]][RANK]
dist.scatter(x, [x + 5, x + 6] if RANK == 0 else None, 0)
assert x.tolist() == [[6, 3], [7, 4]][RANK]
outputs = [[torch.zeros(1), torch.zeros(2, dtype=torch.int16)] for _ in range(2)]
dist.group.WORLD.allgather_coalesced(outputs, [torch.tensor([0.5 + RANK]), x]).wait()
assert [[each.tolist() for each in of_rank] for of_rank in outputs] == [[[0.5], [6, 3]], [[1.5], [7, 4]]]
