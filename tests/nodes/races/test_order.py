"""The rule of docs/races.md. Each program is run as it should be, and with `bug` set."""

import asyncio
import contextlib

import numpy as np
import pytest

import fabriclab
from tests.nodes.races.support import checked, marked_lines, other_errors, racing_lines, windows

PROGRAMS = []


def program(main):
    PROGRAMS.append(main)
    return main


@program
async def a_barrier_completes_nothing(xpu):
    data, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        win.push(1, [(0, [1, 2])])  # races
        await xpu.compute("1ms")
        if not xpu.params["bug"]:
            await win.flush()
    await xpu.barrier()
    return int(data.sum())  # races


@program
async def a_message_passes_on_only_what_is_complete(xpu):
    data, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        handle = win.push(2, [(0, [1, 2])], ack="implicit" if xpu.params["bug"] else "explicit")  # races
        await handle
        await xpu.send(1, 0)
    elif xpu.rank == 1:
        await xpu.send(2, await xpu.recv(0))
    else:
        await xpu.recv(1)
        data[1] += 1  # races


@program
async def only_a_large_send_waits_for_its_receiver(xpu):
    data, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        await xpu.send(1, np.zeros(2**16 if xpu.params["bug"] else 2**16 + 1, np.uint8))
        await win.get(1, 0, 2)  # races
    elif xpu.rank == 1:
        data[:] = 1  # races
        await xpu.recv(0)


@program
async def a_collective_passes_on_only_what_came_before_its_start(xpu):
    data, win, *_ = await windows(xpu)
    data[:4] = 1
    barrier = asyncio.ensure_future(xpu.barrier())
    await asyncio.sleep(0)
    data[4:] = 2  # races
    await barrier
    await win.get((xpu.rank + 1) % 3, 0, 8 if xpu.params["bug"] else 4)  # races


@program
async def a_group_orders_only_its_members(xpu):
    data, win, *_ = await windows(xpu)
    pair = await xpu.split(xpu.rank == 2)
    data[:] = 1  # races
    await pair.barrier()
    if xpu.rank == 0:
        await win.get(2 if xpu.params["bug"] else 1, 0, 8)  # races


@program
async def a_flag_covers_posted_accesses_to_its_own_rank(xpu):
    _, win, _, flags = await windows(xpu)
    target = 2 if xpu.params["bug"] else 1
    if xpu.rank == 0:
        await win.store(target, 0, 1)  # races
        await flags.store(1, 0, 1)
    elif xpu.rank == 1:
        await flags.wait_until(0, "==", 1)
        await win.get(target, 0, 8)  # races


@program
async def a_store_passes_a_put(xpu):
    data, win, _, flags = await windows(xpu)
    if xpu.rank == 0:
        win.push(1, [(0, [1, 2])], ack="explicit" if xpu.params["bug"] else "implicit")  # races
        await flags.store(1, 0, 1)
    elif xpu.rank == 1:
        await flags.wait_until(0, "==", 1)
        data.copy()  # races


@program
async def a_flag_in_a_batch_says_nothing_of_the_rest(xpu):
    data, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        flag = [(7, 1)]
        await win.push(1, [(0, [1, 2]), *(flag if xpu.params["bug"] else [])])  # races
        await win.push(1, [] if xpu.params["bug"] else flag)
    elif xpu.rank == 1:
        await win.wait_until(7, "==", 1)
        data[:2].tolist()  # races


@program
async def each_tensor_of_a_stream_has_its_own_signal(xpu):
    data, win, _, flags = await windows(xpu)
    if xpu.rank == 0:
        win.push_stream(1, [(0, [1, 2]), (2, [3, 4])], signal=(flags, 0, 1))  # races
    elif xpu.rank == 1:
        await flags.wait_until(1, "==", 1)
        data[0 if xpu.params["bug"] else 2]  # races


@program
async def a_pull_is_in_flight_until_it_is_done(xpu):
    _, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        handle = win.pull(1, [(0, 4)])  # races
        await xpu.compute("1ms")
        assert xpu.params["bug"] or handle.done()
        await win.put(1, 3, [1, 2])  # races


@program
async def a_timeout_completes_nothing(xpu):
    data, win, *_ = await windows(xpu)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(win.put(xpu.rank, 0, [1, 2]), 1e-9 if xpu.params["bug"] else 1)  # races
    await xpu.compute("1ms")
    data.max()  # races


