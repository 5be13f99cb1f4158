"""Every call, against what each rank can work out for itself."""

import functools
import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

dist.init_process_group("nccl")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS, AFTER, BEFORE = range(SIZE), (RANK + 1) % SIZE, (RANK - 1) % SIZE
assert sys.argv[1:] == ["--seed", "x y", "-m"] and dist.get_backend() == "fabriclab"
assert [os.environ[key] for key in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")] == [str(RANK), "3", "3"]


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def of(rank, dtype=torch.float32, length=6):
    return (torch.arange(length) * (rank + 1) % 4).to(dtype)


def after(call, tensor, *rest, **options):
    call(tensor, *rest, **options)
    return tensor


FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
OPS = [
    (ReduceOp.SUM, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
]
BITS = [
    (ReduceOp.BAND, torch.bitwise_and),
    (ReduceOp.BOR, torch.bitwise_or),
    (ReduceOp.BXOR, torch.bitwise_xor),
]
for dtype in FLOATS + INTEGERS:
    for op, combine in OPS + BITS * (dtype in INTEGERS):
        expected = functools.reduce(combine, (of(rank, dtype) for rank in RANKS))
        same(after(dist.all_reduce, of(RANK, dtype), op), expected)
        same(after(dist.reduce, of(RANK, dtype), 1, op), expected if RANK == 1 else of(RANK, dtype))
for dtype in (*FLOATS, *INTEGERS, torch.complex64, torch.float8_e4m3fn):
    same(after(dist.broadcast, of(RANK, dtype), 2), of(2, dtype))
    same(
        after(dist.all_gather, [of(0, dtype) for _ in RANKS], of(RANK, dtype)),
        [of(each, dtype) for each in RANKS],
    )

TOTAL, EACH = sum(map(of, RANKS)), list(map(of, RANKS))
same(after(dist.all_reduce, 3 * of(RANK), ReduceOp.AVG), TOTAL)
same(after(dist.all_reduce, torch.tensor(1.0, requires_grad=True)).item(), 3.0)
same(after(dist.all_reduce, torch.empty(0, 2)), torch.empty(0, 2))
same(after(dist.all_reduce, of(RANK).view(2, 3).t()), TOTAL.view(2, 3).t())
same(after(dist.all_reduce, of(RANK)[::6]), TOTAL[:1])
same(after(dist.all_reduce, of(RANK).to_sparse()).to_dense(), TOTAL)
with torch.inference_mode():
    same(after(dist.all_reduce, of(RANK)), TOTAL)
same(after(dist.all_reduce_coalesced, [of(RANK), of(RANK)[:2]]), [TOTAL, TOTAL[:2]])
same(after(dist.all_gather_into_tensor, torch.empty(SIZE, 6), of(RANK)), torch.stack(EACH))
same(
    after(dist.all_gather, [torch.empty(each) for each in RANKS], of(RANK)[:RANK]), [of(n)[:n] for n in RANKS]
)
same(after(dist.reduce_scatter_tensor, torch.empty(2), of(RANK)), TOTAL.chunk(SIZE)[RANK])
for sizes in ([2, 2, 2], [1, 5, 0]):
    same(
        after(dist.reduce_scatter, torch.empty(sizes[RANK]), list(of(RANK).split(sizes))),
        TOTAL.split(sizes)[RANK],
    )
same(after(dist.scatter, torch.empty(6), EACH if RANK == 1 else None, 1), of(RANK))
dist.gather(of(RANK), gathered := [torch.empty(6) for _ in RANKS] if RANK == 2 else None, 2)
same(gathered, EACH if RANK == 2 else None)
same(after(dist.all_to_all_single, torch.empty(6), of(RANK)), torch.cat([x.chunk(SIZE)[RANK] for x in EACH]))
same(
    after(dist.all_to_all, [torch.empty(RANK) for _ in RANKS], [of(RANK)[:n] for n in RANKS]),
    [x[:RANK] for x in EACH],
)
assert after(dist.all_gather_object, [None] * SIZE, {"rank": RANK}) == [{"rank": each} for each in RANKS]
dist.monitored_barrier()

# Calls on one tensor keep their order with no wait between them, as on a stream.
x = of(RANK)
works = [dist.all_reduce(x, async_op=True) for _ in range(2)]
same(works[1].get_future().then(lambda done: done.value()[0] + 1).wait(), 3 * TOTAL + 1)
work = dist.all_reduce(x := of(RANK, length=50_000), async_op=True)
assert not work.is_completed()
while not work.is_completed():
    pass
same(x, sum(of(each, length=50_000) for each in RANKS))

future = dist.irecv(x := torch.empty(50_000), BEFORE, tag=3).get_future()
dist.send(of(RANK, length=50_000), AFTER, tag=3)
same(future.wait()[0], of(BEFORE, length=50_000))
for work in dist.batch_isend_irecv(
    [dist.P2POp(dist.isend, of(RANK), AFTER), dist.P2POp(dist.irecv, x := of(0), BEFORE)]
):
    work.wait()
same(x, of(BEFORE))
if RANK:
    dist.send(of(RANK), 0, tag=9)
else:
    assert sorted(dist.recv(of(0), tag=9) for _ in range(2)) == [1, 2]

ends = dist.new_group([0, 2], backend="gloo")
if RANK != 1:
    same(after(dist.all_reduce, of(RANK), group=ends), of(0) + of(2))
    same(after(dist.broadcast, of(RANK), 2, group=ends), of(2))

with pytest.raises(RuntimeError, match="timed out"):
    dist.irecv(of(0), BEFORE, tag=77).wait(timedelta(milliseconds=1))
dist.send(of(RANK), AFTER, tag=5)
with pytest.raises(RuntimeError, match=f"from rank {BEFORE} has 24 bytes"):
    dist.recv(torch.empty(5), BEFORE, tag=5)
with pytest.raises(NotImplementedError, match="float8"):
    dist.all_reduce(of(RANK, torch.float8_e4m3fn))
with pytest.raises(NotImplementedError, match="new_group"):
    dist.split_group(split_ranks=[[0, 1]])

with pytest.raises(TypeError, match="int32"):
    dist.all_gather_into_tensor(torch.empty(SIZE, 6, dtype=torch.int32), of(RANK))
after(dist.all_reduce, of(RANK)).untyped_storage().resize_(0)
dist.group.WORLD.allreduce(x := of(RANK), ReduceOp.MAX).wait()
dist.group.WORLD.broadcast(y := of(RANK), 1).wait()
same([x, y], [torch.stack(EACH).amax(0), of(1)])

# Two threads, whose calls come in one order on rank 0 and in the other elsewhere.
side = dist.new_group()
thread = threading.Thread(target=lambda: (time.sleep(0.2 * (RANK == 0)), dist.all_reduce(y, group=side)))
thread.start()
time.sleep(0.2 * (RANK != 0))
dist.barrier()
thread.join()
same(y, 3 * of(1))

# Rank 0 leaves without waiting, and the others still get its part.
work = dist.all_reduce(x := torch.randn(10), async_op=True)
if RANK:
    work.wait()
