"""Measures what streams hide, on 4 ranks at 10 TFLOPS, and saves what rank 0 saw. Times are in virtual us."""

import concurrent.futures
import ctypes
import io
import itertools
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from sharded_variants import hybrid_mesh, losses_of_all
from torch import nn
from torch.cpu import Event, Stream, stream
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from fabriclab.pytorch.streams import synchronize
from fabriclab.pytorch.streams.scheduler import scheduler

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = hybrid_mesh()
pair, across = mesh.get_group("shard"), mesh.get_group("replicate")
side, other = Stream(), Stream()
SIZE = 2**16
square = torch.ones(500, 500)


def compute():
    """For 25 us."""
    return square @ square


def mark(on=None):
    event = Event(enable_timing=True)
    event.record(on)
    return event


def begin():
    dist.barrier()
    return mark()


def timed(body):
    start = begin()
    body()
    synchronize()
    return 1000 * start.elapsed_time(mark())


def reduce(group=pair, **options):
    return dist.all_reduce(torch.ones(SIZE), group=group, **options)


def on_a_stream():
    with stream(side):
        reduce()
    compute()


def with_a_future():
    future = reduce(async_op=True).get_future().then(lambda done: done.value()[0] + 1)
    compute()
    while not future.done():
        pass
    assert future.value()[0] == 3


def chained():
    x = torch.ones(SIZE)
    dist.all_reduce(x, group=pair, async_op=True)
    work = dist.all_reduce(x, group=pair, async_op=True)
    compute()
    work.wait()
    assert (x == 4).all()


def functionally():
    with stream(side):
        x = functional.all_reduce(torch.ones(SIZE), "sum", pair) + 1
    compute()
    assert (x == 3).all()


def between_stages():
    x = torch.empty(SIZE)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, torch.ones(SIZE), rank ^ 1), dist.P2POp(dist.irecv, x, rank ^ 1)]
    )
    compute()
    for work in works:
        work.wait()
    assert (x == 1).all()


def two_streams_computing():
    with stream(side):
        compute()
    compute()


def computing_beside_a_wait():
    with stream(side):
        compute()
    reduce()


def computing_after_a_wait():
    x = torch.ones(500, 500)
    with stream(side):
        dist.all_reduce(x, group=pair)
        y = x @ square
    assert (y == 1000).all()


def relay():
    """When each of two collectives ends, of which the second takes what the first gave, during computing."""
    x = torch.ones(SIZE)
    start = begin()
    with stream(side):
        dist.all_reduce(x, group=pair)
        y = (x * 3).double().float()
    first = mark(side)
    other.wait_stream(side)
    with stream(other):
        dist.all_reduce(y, group=across)
    second = mark(other)
    was_ready = second.query()
    for _ in range(3):
        compute()
    ends = [1000 * start.elapsed_time(event) for event in (first, second)]
    return {"ends": ends, "was ready": was_ready, "is ready": other.query(), "values": y.unique().tolist()}


def after_a_sum(read):
    x = torch.ones(4)
    with stream(side):
        dist.all_reduce(x, group=pair)
        return read(x)


def overwritten(x):
    addend = torch.ones(4)
    y = x + addend
    with stream(torch.cpu.default_stream()):
        addend.zero_()
    return y.tolist()


def freed(x):
    addend = torch.ones(4)
    y = x + addend
    addend.untyped_storage().resize_(0)
    return y.tolist()


def through_autograd(x):
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * x).sum()
    with stream(torch.cpu.default_stream()):
        loss.backward()
    return weight.grad.tolist()


def in_inference_mode(x):
    with torch.inference_mode():
        return x.view(2, 2).t().reshape(4).to(torch.float64).tolist()


def saved(x):
    file = io.BytesIO()
    torch.save({"x": x + 1}, file)
    file.seek(0)
    return torch.load(file)["x"].tolist()


def by_address(x):
    return list((4 * ctypes.c_float).from_address(x.data_ptr()))


def with_an_array_that_changes(x):
    array = np.ones(4, np.float32)
    y = x + torch.from_numpy(array)
    array[:] = 0
    return y.tolist()


def into_an_array(_):
    array = np.ones(4, np.float32)
    dist.all_reduce(torch.from_numpy(array), group=pair)
    return array.tolist()


def dropped(x):
    addend = torch.ones(4)
    y = x + addend
    addend.record_stream(side)
    del addend
    torch.zeros(4)
    return y.tolist()


def checked(x):
    try:
        torch.linalg.cholesky(-x.diag())
    except torch.linalg.LinAlgError:
        return "raised"


def in_a_new_thread(x):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(torch.clone, x + 1).result().tolist()


