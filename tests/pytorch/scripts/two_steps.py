"""Two steps of DDP, and a message. Its argument makes it misbehave."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
fault = sys.argv[1] if len(sys.argv) > 1 else None
if fault == "alone":
    sys.exit()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    model(torch.randn(4, 32)).sum().backward()
    optimiser.step()
x = torch.ones(4)
work = dist.irecv(x, 0) if dist.get_rank() else dist.isend(x, 1)
if fault == "reuses its buffer":
    x.zero_()
work.wait()
