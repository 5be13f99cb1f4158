"""What a script sees at fidelity timing. Each rank writes its findings or their errors as JSON."""

import copy
import json
import resource
import shutil
import threading
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group()
RANK = dist.get_rank()
FOUND = {}


def finding(function):
    try:
        FOUND[function.__name__] = function()
    except Exception as error:
        FOUND[function.__name__] = f"{type(error).__name__}: {error}"


def blank(*shape):
    return nn.Linear(1, shape[-1])(torch.zeros(*shape[:-1], 1))


def is_blank(tensor):
    return "<no data>" in repr(tensor)


@finding
def printed():
    loss = blank(4, 4).mean()
    return [
        loss.item(),
        f"{loss:.2f}",
        repr(blank(2, 3).detach()),
        blank(2).tolist(),
        torch.tensor([loss]).item(),
    ]


@finding
def health_checks():
    loss, huge = blank(4).sum(), blank(2**15, 2**15)
    flag = loss.isnan().float()
    dist.all_reduce(flag)
    healthy = [loss.isfinite(), loss > 0, huge.isfinite().all(), (loss < 20) & (loss == loss)]
    sick = [loss.isnan(), huge.isinf().any(), huge.isnan().sum() > 0, flag > 0, loss > 100]
    return [[bool(each) for each in checks] for checks in (healthy, sick)]


@finding
def optimiser_steps():
    counts = []
    for options in ({}, {"foreach": True}, {"fused": True}):
        model, scaler = nn.Linear(1024, 1024), torch.amp.GradScaler("cpu")
        optimiser = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(3):
            with torch.autocast("cpu"):
                loss = model(torch.ones(1024)).sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
            scaler.step(optimiser)
            scaler.update()
        counts.append([optimiser.state[model.weight]["step"].item(), scaler.get_scale()])
    return counts


@finding
def terabyte():
    """It is held while the loader forks."""
    held = copy.deepcopy(nn.Linear(1024, 1024)), torch.randn(2**19, 2**19).tanh()
    data = TensorDataset(torch.arange(10**6))
    sampler = DistributedSampler(data, shuffle=False)
    (batch,) = next(iter(DataLoader(data, 3, sampler=sampler, num_workers=1)))
    return [held[1].nbytes, is_blank(held[0].weight), batch.tolist()]


@finding
def objects():
    gathered = [None, None]
    dist.all_gather_object(gathered, {"rank": RANK, "text": "x" * 2**20})
    return [[each["rank"], len(each["text"])] for each in gathered]


@finding
def large_objects():
    dist.all_gather_object([None, None], "x" * 2**23)


@finding
def small_calls():
    count, mean = torch.tensor(RANK + 3), torch.tensor([RANK + 0.5])
    # Only the last stage of a pipeline has a loss.
    loss = blank(1).detach() if RANK else torch.zeros(1)
    reused = torch.full((2,), 7.0) if RANK else blank(2).detach()
    for tensor in (count, mean, loss):
        dist.all_reduce(tensor)
    dist.broadcast(reused, 1)
    return [count.item(), mean.item(), is_blank(loss), reused.tolist()]


@finding
def counts_beside_a_loss():
    loss, sums = blank(4).sum(), torch.zeros(3)
    sums[0] += loss.detach()
    sums[1] += 100
    sums[2] = loss
    stacked = torch.stack([loss, torch.tensor(100.0)]).detach()
    for tensor in (sums, stacked):
        dist.all_reduce(tensor)
    return [sums[1].item(), stacked[1].item()]


@finding
def integers_sent():
    sizes = (blank(2, 8) > 0).sum(1) if RANK else torch.zeros(2, dtype=torch.int64)
    dist.broadcast(sizes, 1)


@finding
def small_zeros():
    """They are 256 MiB together."""
    before = psutil.Process().memory_info().rss
    held = [torch.zeros(2**18) for _ in range(256)]
    held[0][5000] = 3
    return [psutil.Process().memory_info().rss - before < 2**25, held[0].sum().item()]


@finding
def large_calls():
    own = torch.frombuffer(bytearray([5] * 2**21), dtype=torch.float32)
    dist.broadcast(own, 0)
    summed = functional.all_reduce(blank(2**19).detach(), "sum", dist.group.WORLD).wait()
    return [is_blank(own), is_blank(summed)]


@finding
def experts():
    tokens = blank(4096, 128)
    choices = blank(4096, 8).softmax(-1).topk(2).indices.flatten()
    sent = (choices // 4).bincount()
    dist.all_to_all_single(got := torch.empty_like(sent), sent)
    arrived = tokens.new_empty(int(got.sum()), 128)
    dist.all_to_all_single(arrived, tokens[choices.argsort() // 2].detach(), got.tolist(), sent.tolist())
    return [choices.bincount().tolist(), list(arrived.shape), list(tokens[choices[::2] == 0].shape)]


@finding
def masked_by_a_blank():
    x = blank(8)
    return x[x > 0].shape


@finding
def nonzero_of_a_blank():
    return blank(8).nonzero().shape


@finding
def integers_of_a_blank():
    return (blank(2, 8) > 0).sum(1).tolist()


@finding
def one_integer_of_a_blank():
    return blank(1).long().item()


@finding
def wrong_shapes():
    return (blank(2, 3) @ blank(4, 5)).shape


@finding
def uninitialised():
    for _ in range(10):
        torch.full((1000,), 7)
    return torch.empty(1000, dtype=torch.int64).count_nonzero().item()


@finding
def elsewhere():
    results = []
    thread = threading.Thread(target=lambda x: results.append(is_blank(x + 1)), args=[blank(4)])
    thread.start()
    thread.join()
    with torch.inference_mode():
        results.append(is_blank(nn.Linear(4, 4)(torch.ones(4)).to(torch.bfloat16).contiguous()))
    with torch.device("meta"):
        late = nn.Linear(2**15, 2**15)
    late.to_empty(device="cpu").reset_parameters()
    nn.init.trunc_normal_(late.weight, std=0.02, a=-0.04, b=0.04)
    return [*results, is_blank(late.weight)]


@finding
def checkpoints():
    model = nn.Linear(2**13, 2**13)
    torch.save(model.state_dict(), f"old{RANK}.pt")
    model.load_state_dict(torch.load(f"old{RANK}.pt"))
    torch.save(model.state_dict(), f"new{RANK}.pt")
    with Path(f"part{RANK}").open("wb") as file:
        torch.save(model.state_dict(), file)
    Path(f"part{RANK}").replace(f"nameless{RANK}")
    Path(f"log{RANK}.txt").write_text("new")
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    for folder in ("sharded", "trained"):
        dcp.save(model.state_dict(), checkpoint_id=folder)
        dcp.load(model.state_dict(), checkpoint_id=folder)
    return is_blank(model.weight.to_local())


@finding
def removing_a_checkpoint():
    Path(f"old{RANK}.pt").unlink()
    shutil.rmtree("trained")


FOUND["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
Path(f"{RANK}.json").write_text(json.dumps(FOUND))
dist.destroy_process_group()
