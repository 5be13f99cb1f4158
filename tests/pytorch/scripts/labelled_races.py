"""Racy and clean uses of asynchronous calls, for two ranks. A model wrote and labelled them.

In a racy case, the comments mark the lines of the two accesses. No other line has a race.
"""

import copy
import io
import pickle

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

dist.init_process_group("gloo")
RANK = dist.get_rank()
PEER = 1 - RANK
OTHER = dist.new_group()
streams = torch.cuda if torch.cuda.is_available() else torch.cpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ones(*shape):
    return torch.ones(shape or 8, device=DEVICE)


def let_calls_end():
    """It orders nothing on the default group."""
    for _ in range(3):
        dist.all_reduce(ones(), group=OTHER)


def racy_write_through_a_view():
    x = ones(4, 4)
    work = dist.all_reduce(x[1], async_op=True)  # first
    x.t()[2].mul_(2)  # second
    work.wait()


def racy_other_dtype():
    x = ones()
    work = dist.all_reduce(x[:4], async_op=True)  # first
    x.view(torch.uint8)[15] = 0  # second
    work.wait()


def racy_alias_through_numpy():
    array = np.ones(8, np.float32)
    work = dist.all_reduce(torch.from_numpy(array[2:6]), async_op=True)  # first
    torch.from_numpy(array)[5:].sum()  # second
    work.wait()


def racy_out():
    x = ones()
    work = dist.all_gather([ones(), ones()], x, async_op=True)  # first
    torch.add(ones(), 1, out=x)  # second
    work.wait()


def racy_item():
    x = ones(1)
    work = dist.all_reduce(x, async_op=True)  # first
    x.item()  # second
    work.wait()


def racy_readers_without_an_operator():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)  # first
    x.tolist()  # second
    x.numpy()  # second
    np.asarray(x)  # second
    print(x, file=io.StringIO())  # second
    torch.save({"x": x}, io.BytesIO())  # second
    pickle.dumps(x)  # second
    copy.deepcopy(x)  # second
    work.wait()


def racy_optimiser_step():
    weight = nn.Parameter(ones())
    weight.sum().backward()
    optimiser = torch.optim.SGD([weight], 0.1, foreach=True)
    work = dist.all_reduce(weight.grad, async_op=True)  # first
    optimiser.step()  # second
    work.wait()


def racy_irecv():
    x = ones()
    received = dist.irecv(x, PEER)  # first
    dist.send(ones(), PEER)
    x + 1  # second
    received.wait()


def racy_forward_of_what_has_not_come():
    x = ones()
    received = dist.irecv(x, PEER)  # first
    sent = dist.isend(x, PEER)  # second
    received.wait()
    sent.wait()


def racy_batch_with_one_wait():
    x = ones()
    batch = [dist.P2POp(dist.isend, ones(), PEER), dist.P2POp(dist.irecv, x, PEER)]
    sent, received = dist.batch_isend_irecv(batch)  # first
    sent.wait()
    x.sum()  # second
    received.wait()


def racy_though_it_has_ended():
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # first
    let_calls_end()
    x.sum()  # second
    work.wait()


def racy_wait_for_the_earlier_call():
    x, y = ones(), ones()
    earlier = dist.all_reduce(x, async_op=True)
    later = dist.all_reduce(y, async_op=True)  # first
    earlier.wait()
    x + y  # second
    later.wait()


def racy_two_groups():
    x = ones()
    work = dist.all_gather([ones(), ones()], x, async_op=True)  # first
    dist.all_reduce(x, group=OTHER)  # second
    work.wait()


def racy_future():
    x = ones()
    future = dist.all_reduce(x, async_op=True).get_future()  # first
    x.sum()  # second
    future.wait()


def racy_future_in_a_backward_pass():
    x, weight, futures = ones(), nn.Parameter(ones()), []

    def hook(_):
        futures.append(dist.all_reduce(x, async_op=True).get_future())  # first

    weight.register_hook(hook)
    weight.sum().backward()
    x.sum()  # second
    futures[0].wait()


def racy_callback_that_is_not_waited_for():
    x = ones()
    future = dist.all_reduce(x, async_op=True).get_future()
    halved = future.then(lambda _: x.div_(2))  # first
    future.wait()
    x.sum()  # second
    halved.wait()


def racy_index():
    x = ones()
    work = dist.all_reduce(x[:4], async_op=True)  # first
    x[[3, 6]] = 0  # second
    work.wait()


def racy_in_inference_mode():
    with torch.inference_mode():
        x = ones(4, 4)
        work = dist.all_reduce(x, async_op=True)  # first
        x.reshape(16)
        x.t().reshape(16)  # second
        work.wait()


def racy_freed_storage():
    x = ones()
    work = dist.all_gather([ones(), ones()], x, async_op=True)  # first
    x.untyped_storage().resize_(0)  # second
    work.wait()


def racy_gradient_accumulation():
    weight = ones().requires_grad_()
    weight.sum().backward()
    work = dist.all_reduce(weight.grad, async_op=True)  # first
    weight.sum().backward()  # second
    work.wait()


def racy_functional_collectives_input():
    x = ones()
    gathered = functional.all_gather_single(x, 0, dist.group.WORLD)  # first
    x.data.zero_()  # second
    gathered.wait()


def racy_broadcast_into():
    x = ones()
    work = dist.broadcast(x, 0, async_op=True)  # first
    x.sum()  # second
    work.wait()


def racy_wait_on_another_stream():
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # first
    with streams.stream(streams.Stream()):
        work.wait()
    x.sum()  # second
    streams.synchronize()


def racy_side_stream_starts_early():
    x = ones() * 2  # first
    with streams.stream(streams.Stream()):
        dist.all_reduce(x)  # second
    streams.synchronize()


