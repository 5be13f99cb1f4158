"""Learns of a death from a store, so none of its calls fails. It then goes on in a group of the living."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group()
ME, SIZE = dist.get_rank(), dist.get_world_size()
store = dist.distributed_c10d._get_default_store()
dist.barrier()
time.sleep(1)
store.set(f"beat {ME}", "")
time.sleep(1)
alive = [rank for rank in range(SIZE) if store.check([f"beat {rank}"])]
members = [ME] if "each alone" in sys.argv else alive
x = torch.ones(1)
dist.all_reduce(x, group=dist.new_group(members, use_local_synchronization=True))
assert x == len(members)
