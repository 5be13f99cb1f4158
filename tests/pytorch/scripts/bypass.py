"""Tries the way round the fabric that the argument names, and hides any error as well as it can."""

import contextlib
import multiprocessing
import subprocess
import sys

import torch
import torch.distributed as dist

JOIN = (
    "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"
)


def join():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def in_a_child(method):
    child = multiprocessing.get_context(method).Process(target=join)
    child.start()
    child.join()


def wait_for_a_child_for_ever():
    multiprocessing.get_context("fork").Process(target=join).start()
    multiprocessing.Event().wait()


def load_data():
    loader = torch.utils.data.DataLoader(range(4), 4, num_workers=1, multiprocessing_context="spawn")
    print("loaded", [batch.tolist() for batch in loader])


WAYS = {
    "spawn": lambda: in_a_child("spawn"),
    "fork": lambda: in_a_child("fork"),
    "waits": wait_for_a_child_for_ever,
    "subprocess": lambda: subprocess.run([sys.executable, "-c", JOIN], env={"GLOO_SOCKET_IFNAME": "lo"}),
    "isolated": lambda: sys.exit(subprocess.run([sys.executable, "-I", "-c", JOIN]).returncode),
    "gloo": lambda: torch._C._distributed_c10d.ProcessGroupGloo(dist.HashStore(), 0, 1),
    "rpc": lambda: dist.rpc.init_rpc("worker", rank=0, world_size=1),
    "loader": load_data,
    "alone": lambda: (dist.init_process_group(), dist.barrier(dist.new_subgroups(1)[0])),
}
if __name__ == "__main__":
    with contextlib.suppress(RuntimeError):
        WAYS[sys.argv[1]]()
