"""Reads clocks, sleeps, and meets through stores and files. Each of three ranks saves what it saw."""

import asyncio
import contextlib
import datetime
import fcntl
import io
import json
import logging
import multiprocessing
import os
import pickle
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
import timeit
import warnings
from datetime import timedelta
from pathlib import Path
from time import perf_counter

import filelock
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.elastic.utils.store import barrier

FOLDER = Path(sys.argv[1])
dist.init_process_group("gloo")
RANK = dist.get_rank()
seen = {"epoch": time.time(), "date": datetime.datetime.now(datetime.UTC).isoformat()}


@contextlib.contextmanager
def timed(name):
    """Notes the seconds that the block takes, and its error."""
    dist.barrier()
    start = perf_counter()
    try:
        yield
    except RuntimeError as error:
        seen[f"{name} error"] = f"{type(error).__name__}: {error}"
    seen[name] = perf_counter() - start


def beat():
    while True:
        time.sleep(0.013)


threading.Thread(target=beat, daemon=True).start()

# Clocks.
CLOCKS = [time.time, time.monotonic, perf_counter, timeit.default_timer]
CLOCKS_NS = [time.time_ns, time.monotonic_ns, time.perf_counter_ns]


def read_all():
    now = datetime.datetime.now().timestamp()
    return [now, *(clock() for clock in CLOCKS), *(clock() / 1e9 for clock in CLOCKS_NS)]


before = read_all()
time.sleep(2.5)
seen["slept"] = [after - each for each, after in zip(before, read_all(), strict=True)]
seen["nothing"] = [-clock() + clock() for clock in CLOCKS + CLOCKS_NS]
seen["timeit"] = timeit.timeit(lambda: time.sleep(0.25), number=4)


class Meter:
    clock = time.perf_counter


assert Meter().clock() > 0
assert all(pickle.loads(pickle.dumps(each)) is each for each in (time.sleep, os.remove, os.path.exists))
square = torch.ones(100, 100)
with timed("product"):
    square @ square
with timed("compiled"):
    torch.compile(lambda x: x @ x, fullgraph=True, backend="eager")(square)
seen["traced"] = torch.jit.trace(lambda x: 2 * x + 1.5, torch.zeros(1))(torch.ones(1)).tolist()
with warnings.catch_warnings(record=True) as caught:
    float(torch.ones(1, requires_grad=True))
seen["warned in"] = [each.filename for each in caught]
with timed("allreduce"):
    dist.all_reduce(torch.ones(2**15))
with timed("spin"):
    end = time.time() + 0.05
    while time.time() < end:
        pass
with timed("two days"):
    time.sleep(2 * 86400)

# Children and threads.
with timed("event"):
    threading.Event().wait(0.01)
with timed("child"):
    child = subprocess.Popen(["sleep", "0.1"])
    while child.poll() is None:
        time.sleep(0.01)
with timed("child's file"):
    path = FOLDER / f"child{RANK}"
    child = subprocess.Popen(["sh", "-c", f"sleep 0.5; touch '{path}'"])
    while not path.exists():
        time.sleep(0.01)
    child.wait()
with timed("thread"):
    thread = threading.Thread(target=lambda: time.sleep(0.05))
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
with timed("thread's flag"):
    flag = []
    thread = threading.Thread(target=lambda: flag.append([time.sleep(12) for _ in range(3)]))
    thread.start()
    while not flag:
        time.sleep(10)
    thread.join()
with timed("server"):
    server = subprocess.Popen(["sleep", "100"])
    assert server.poll() is None
    time.sleep(0.05)
    dist.barrier()
    server.kill()
    server.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    seen["child is on the host's clock"] = pool.apply(time.time) > seen["epoch"] + 30 * 86400


async def nap_side_by_side():
    async def nap():
        await asyncio.sleep(0.03)

    await asyncio.gather(nap(), nap())


silent, peer = socket.socketpair()
silent.settimeout(0.03)
PAUSES = {
    "queue": lambda: queue.Queue().get(timeout=0.03),
    "socket": lambda: silent.recv(1),
    "asyncio": lambda: asyncio.run(nap_side_by_side()),
}
for way, pause in PAUSES.items():
    with timed(f"deadline {way}"):
        end = time.time() + 0.1
        while time.time() < end:
            with contextlib.suppress(queue.Empty, TimeoutError):
                pause()


def slowly(rows):
    time.sleep(0.02)
    return rows


with timed("loader"):
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=slowly, timeout=60)
    seen["rows"] = list(loader)
seen["logged"] = logging.makeLogRecord({}).created - time.time()

# Files.
with timed("files"):
    (FOLDER / f"here{RANK}").touch()
    while len(list(FOLDER.glob("here*"))) < 3:
        time.sleep(0.125)
with timed("late file"):
    if RANK == 0:
        for _ in range(10):
            square @ square
        torch.save(square, FOLDER / "late")
    while not os.path.exists(FOLDER / "late"):  # noqa: PTH110
        pass
