"""The loop leans on parts of asyncio that may change, so these also run on the newest Python."""

import asyncio
import contextvars
import sys
import threading

import numpy as np
import pytest

import fabriclab
from tests.support import errors, returned, run

CALLS = []


@pytest.mark.parametrize("workers", [0, 1])
def test_asyncio_works_in_virtual_time(workers):
    async def main(xpu):
        times = []
        await asyncio.sleep(1000)
        await asyncio.sleep(1e-12)
        times.append(xpu.now)
        await asyncio.gather(asyncio.sleep(1), asyncio.sleep(2))
        times.append(xpu.now)
        try:
            await asyncio.wait_for(asyncio.sleep(9), 3)
        except TimeoutError:
            times.append(xpu.now)
        async with asyncio.timeout(100), asyncio.TaskGroup() as group:
            for delay in (4, 1):
                group.create_task(asyncio.sleep(delay))
        await asyncio.to_thread(times.append, xpu.now)
        return times, asyncio.get_running_loop().time()

    times, end = returned(run(main, 1, workers=workers))[0]
    assert times[0] == 1000 + 1e-12
    assert [*times[1:], end] == pytest.approx([1002, 1005, 1009, 1009], abs=1e-9)


def test_equal_timers_and_sets_of_tasks_keep_one_order():
    async def main(xpu):
        order = []

        async def note(i, delay):
            try:
                await asyncio.sleep(delay)
            finally:
                order.append(i)

        done, _ = await asyncio.wait([asyncio.create_task(note(i, 1), name=str(i)) for i in range(20)])
        order += [task.get_name() for task in done]
        try:
            async with asyncio.timeout(1), asyncio.TaskGroup() as group:
                for i in range(20):
                    group.create_task(note(i, 5))
        except TimeoutError:
            return order

    orders = returned(run(main, 8))
    assert orders[0][:20] == list(range(20))
    assert len(orders[0]) == 60
    assert orders == [orders[0]] * 8


def test_what_still_runs_when_main_returns_is_cancelled_on_its_own_loop(capsys):
    async def ticks():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            print("generator closed at", asyncio.get_running_loop().time())

    async def background():
        try:
            await asyncio.sleep(50)
        finally:
            print("task cancelled")

    async def main(xpu):
        xpu.kept = asyncio.create_task(background()), ticks()
        await anext(xpu.kept[1])
        await asyncio.sleep(2)

    assert run(main, 1).time_us == 2e6
    assert capsys.readouterr().out == "task cancelled\ngenerator closed at 2.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_each_rank_has_its_own_globals_and_random_numbers(workers):
    async def main(xpu):
        CALLS.append(xpu.rank)
        await xpu.barrier()
        return CALLS, xpu.rng.random()

    first, again, other = (returned(run(main, 3, workers=workers, seed=seed)) for seed in (1, 1, 2))
    assert [calls for calls, _ in first] == [[0], [1], [2]]
    assert first == again
    assert len({draw for _, draw in first + other}) == 6
    assert CALLS == []


def test_exits_and_callbacks_that_raise_are_the_ranks_errors():
    async def leave():
        sys.exit(4)

    async def main(xpu):
        if xpu.rank < 2:
            sys.exit(xpu.rank)
        elif xpu.rank == 2:
            await asyncio.create_task(leave())
        asyncio.get_running_loop().call_soon(int, "x")
        await asyncio.sleep(1)

    assert errors(run(main, 4, check=False)) == [None, "SystemExit", "SystemExit", "ValueError"]


def test_a_task_groups_error_is_unwrapped():
    async def main(xpu):
        async with asyncio.TaskGroup() as group:
            group.create_task(xpu.send(1 - xpu.rank, 1))

    with pytest.raises(fabriclab.PeerUnreachable):
        run(main, 2, faults=["down=nic0-sw0"])


def test_results_keep_their_arrays_and_refuse_what_cannot_travel():
    async def main(xpu):
        value = {"array": np.eye(2, dtype="f2"), 1: (np.float32(0.5), 2**80, np.True_), "b": [b"x", None]}
        return object() if xpu.rank else value

    good, bad = run(main, 2, check=False).ranks
    np.testing.assert_array_equal(good.result.pop("array"), np.eye(2, dtype="f2"), strict=True)
    assert good["result"] == {1: (0.5, 2**80, True), "b": [b"x", None]}
    assert bad.error.type == "TypeError"


def test_a_function_that_cannot_be_a_program_is_refused():
    lock = threading.Lock()

    async def holds_a_lock(xpu):
        return lock.locked()

    def not_async(xpu):
        pass

    for main, complaint in ((holds_a_lock, "cannot be copied"), (not_async, "async def")):
        with pytest.raises(fabriclab.ConfigError, match=complaint):
            run(main)


async def total(xpu):
    await asyncio.sleep(1)
    return (await xpu.allreduce([xpu.rank]))[0]


async def test_run_works_inside_a_running_loop_as_in_a_notebook():
    loop, task, variable = asyncio.get_running_loop(), asyncio.current_task(), contextvars.ContextVar("v")
    variable.set("mine")
    assert returned(run(total)) == [28] * 8
    assert (asyncio.get_running_loop(), asyncio.current_task(), variable.get()) == (loop, task, "mine")


@pytest.mark.slow
async def test_runs_go_on_side_by_side():
    results = await asyncio.gather(*(fabriclab.run_async("plain", total, workers=n) for n in (0, 0, 2, 3)))
    assert {result.digest for result in results} == {run(total).digest}
    assert returned(results[3]) == [28] * 8