def racy_side_stream_is_not_waited_for():
    side = streams.Stream()
    with streams.stream(side):
        x = ones() * 2  # first
    x.sum()  # second
    streams.synchronize()


def racy_gradient_on_a_side_stream():
    weight = nn.Parameter(ones())
    (weight * weight).sum().backward()  # first
    with streams.stream(streams.Stream()):
        dist.all_reduce(weight.grad)  # second
    streams.synchronize()


def racy_event_recorded_too_soon():
    side = streams.Stream()
    with streams.stream(side):
        x = ones()
        event = side.record_event()
        x.mul_(2)  # first
    streams.current_stream().wait_event(event)
    x.sum()  # second
    streams.synchronize()


def clean_disjoint_slices():
    x = ones()
    works = dist.all_reduce(x[:4], async_op=True), dist.all_reduce(x[4:6], group=OTHER, async_op=True)
    x[6:].zero_()
    for work in works:
        work.wait()


def clean_interleaved_columns():
    x = ones(4, 4)
    work = dist.all_reduce(x[:, :2], async_op=True)
    x[:, 2:].zero_()
    work.wait()


def clean_index():
    x = ones()
    work = dist.all_reduce(x[:4], async_op=True)
    x[[4, 6]] = x[torch.tensor([5, 7])]
    x.index_select(0, torch.tensor([5]))
    work.wait()


def clean_read_of_an_input():
    x = ones()
    works = [
        dist.all_gather([ones(), ones()], x, async_op=True),
        dist.all_to_all_single(ones(), x, group=OTHER, async_op=True),
        dist.isend(x, PEER),
        dist.irecv(ones(), PEER),
    ]
    x.sum().item()
    for work in works:
        work.wait()


def clean_read_at_the_root():
    x, y = ones(), ones()
    works = dist.broadcast(x, 0, async_op=True), dist.reduce(y, 0, async_op=True)
    (y if RANK else x).sum()
    for work in works:
        work.wait()


def clean_shapes_and_views():
    x = ones(2, 4)
    work = dist.all_reduce(x, async_op=True)
    torch.zeros_like(x), x.new_ones(len(x)), x.t()[0], x.detach().chunk(2), x.contiguous(), x.float()
    work.wait()


@torch.inference_mode()
def clean_shapes_and_views_in_inference_mode():
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    ones().double().type_as(x).double().to(x)
    ones(2, 4).t().reshape_as(x)
    torch.result_type(x.type_as(x), x[:0])
    torch.broadcast_tensors(x, torch.atleast_2d(x))
    work.wait()


def clean_chain_on_one_group():
    x, shard = ones(), ones(4)
    dist.all_reduce(x, async_op=True)
    dist.reduce_scatter(shard, list(x.chunk(2)), async_op=True)
    dist.all_gather(list(x.chunk(2)), shard, async_op=True).wait()
    assert x.tolist() == [4] * 8
    shard.zero_()


def clean_is_completed():
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    assert x.tolist() == [2] * 8


def clean_batch():
    x, y = ones(), ones()
    for _ in range(3):
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, x, PEER), dist.P2POp(dist.irecv, y, PEER)]
        ):
            work.wait()
        x += y


def clean_futures():
    x, y = ones(), ones()
    halved = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0].div_(2))
    other = dist.all_reduce(y, group=OTHER, async_op=True).get_future()
    torch.futures.collect_all([halved, other]).wait()
    assert (x + y).tolist() == [3] * 8


def clean_future_set_by_a_callback():
    x, mine = ones(), torch.futures.Future()
    dist.all_reduce(x, async_op=True).get_future().add_done_callback(lambda _: mine.set_result(x.div_(2)))
    assert mine.wait().tolist() == [1] * 8


def clean_functional_collective():
    x = ones()
    total = functional.all_reduce(x, "sum", dist.group.WORLD)
    x.zero_()
    assert (total + 1).tolist() == [3] * 8


def clean_new_memory_at_an_old_address():
    for _ in range(4):
        work = dist.all_gather([ones(), ones()], ones(), async_op=True)
        ones().zero_()
        work.wait()


def clean_wait_stream():
    x, side = ones(), streams.Stream()
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        dist.all_reduce(x)
        x.div_(2)
    streams.current_stream().wait_stream(side)
    assert x.tolist() == [1] * 8


def clean_event():
    x, event = ones(), streams.Event()
    work = dist.all_reduce(x, async_op=True)
    with streams.stream(streams.Stream()):
        work.wait()
        event.record()
    event.wait()
    assert x.tolist() == [2] * 8


def clean_host_has_waited():
    x, side = ones(), streams.Stream()
    x.sum().item()
    with streams.stream(side):
        x.mul_(2)
    side.synchronize()
    x.add_(1)
    streams.synchronize()
    with streams.stream(side):
        assert x.tolist() == [3] * 8


def clean_batch_from_the_host():
    if DEVICE == "cuda":
        side, batch = streams.Stream(), torch.ones(8) * 2
        with streams.stream(side):
            x = batch.to(DEVICE, non_blocking=True)
        streams.current_stream().wait_stream(side)
        moved = torch.ones(8).to(DEVICE)
        with streams.stream(side):
            x + moved
        side.synchronize()


def clean_intended():
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    x.sum()  # race: intended
    work.wait()


def racy_never_waited_for():
    """It comes last, since a later `torch.cuda.synchronize` would wait for the call."""
    x = ones()
    dist.all_reduce(x, group=dist.new_group(), async_op=True)  # first, unawaited
    let_calls_end()
    x.sum()  # second


for name, case in list(globals().items()):
    if name.startswith(("racy_", "clean_")):
        case()
