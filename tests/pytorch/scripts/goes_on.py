"""Sums the ranks' numbers in each step, and goes on after each death in the way of the next argument."""

import re
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group()
ME = dist.get_rank()
STORE = dist.distributed_c10d._get_default_store()
ways = sys.argv[1:]
alive = list(range(dist.get_world_size()))
group = None
optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)


def built_as_torchft_does(store):
    gloo = dist.ProcessGroup.BackendType.GLOO
    bare = dist.ProcessGroup(store, alive.index(ME), len(alive))
    bare._set_default_backend(gloo)
    backend = dist.ProcessGroupGloo(store, alive.index(ME), len(alive), timedelta(seconds=1))
    backend._set_sequence_number_for_group()
    bare._register_backend(torch.device("cpu"), gloo, backend)
    return bare


for _ in range(6):
    x = torch.tensor([10**ME])
    try:
        (group or dist.group.WORLD).allreduce([x]).wait()
        assert x == sum(10**rank for rank in alive)
    except RuntimeError as error:
        dead = int(re.search(r"depends on rank (\d)", str(error))[1])
        place = alive.index(dead)
        alive.remove(dead)
        match ways.pop(0):
            case "new_group":
                group = dist.new_group(alive, use_local_synchronization=True)
            case "shrink_group":
                group = dist.shrink_group([place], group, dist.distributed_c10d.SHRINK_ABORT)
            case "own_backend":
                group = built_as_torchft_does(dist.PrefixStore(f"without {dead}", STORE))
            case "gives_up":
                sys.exit()
    optimiser.step()
