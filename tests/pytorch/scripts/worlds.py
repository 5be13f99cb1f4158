"""Three ranks start world after world. Each gathers the ranks' first numbers, which shows who is who."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

ME = int(os.environ["RANK"])
FOLDER = os.environ["FABRICLAB_CHECKPOINTS"]
assert sys.argv[0] == "./worlds.py" and __loader__.get_source("__main__").startswith('"""Three')


def assert_members(expected, group=None):
    parts = [torch.tensor([-1]) for _ in expected]
    dist.all_gather(parts, torch.tensor([ME]), group)
    assert [int(part) for part in parts] == expected, parts


def by_store(name, rank, size):
    dist.init_process_group(store=dist.FileStore(f"{FOLDER}/{name}", size), rank=rank, world_size=size)


def by_file(name, rank, size):
    dist.init_process_group(init_method=f"file://{FOLDER}/{name}?rank={rank}&world_size={size}")


def by_port(name, rank, size):
    dist.init_process_group(init_method=f"tcp://127.0.0.1:{1 + int(name)}", rank=rank, world_size=size)


def by_environment(_, rank, size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    dist.init_process_group()


# A group that is built from gloo's class needs no world, and has numbers of its own.
options = dist.ProcessGroupGloo._Options()
options._devices = [dist.ProcessGroupGloo.create_default_device()]
own = dist.ProcessGroupGloo(dist.FileStore(f"{FOLDER}/own", 3), 2 - ME, 3, options)
assert_members([2, 1, 0], own)

queues = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
queues.queue_push(f"{(ME + 1) % 3}", f"{ME}")
assert int(queues.queue_pop(f"{ME}")) == (ME - 1) % 3

# In the first, rank 0 keeps its number, so only a rendezvous can tell it that the others have not.
for start in (by_store, by_file, by_port, by_environment):
    for number, members in enumerate(([0, 2, 1], [2, 0], [1], [1, 2, 0])):
        if ME not in members:
            continue
        start(
            f"{number}" if start is by_port else f"{start.__name__}{number}", members.index(ME), len(members)
        )
        assert_members(members)
        if len(members) == 3:
            pair = dist.new_group([0, 2])
            if dist.get_rank() != 1:
                assert_members([members[0], members[2]], pair)
        # Nobody receives this, and the next world of the same ranks must not.
        if members == [2, 0] and ME == 2:
            dist.send(torch.tensor([-1]), 1)
        dist.destroy_process_group()
if ME != 1:
    by_store("again", [2, 0].index(ME), 2)
    x = torch.tensor([ME])
    dist.send(x, 1) if ME == 2 else dist.recv(x, 0)
    assert x == 2
    dist.destroy_process_group()

with pytest.raises(ValueError, match=r"rank 0 of 4.* more than the job's 3"):
    by_port(0, 0, 4)
# Rank 2 stays away, and has nothing to wait for meanwhile but the others.
if ME == 0:
    with pytest.raises(RuntimeError, match="timed out after 2 s; the job's ranks 1, 2 did not come"):
        dist.init_process_group(rank=0, world_size=2, timeout=timedelta(seconds=2))
by_port(0, ME, 3)
dist.destroy_process_group()
if ME != 2:
    with pytest.raises(
        RuntimeError, match=r"CollectiveMismatch: the job's ranks 0, 1 all called .*rank 0 of 2"
    ):
        by_port(1, 0, 2)

# Only two come to this sum in time. The abort ends their calls, so the third's arrival changes no tensor.
by_port(0, ME, 3)
x = torch.ones(1)
if ME == 2:
    dist.recv(torch.ones(1), 0)
    dist.recv(torch.ones(1), 1)
    time.sleep(0.01)
late = dist.all_reduce(x, async_op=True)
never = dist.irecv(torch.ones(1), (ME + 1) % 3, tag=7)
if ME != 2:
    assert not late.is_completed()
    dist.send(torch.ones(1), 2)
else:
    late.wait()
dist.distributed_c10d._abort_process_group()
for work in [never] if ME == 2 else [never, late]:
    with pytest.raises(RuntimeError, match="its group was aborted"):
        work.wait()

by_port(0, 2 - ME, 3)
assert x == (3 if ME == 2 else 1)
layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=own)
layer(torch.tensor([3.0 * ME])).backward()
assert layer.module.weight.grad == 3
everyone = dist.new_group()
if ME != 1:
    assert_members([2, 0], dist.shrink_group([1], everyone))
if ME != 2:
    assert dist.shrink_group([0]) is dist.group.WORLD
    assert_members([1, 0])
    assert (dist.get_rank(), dist.get_world_size()) == (1 - ME, 2)
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="depends on rank 2, whose script has ended"):
        by_port(0, ME, 3)
