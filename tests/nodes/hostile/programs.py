"""Programs that assume an order which nothing guarantees. Each fails an assertion where it does not hold."""

import asyncio

import numpy as np


async def _windows(xpu):
    data, flag = np.zeros(16, np.int64), np.zeros(2, np.int64)
    return data, await xpu.group_window(data), await xpu.window(flag)


def _ordered(write, read=None):
    """Rank 0 writes, and rank 1 takes its flag to mean that the data has come."""

    async def main(xpu):
        data, win, flags = await _windows(xpu)
        if xpu.rank == 0:
            await write(xpu, win, flags, np.ones(16, np.int64))
        elif xpu.rank == 1:
            await (read(xpu, win, flags) if read else flags.wait_until(0, "!=", 0))
            assert data.all()
        elif read is _after_a_third_rank:
            await flags.wait_until(0, "!=", 0)
            await flags.store(1, 0, 1)

    return main


async def _two_puts(xpu, win, flags, x):
    await asyncio.gather(win.put(1, 0, x), flags.put(1, 0, 1))


async def _one_counter(xpu, win, flags, x):
    await asyncio.gather(*(win.put(1, at, x[at:], signal=(flags, 0, 1)) for at in (0, 8)))


async def _one_put(xpu, win, flags, x):
    await win.put(1, 0, x)


async def _push_all(xpu, win, flags, x):
    await win.push_all(0, x)


async def _last_element(xpu, win, flags):
    await win.wait_until(15, "==", 1)


async def _put_then_store(xpu, win, flags, x):
    win.push(1, [(0, x)])
    await xpu.compute("1us")
    await flags.store(1, 0, 1)


async def _posted_then_elsewhere(xpu, win, flags, x):
    await win.push(1, [(0, x)], ack="implicit")
    await flags.store(2, 0, 1)


async def _after_a_third_rank(xpu, win, flags):
    await flags.wait_until(0, "!=", 0)


async def _posted_then_message(xpu, win, flags, x):
    await win.push(1, [(0, x)], ack="implicit")
    await xpu.send(1, x)


async def _message(xpu, win, flags):
    await xpu.recv(0)


async def _a_while(xpu, win, flags):
    await xpu.compute("20us")


async def barrier_completes_a_store(xpu):
    data, win, _ = await _windows(xpu)
    await win.store((xpu.rank + 1) % xpu.size, 0, 1)
    await xpu.barrier()
    assert data[0]


async def read_follows_a_store_at_once(xpu):
    data, win, flags = await _windows(xpu)
    if xpu.rank == 0:
        await flags.store(1, 0, 1)
        assert not data.any()
    elif xpu.rank == 1:
        await flags.wait_until(0, "==", 1)
        await win.store(0, 0, 1)


async def store_stays_behind_a_get(xpu):
    _, win, _ = await _windows(xpu)
    read = win.pull((xpu.rank + 1) % xpu.size, [(0, 1)])
    await xpu.compute("5us")
    await win.store((xpu.rank + 1) % xpu.size, 0, 1)
    assert not (await read)[0].any()


async def replies_keep_their_order(xpu):
    _, win, _ = await _windows(xpu)
    first = win.pull(1, [(0, 1)])
    await win.get(1, 1, 1)
    assert first.done()


async def members_are_read_together(xpu):
    data, win, _ = await _windows(xpu)
    await xpu.barrier()
    reading = asyncio.create_task(win.pull_reduced(0, 1))
    await xpu.compute("20us")
    data[0] = 1
    assert not (await reading).any()


async def the_first_sent_is_the_first_received(xpu):
    if xpu.rank == 0:
        assert [(await xpu.recv_any())[0] for _ in range(2)] == [1, 2]
    elif xpu.rank == 1:
        await xpu.send(0, np.ones(1))
        await xpu.send(2, np.ones(1))
    else:
        await xpu.send(0, await xpu.recv(1))


async def ranks_leave_a_collective_together(xpu):
    data, win, _ = await _windows(xpu)
    await xpu.allreduce(np.ones(4), algo="switch")
    assert not data.any()
    await win.put((xpu.rank + 1) % xpu.size, 0, 1)


ASSUMPTIONS = {
    "puts keep their order": _ordered(_two_puts),
    "a counter tells which put has landed": _ordered(_one_counter),
    "the last element lands last": _ordered(_one_put, _last_element),
    "the same at a group's address": _ordered(_push_all, _last_element),
    "a store stays behind a put": _ordered(_put_then_store),
    "peers are in order": _ordered(_posted_then_elsewhere, _after_a_third_rank),
    "a message stays behind a posted push": _ordered(_posted_then_message, _message),
    "a put takes little time": _ordered(_one_put, _a_while),
    "a barrier completes a store": barrier_completes_a_store,
    "a read follows a store at once": read_follows_a_store_at_once,
    "a store stays behind a get": store_stays_behind_a_get,
    "replies keep their order": replies_keep_their_order,
    "members are read together": members_are_read_together,
    "the first sent is the first received": the_first_sent_is_the_first_received,
    "ranks leave a collective together": ranks_leave_a_collective_together,
}