def values():
    readers = {
        "item": lambda x: x.sum().item(),
        "numpy": lambda x: (x + 1).numpy().tolist(),
        "print": str,
        "mask": lambda x: len(x[x > 1]),
        "list of tensors": lambda x: torch.tensor([x[0], x[1]]).tolist(),
        "pickle": lambda x: pickle.loads(pickle.dumps(x)).tolist(),
        "two results": lambda x: [each.tolist() for each in (x * torch.arange(4)).max(0)],
        "out": lambda x: torch.add(x, 1, out=torch.empty(0)).tolist(),
        "overwritten": overwritten,
        "freed": freed,
        "autograd": through_autograd,
        "inference": in_inference_mode,
        "complex": lambda x: torch.tensor([x[0] * 1j]).imag.item(),
        "save": saved,
        "address": by_address,
        "from an array": with_an_array_that_changes,
        "into an array": into_an_array,
        "record_stream": dropped,
        "check": checked,
        "split": lambda x: [len(part) for part in torch.arange(5).tensor_split(x[:1].long())],
        "sparse": lambda x: len(torch.sparse_coo_tensor(x[None].long(), x, check_invariants=True)),
        "packed": lambda x: pad_packed_sequence(PackedSequence(torch.ones(8), x.long()))[1].tolist(),
        "slice": lambda x: len(torch.arange(5)[: x[0].long()]),
        "thread": in_a_new_thread,
        "trace": lambda x: torch.jit.trace(lambda y: y + 1, x)(x).tolist(),
        "copy": lambda x: torch.asarray(x, copy=True).tolist(),
    }
    return {name: after_a_sum(read) for name, read in readers.items()}


def layers_that_differ():
    """The layers whose results or gradients change by a bit if their input has yet to arrive."""
    layers = {
        "layer norm": nn.LayerNorm(8).bfloat16(),
        "group norm": nn.GroupNorm(2, 4).bfloat16(),
        "RMS norm": nn.RMSNorm(8).bfloat16(),
        "convolution": nn.Conv1d(4, 4, 3),
        "LSTM": nn.LSTM(8, 8),
        "transformer": nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    }

    def results(layer, scale):
        weights = list(layer.parameters())
        x = (torch.arange(64.0).sin().view(2, 4, 8) * scale).to(weights[0].dtype)
        y = layer(x)[0]
        return [each.tolist() for each in (y, *torch.autograd.grad(y.square().sum(), weights))]

    def differs(layer):
        return after_a_sum(lambda x: results(layer, x[0])) != results(layer, 2)

    return [name for name, layer in layers.items() if differs(layer)]


def failure():
    """The ranks' sizes differ. What follows on the stream must not go out, and the stream must work again."""
    group = dist.new_group()
    x = torch.ones(4 + rank)
    with stream(side):
        dist.all_reduce(x, group=group)
        y = x[:4] * 2
        dist.all_reduce(y, group=pair)
    try:
        told = str(y.tolist())
    except dist.DistBackendError as error:
        told = str(error)
    return {"told": told, "afterwards": after_a_sum(torch.Tensor.tolist)}


def after_giving_up():
    """A stream waits for a call that the others never make, and then the script destroys that group."""
    group = dist.new_group()
    if rank == 0:
        with stream(side):
            dist.recv(torch.empty(4), 1, group)
    dist.destroy_process_group(group)
    return after_a_sum(torch.Tensor.tolist)


def fsdp_step(tokens, prefetches):
    layers = [nn.Linear(256, 256, bias=False) for _ in range(6)]
    model = nn.Sequential(*layers)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh["shard"])
    for one, after in itertools.pairwise(layers):
        if prefetches:
            one.set_modules_to_forward_prefetch([after])
            after.set_modules_to_backward_prefetch([one])
    return timed(lambda: model(torch.ones(tokens, 256)).sum().backward())


def pipeline():
    """Four microbatches go forward through two stages. Also gives the time of one of them on the wire."""
    stage = PipelineStage(nn.Linear(500, 500, bias=False), rank % 2, 2, torch.device("cpu"), group=pair)
    schedule = ScheduleGPipe(stage, 4)
    inputs = [] if rank % 2 else [torch.ones(2000, 500)]

    def step():
        schedule.step(*inputs)
        dist.barrier()

    step()
    move = dist.recv if rank % 2 else dist.send
    transfer = timed(lambda: move(square.clone(), rank ^ 1))
    return {"GPipe": timed(step), "receiving ahead": timed(receiving_ahead), "transfer": transfer}


def receiving_ahead():
    """The same pipeline, whose second stage asks for all its inputs at the start."""
    if rank % 2:
        for work in [dist.irecv(torch.empty(500, 500), rank - 1) for _ in range(4)]:
            work.wait()
            compute()
    else:
        for work in [dist.isend(compute(), rank + 1) for _ in range(4)]:
            work.wait()
    dist.barrier()


def lead_of_the_host():
    """How long after a side stream's call, which was made after 250 us of computing, that computing ends."""
    begin()
    torch.ones(5000, 500) @ square
    with stream(side):
        reduce()
    return 1000 * mark(side).elapsed_time(mark())


BODIES = (
    *(compute, reduce, on_a_stream, with_a_future, chained, functionally, between_stages),
    *(two_streams_computing, computing_beside_a_wait, computing_after_a_wait),
)
seen = {body.__name__: timed(body) for body in BODIES}
seen |= {"relay": relay(), "values": values(), "lead": lead_of_the_host(), "losses": losses_of_all(mesh)}
seen |= {"prefetching": fsdp_step(640, prefetches=True), "not prefetching": fsdp_step(640, prefetches=False)}
seen["layers that differ"] = layers_that_differ()
seen["pipeline"] = pipeline()
seen["failure"] = failure()
seen["after giving up"] = after_giving_up()
scheduler().turn_off()
seen["off"] = {
    "on_a_stream": timed(on_a_stream),
    "prefetching": fsdp_step(640, prefetches=True),
    "losses": losses_of_all(mesh),
}
if rank == 0:
    Path(sys.argv[1]).write_text(json.dumps(seen))
