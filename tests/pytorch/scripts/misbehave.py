"""Rank 1 does what the first argument says, and rank 0 the second, in step 2 of their first attempt."""

import os
import signal
import subprocess
import sys
import threading

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

deed_by_rank = dict(zip("10", sys.argv[1:], strict=False))
deed = deed_by_rank.get(os.environ["RANK"]) if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None
print("pid", os.getpid(), "child, pid", subprocess.Popen(["sleep", "1000"]).pid)
dist.init_process_group()
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
DEEDS = {
    "raises": lambda: 1 / 0,
    "exits": sys.exit,
    "fails": lambda: sys.exit(3),
    "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "differs": lambda: dist.broadcast(torch.ones(3), 0),
    "spins": lambda: threading.Event().wait(1000),
    "dawdles": lambda: threading.Event().wait(1),
    "cuda": lambda: model.cuda(),
}
for step in range(5):
    if step == 2 and deed in DEEDS:
        DEEDS[deed]()
    try:
        model(torch.randn(4, 64)).sum().backward()
    except RuntimeError as error:
        print("caught", type(error).__mro__[1].__name__, error)
        raise
    optimiser.step()
if sys.argv[1] == "forgets":
    dist.all_reduce(torch.ones(3 + dist.get_rank()), async_op=True)
