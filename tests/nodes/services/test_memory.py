import asyncio

import ml_dtypes
import numpy as np
import pytest

from fabriclab import AccessError
from tests.support import HOSTILE, LEAF_SPINE, returned, run

SPRAYED = {**HOSTILE, "shape.planes": 2}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 21))])
def test_fetch_add_is_applied_exactly_once(seed):
    async def main(xpu):
        counter = np.zeros(1, np.int64)
        window = await xpu.window(counter)
        olds = [await window.fetch_add(0, 0, 1) for _ in range(200)]
        await xpu.barrier()
        return counter[0], olds

    result = run(main, set=HOSTILE if seed % 2 else {"links.loss": 0.1}, seed=seed)
    assert returned(result)[0][0] == 1600
    assert sorted(old for _, olds in returned(result) for old in olds) == list(range(1600))
    assert result.counters.retransmitted > 500


def test_a_lock_on_compare_swap_excludes():
    async def main(xpu):
        window = await xpu.window(np.zeros(2, np.int32))
        for _ in range(5):
            while await window.compare_swap(0, 0, 0, xpu.rank + 1):
                pass
            await window.put(0, 1, await window.get(0, 1, 1) + 1)
            assert await window.compare_swap(0, 0, xpu.rank + 1, 0) == xpu.rank + 1
        await xpu.barrier()
        return (await window.get(0, 1, 1))[0]

    assert returned(run(main, 4, set=SPRAYED)) == [20] * 4


@pytest.mark.parametrize("fabric", [SPRAYED, HOSTILE | LEAF_SPINE])
def test_a_signal_never_overtakes_its_data(fabric):
    async def main(xpu):
        memory = np.zeros((5, 40_000), np.int32)
        window, flags = await xpu.window(memory), await xpu.window(np.zeros(5, np.uint8))
        data = np.arange(1, 200_001, dtype=np.int32).reshape(5, -1)
        if xpu.rank == 0:
            await asyncio.gather(
                *(window.put(3, i * 40_000, data[i], signal=(flags, i, 2)) for i in range(5))
            )
        for i in range(5 * (xpu.rank == 3)):
            await flags.wait_until(i, ">=", 2)
            np.testing.assert_array_equal(memory[i], data[i])
        return memory.sum()

    assert returned(run(main, 4, set=fabric)) == [0, 0, 0, 200_000 * 200_001 // 2]


def test_a_put_that_returned_is_seen_by_a_third_rank_after_the_owner_has_ended():
    async def main(xpu):
        window = await xpu.window(np.zeros(50_000))
        if xpu.rank == 1:
            await xpu.compute("1ms")
            x = np.arange(49_000.0)
            putting = asyncio.create_task(window.put(0, 1000, x))
            await asyncio.sleep(0)
            x[:] = -1
            await putting
            await xpu.send(2, np.empty(0))
        if xpu.rank == 2:
            await xpu.recv(1)
            return await window.get(0, 999, 49_001)
        return None

    result = run(main, 3, set=SPRAYED)
    assert result.ranks[0].time_us < 1000
    np.testing.assert_array_equal(returned(result)[2], [0, *range(49_000)])


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, bool, ">i2", "c16", "S3", "M8[s]", "i1,f4"]
)
def test_any_fixed_size_type_moves(dtype):
    x = np.arange(12).reshape(3, 4).astype(dtype)

    async def main(xpu):
        window = await xpu.window(np.zeros((4, 4), x.dtype))
        await window.put(1 - xpu.rank, 2, x)
        await xpu.send(1 - xpu.rank, x.T)
        return await xpu.recv(1 - xpu.rank), await window.get(xpu.rank, 2, 12)

    received, fetched = returned(run(main, 2))[0]
    np.testing.assert_array_equal(received, x.T, strict=True)
    np.testing.assert_array_equal(fetched, x.reshape(-1), strict=True)


@pytest.mark.parametrize(
    "access",
    [
        lambda window, _: window.put(1, 8, np.ones(3, np.int32)),
        lambda window, _: window.put(1, 0, np.ones(100_000, np.int32)),
        lambda window, _: window.put(1, -1, 1),
        lambda window, _: window.put(1, 0, 1.5),
        lambda window, _: window.put(1, 0, 2**40),
        lambda window, _: window.put(2, 0, 1),
        lambda window, _: window.put(1, 0, 1, signal=(window, 10, 1)),
        lambda window, _: window.put(1, 10, 1, signal=(window, 0, 1)),
        lambda window, _: window.get(1, 0, 2**60),
        lambda window, _: window.get(1, 0, -1),
        lambda window, _: window.fetch_add(1, 10, 1),
        lambda window, _: window.compare_swap(1, 10, 0, 1),
        lambda window, _: window.wait_until(20, "==", 0),
        lambda _, read_only: read_only.put(1, 0, 1),
        lambda _, read_only: read_only.fetch_add(1, 0, 1),
    ],
)
def test_a_refused_access_changes_nothing(access):
    async def main(xpu):
        memory = np.zeros(10 if xpu.rank else 20, np.int32)
        view = memory[:]
        view.flags.writeable = False
        windows = await xpu.window(memory), await xpu.window(view)
        if xpu.rank == 0:
            with pytest.raises(AccessError):
                await access(*windows)
            assert not (await windows[1].get(1, 0, 10)).any()
        await xpu.barrier()
        return memory.any()

    assert returned(run(main, 2)) == [False, False]


def test_free_waits_for_puts_under_way_and_then_closes_the_window():
    async def main(xpu):
        memory = np.zeros(2**18, np.uint8)
        window = await xpu.window(memory)
        putting = asyncio.create_task(window.put(1 - xpu.rank, 0, np.ones_like(memory)))
        await asyncio.sleep(0)
        await window.free()
        assert putting.done()
        with pytest.raises(AccessError, match="freed"):
            await window.get(0, 0, 1)
        return memory.all()

    assert returned(run(main, 2, set=HOSTILE)) == [True, True]


def test_wait_until_sees_local_writes_and_returns_at_once_if_it_holds():
    async def main(xpu):
        flag = np.zeros(1)
        window = await xpu.window(flag)
        await window.wait_until(0, "<", 1)
        asyncio.get_running_loop().call_later(5e-6, flag.fill, 1)
        await window.wait_until(0, "!=", 0)
        return xpu.now

    assert returned(run(main, 1)) == [5e-6]