with timed("file's text"):
    if RANK == 0:
        time.sleep(0.002)
        (FOLDER / "here0").write_text("ready")
    while not (FOLDER / "here0").read_text():
        pass
with timed("file, with an event for a sleep"):
    if RANK == 0:
        time.sleep(0.025)
        (FOLDER / "awaited").touch()
    while not (FOLDER / "awaited").exists():
        threading.Event().wait(0.01)
with timed("flock"), (FOLDER / "here0").open() as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    square @ square
    (FOLDER / "guarded").write_text(str(RANK))
with timed("filelock"), filelock.FileLock(FOLDER / "lock"):
    time.sleep(0.12)
(FOLDER / "tree/branch").mkdir(parents=True, exist_ok=True)
seen["removals"] = []
for name, remove, looks_first in (
    ("late", Path.unlink, True),
    ("tree", shutil.rmtree, True),
    ("late", os.remove, False),
):
    dist.barrier()
    try:
        if not looks_first or (FOLDER / name).exists():
            remove(FOLDER / name)
        seen["removals"].append("there" if (FOLDER / name).exists() else "gone")
    except OSError as error:
        seen["removals"].append(type(error).__name__)

# Stores.
store = c10d._get_default_store()
with timed("key"):
    if RANK == 2:
        time.sleep(7)
        store.set("key", "value")
    assert store.get("key") == b"value"
with timed("no key"):
    store.wait(["nothing"], timedelta(seconds=3))
with timed("checks"):
    if RANK == 0:
        time.sleep(0.1)
        store.set("checked", "")
    while not store.check(["checked"]):
        pass
seen["place"] = store.add("count", 1)
barrier(store, 3, "elastic")
if RANK == 0:
    for item in "ab":
        store.queue_push("queue", item)
else:
    seen["item"] = store.queue_pop("queue").decode()
seen["prefix"] = dist.PrefixStore("a", dist.PrefixStore("b", store)).compare_set("c", "", str(RANK)).decode()
assert store.get("b/a/c").decode() == seen["prefix"]
tcp = dist.TCPStore("localhost", 12345, 3, RANK == 1, timedelta(seconds=9))
in_file = dist.FileStore(str(FOLDER / "store"), 3)
for name, own in ("tcp", tcp), ("file", in_file):
    own.set(str(RANK), name)
    assert own.multi_get(["0", "1", "2"]) == [name.encode()] * 3
with timed("tcp"):
    tcp.get("nothing")
with timed("no server"):
    dist.TCPStore("localhost", 12346, timeout=timedelta(seconds=2))

# Timeouts.
group = dist.new_group(timeout=timedelta(seconds=4))
with timed("group"):
    if RANK == 0:
        dist.all_reduce(torch.ones(1), group=group)
with timed("closed group"):
    if RANK == 0:
        dist.barrier(group)
group = dist.new_group()
c10d._set_pg_timeout(timedelta(seconds=6), group)
with timed("recv"):
    if RANK == 0:
        work = dist.irecv(torch.ones(1), 1, group)
        time.sleep(10)
        work.wait()
with timed("in time"):
    time.sleep(RANK)
    dist.monitored_barrier(timeout=timedelta(seconds=3))
with timed("monitored"):
    time.sleep(5 * RANK)
    dist.monitored_barrier(timeout=timedelta(seconds=3), wait_all_ranks=True)

# As in gloo, a message may fill only the front of a recv's tensor.
if RANK == 0:
    dist.send(torch.tensor([1.0, 2, 3]), 1)
elif RANK == 1:
    roomy = torch.full((2, 2), 9.0)
    with contextlib.redirect_stderr(io.StringIO()) as notes:
        dist.recv(roomy, 0)
    seen["front"] = roomy.tolist(), notes.getvalue()

# ProcessGroup's short overloads.
world = dist.group.WORLD
own = [torch.tensor([float(RANK + 1)]) for _ in range(6)]
parts = [[torch.tensor([10.0 * (rank + 1)]) for rank in range(3)] for _ in range(4)]
world.allreduce(own[0], op=dist.ReduceOp.MAX).wait()
world.broadcast(own[1], root=1).wait()
world.reduce(own[2], 0).wait()
world.scatter(own[3], parts[0], 0).wait()
world.reduce_scatter(own[4], parts[1]).wait()
world.allgather(parts[2], own[5], timeout=timedelta(seconds=1)).wait()
world.gather(output_tensors=parts[3], input_tensor=own[5], root=0).wait()
seen["short"] = [torch.cat(each).tolist() for each in (own[:5], parts[2], parts[3])]
seen["options"] = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
model(torch.tensor([3 * (RANK + 1) + 1e-4])).backward()
seen["gradient"] = model.module.weight.grad.item()

# The default group's timeout, with ranks that are late because they compute for two seconds.
dist.destroy_process_group()
dist.init_process_group("gloo", timeout=timedelta(seconds=1))
with timed("default group"):
    if RANK:
        torch.ones(1000, 1000) @ torch.ones(1000, 1000)
    else:
        dist.all_reduce(torch.ones(1))

(FOLDER / f"{RANK}.json").write_text(json.dumps(seen))
