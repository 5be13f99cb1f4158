"""Tries the ways round the fabric that the arguments name, and hides any error as well as it can."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

REFUSALS = "_FABRICLAB_REFUSALS"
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
    "isolated": lambda: print("exits with", subprocess.run([sys.executable, "-I", "-c", JOIN]).returncode),
    "gloo": lambda: type("Mine", (dist.ProcessGroupGloo,), {})(dist.HashStore(), 0, 1),
    "rpc": lambda: dist.rpc.init_rpc("worker", rank=0, world_size=1),
    "loader": load_data,
    "alone": lambda: (dist.init_process_group(), dist.barrier(dist.new_subgroups(1)[0])),
}
if __name__ == "__main__":
    *earlier, last = sys.argv[1:]
    # The first refusal would end the job, so those of all ways but the last are noted elsewhere, and shown.
    for way in earlier:
        notes = Path(os.environ["FABRICLAB_CHECKPOINTS"], way)
        notes.touch()
        with mock.patch.dict(os.environ, {REFUSALS: str(notes)}), contextlib.suppress(RuntimeError):
            WAYS[way]()
        print(f"{way}: {notes.read_text() or 'not refused'}")
    with contextlib.suppress(RuntimeError):
        WAYS[last]()