@program
async def two_senders_on_one_counter_with_a_late_verdict(xpu):
    data, win, _, flags = await windows(xpu)
    if xpu.rank == 0:
        await flags.wait_until(0, ">=", 1)
        data[1]  # races
        await xpu.send(2, 0)
        return
    if xpu.rank == 2:
        await (xpu.compute("1ms") if xpu.params["bug"] else xpu.recv(0))
    await win.put(0, xpu.rank, 5, signal=(flags, 0, 1))  # races


@program
async def an_exchange_needs_a_counter_for_each_half(xpu):
    data, win, _, flags = await windows(xpu, 12)
    for step in range(4):
        lap, half = divmod(step, 2)
        counter, goal = (0, step + 1) if xpu.params["bug"] else (half, lap + 1)
        for peer in range(3):
            win.push(peer, [(6 * half + 2 * xpu.rank, [step, step])], signal=(flags, counter, 1))  # races
        await flags.wait_until(counter, ">=", 3 * goal)
        data[6 * half : 6 * half + 6].sum()  # races


@program
async def a_barrier_on_one_counter_orders_what_was_complete(xpu):
    data, win, _, flags = await windows(xpu)
    for step in range(6):
        if step % 2:
            data.sum()  # races
        else:
            await win.put((xpu.rank + 1) % 3, 0, [step, step])  # races
        for peer in range(3):
            win.push(peer, [], signal=(flags, 0, 1))
        await flags.wait_until(0, ">=", 3 * step + (2 if xpu.params["bug"] else 3))


@program
async def a_counter_counts_down(xpu):
    data, win, flag, flags = await windows(xpu)
    flag[0] = 2
    await xpu.barrier()
    if xpu.rank:
        await win.put(0, 2 * xpu.rank, [1, 2], signal=(flags, 0, -1))  # races
    else:
        await flags.wait_until(0, "<", 2 if xpu.params["bug"] else 1)
        data[2:4].sum()  # races


@program
async def a_semaphore_is_taken_by_subtracting(xpu):
    data, win, _, flags = await windows(xpu)
    for item in range(4):
        if xpu.rank == 0:
            await win.put(1, 2 * item, [1, 2], signal=(flags, 0, 1))  # races
        elif xpu.rank == 1:
            await flags.wait_until(0, ">", 0)
            data[2 * item]  # races
            await flags.fetch_add(1, 0, 0 if xpu.params["bug"] else -1)


@program
async def a_reset_must_come_before_the_next_signal(xpu):
    *_, flag, flags = await windows(xpu)
    if xpu.rank == 0 and xpu.params["bug"]:
        await xpu.barrier()
    flag[0] = 0  # races
    if xpu.rank or not xpu.params["bug"]:
        await xpu.barrier()
    if xpu.rank == 1:
        await xpu.compute("1ms")
        await flags.fetch_add(0, 0, 1)  # races


@program
async def a_spin_lock_needs_a_flush_for_another_rank(xpu):
    _, win, _, lock = await windows(xpu)
    for _ in range(2):
        while await lock.compare_swap(0, 0, 0, 1):
            pass
        await win.store(1, 0, await win.load(1, 0) + 1)  # races
        if not xpu.params["bug"]:
            await win.flush()
        await lock.store(0, 0, 0)


@program
async def a_lock_is_released_by_a_put(xpu):
    _, win, _, lock = await windows(xpu)
    for _ in range(2):
        while await lock.compare_swap(0, 0, 0, 1) and not xpu.params["bug"]:
            pass
        await win.put(1, 0, await win.get(1, 0, 2) + 1)  # races
        await (lock.compare_swap(0, 0, 1, 0) if xpu.params["bug"] else lock.put(0, 0, 0))


@program
async def a_flag_is_polled_in_many_ways(xpu):
    data, win, flag, flags = await windows(xpu)

    async def is_set():
        value = await flags.load(1, 0)
        return value == 1

    if xpu.rank == 0:
        await win.put(1, 0, [1, 2])
        await flags.put(1, 0, [1, 1] if xpu.params["bug"] else 1)  # races
        return
    if xpu.rank == 2:
        while not xpu.params["bug"] and not await is_set():
            pass
        await win.get(1, 2 if xpu.params["bug"] else 0, 2)
        return
    while True:
        seen = flag[0]  # races
        if seen:
            break
        await xpu.compute("1us")
    assert xpu.params["bug"] or data[1] == 2


