"""Trains up to step 4 from its checkpoint, the first argument, and then saves in every common way."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

checkpoint = Path(sys.argv[1])
dist.init_process_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
first = torch.load(checkpoint) if checkpoint.exists() else 0
is_saver = dist.get_rank() == 0
if is_saver:
    print(
        "starts at", first, "in", [each.name for each in Path(os.environ["FABRICLAB_CHECKPOINTS"]).iterdir()]
    )
if os.environ.get("SLOW_RANK") == os.environ["RANK"]:
    print("dawdles")
    threading.Event().wait(0.5)
for step in range(first, 4):
    model(torch.ones(4, 64)).sum().backward()
    optimiser.step()
    if is_saver:
        torch.save(step + 1, f"{checkpoint}.new")
        Path(f"{checkpoint}.new").replace(checkpoint)
    # A replay has the same digest only if this write takes its turn, and the date is the same.
    Path(f"rank{dist.get_rank()}.log").write_text("")
    dist.broadcast(torch.tensor(int(time.time())), 0)

if is_saver and "saves" in sys.argv:
    mark = str(os.getpid())
    torch.save(mark, "saved.pt")
    Path("written.txt").write_text(mark)
    Path("renamed.new").write_text(mark)
    Path("renamed.new").replace("renamed.txt")
    with open("appended.txt", "a") as file:  # noqa: PTH123
        file.write(mark)
    assert (
        torch.load("saved.pt") == Path("written.txt").read_text() == Path("renamed.txt").read_text() == mark
    )
    assert Path("appended.txt").read_text().endswith(mark)
    Path("old.pt").unlink(missing_ok=True)
