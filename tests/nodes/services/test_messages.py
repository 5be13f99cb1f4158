import asyncio

import numpy as np
import pytest

from tests.support import HOSTILE, returned, run


def test_order_holds_per_pair_and_tag_when_frames_are_sprayed_and_lost():
    async def main(xpu):
        sizes = [30_000, 1, 0, 2000, 1] * 4
        if xpu.rank == 0:
            await asyncio.gather(*(xpu.send(1, np.full(n, i), tag=i % 2) for i, n in enumerate(sizes)))
            return None
        for tag in (1, 0):
            for i in range(tag, len(sizes), 2):
                np.testing.assert_array_equal(await xpu.recv(0, tag), np.full(sizes[i], i))
        return "all in order"

    assert returned(run(main, 2, set={**HOSTILE, "shape.planes": 3}))[1] == "all in order"


@pytest.mark.parametrize("timeout_ns", [100, *range(850, 860), 2000])
def test_a_recv_that_times_out_loses_no_message(timeout_ns):
    async def main(xpu):
        if xpu.rank == 0:
            return await xpu.send(1, 7)
        try:
            return await asyncio.wait_for(xpu.recv(0), timeout_ns * 1e-9)
        except TimeoutError:
            return await xpu.recv(0)

    assert returned(run(main, 2))[1] == 7


def test_a_recv_cancelled_in_the_instant_that_its_message_comes_loses_nothing():
    async def main(xpu):
        await xpu.send(0, 7)
        receiving = asyncio.create_task(xpu.recv(0))
        await asyncio.sleep(0)
        receiving.cancel()
        await asyncio.wait([receiving])
        return await xpu.recv(0) if receiving.cancelled() else receiving.result()

    assert returned(run(main, 1)) == [7]


@pytest.mark.parametrize("ranks", [1, 2, 5, 8])
def test_nobody_leaves_a_barrier_before_the_last_has_come(ranks):
    async def main(xpu):
        await xpu.compute(f"{xpu.rank * 100}us")
        await xpu.barrier()
        return xpu.now

    assert min(returned(run(main, ranks, set=HOSTILE))) >= (ranks - 1) * 100e-6


def test_a_collective_that_one_rank_stops_waiting_for_still_serves_the_others():
    async def main(xpu):
        await xpu.compute(f"{xpu.rank * 10}us")
        try:
            first = await asyncio.wait_for(xpu.allreduce([1], algo="ring"), 1 if xpu.rank else 1e-6)
        except TimeoutError:
            first = [None]
        return first[0], (await xpu.allreduce([10]))[0]

    assert returned(run(main, 3)) == [(None, 30), (3, 30), (3, 30)]
