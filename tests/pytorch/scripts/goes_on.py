"""Sums the ranks' numbers in each step, and goes on after each death in the way of the next argument."""

import re
import sys

import torch
import torch.distributed as dist

dist.init_process_group()
ME = dist.get_rank()
ways = sys.argv[1:]
alive = list(range(dist.get_world_size()))
group = None
optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
for _ in range(6):
    x = torch.tensor([10**ME])
    try:
        dist.all_reduce(x, group=group)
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
            case "gives_up":
                sys.exit()
    optimiser.step()