@program
async def a_flag_publishes_only_what_came_before_it(xpu):
    data, win, flag, flags = await windows(xpu)
    if xpu.rank == 0:
        data[:4] = 1
        flag[0] = 1
        data[4:] = 2  # races
    else:
        while (await flags.get(0, 0, 1))[0] == 0:
            pass
        await win.get(0, 0, 8 if xpu.params["bug"] else 4)  # races


@program
async def tickets_hand_out_slots(xpu):
    _, win, _, tickets = await windows(xpu)
    slot = await tickets.fetch_add(0, 0, 1)
    await win.put(0, 2 * slot, [1] * (3 if xpu.params["bug"] else 2))  # races


@program
async def windows_overlap(xpu):
    data, win, *_ = await windows(xpu)
    tail = await xpu.window(data[4:].view(np.uint8))
    if xpu.rank == 0:
        await win.put(2, 3, [1, 2])  # races
    elif xpu.rank == 1:
        await tail.get(2, 7 if xpu.params["bug"] else 8, 4)  # races


@program
async def free_completes_everything(xpu):
    data, win, _, flags = await windows(xpu)
    await win.store((xpu.rank + 1) % 3, 0, 1)  # races
    await (xpu.barrier() if xpu.params["bug"] else flags.free())
    return data  # races


@program
async def a_signal_to_all_speaks_only_for_its_own_rank(xpu):
    data = np.zeros(8, np.float32)
    win = await xpu.group_window(data)
    flags = await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await win.push_all(0, np.ones(8), signal=(flags, 0, 1))  # races
    await flags.wait_until(0, "==", 1)
    data.sum()
    if not xpu.params["bug"]:
        await xpu.barrier()
    await win.pull_reduced(0, 8)  # races


@program
async def calls_read_their_arguments(xpu):
    data, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        await win.put(1, 4, [1, 2])  # races
    part = data[: 5 if xpu.params["bug"] else 4]
    await xpu.allreduce(part)  # races


@program
async def an_operand_is_read_after_the_wait_beside_it(xpu):
    data, win, *_ = await windows(xpu)
    if xpu.rank == 0:
        await win.put(1, 0, [1, 2])  # races
        await xpu.send(1, 1)
    elif xpu.rank == 1:
        (data.copy() if xpu.params["bug"] else data) + await xpu.recv(0)  # races


@pytest.mark.parametrize("main", PROGRAMS, ids=lambda main: main.__name__)
def test_a_program_is_clean_until_its_bug_is_planted(main):
    topology = "upn512" if "to_all" in main.__name__ else "plain"
    clean = checked(main, topology=topology, params={"bug": False})
    assert (clean.races, clean.warnings, other_errors(clean)) == ([], [], [])
    racy = checked(main, topology=topology, params={"bug": True})
    assert (racing_lines(racy), other_errors(racy)) == (marked_lines(main), [])
    assert not racy.ok


@pytest.mark.slow
@pytest.mark.parametrize("main", PROGRAMS, ids=lambda main: main.__name__)
def test_no_schedule_and_no_loss_raises_a_false_alarm(main):
    for options in ({"schedule": "hostile", "seed": 1}, {"set": {"links.loss": "10%"}}):
        result = checked(main, params={"bug": False}, **options)
        assert result.races == []


def test_a_shrink_orders_survivors_and_spares_and_the_dead_race_with_nobody():
    async def main(xpu):
        data = np.zeros(8, np.int64)
        if not xpu.joined:
            win = await xpu.window(data)
            if xpu.rank == 2:
                win.push(0, [(0, [1, 2])])
            if xpu.rank == 1:
                await win.put(0, 4, [1, 2])
            await xpu.compute("200us")
            await xpu.shrink(replace=True)
        data.sum()
        await xpu.barrier()

    result = checked(main, spares=1, faults="kill=xpu2,at=100us")
    assert result.ok
    assert result.races == []


def test_the_error_of_a_refused_access_is_no_race():
    async def main(xpu):
        data, win, *_ = await windows(xpu)
        data[:] = 1
        with pytest.raises(fabriclab.AccessError):
            await win.get(0, 4, 8)

    assert checked(main).ok
