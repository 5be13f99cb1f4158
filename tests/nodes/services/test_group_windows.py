"""A group's address: a push reaches every member, and a pull returns their reduction."""

import asyncio

import numpy as np
import pytest

from fabriclab import AccessError, ConfigError, PeerUnreachable
from tests.nodes.collectives.reference import FABRICS, OPS, REDUCIBLE, assert_same, operands, reduced
from tests.support import HOSTILE, returned

WIRINGS = FABRICS | {"no engine": {"switch.reduce_slots": 0}}
every_wiring = pytest.mark.parametrize("wiring", WIRINGS)


@every_wiring
def test_a_push_reaches_every_member_before_its_signal(fabric, wiring):
    rows = np.random.default_rng(0).integers(1, 99, (4, 17_000), np.int32)

    async def main(xpu):
        memory, count = np.zeros_like(rows), np.zeros(1, np.int32)
        window, flags = await xpu.group_window(memory), await xpu.window(count)
        pushed = asyncio.ensure_future(window.push_all(xpu.rank * 17_000, rows[xpu.rank], (flags, 0, 1)))
        await flags.wait_until(0, ">=", 4)
        whole = np.array_equal(memory, rows)
        await pushed
        await window.free()
        return whole, int(count[0])

    assert returned(fabric.run("plain", main, ranks=4, set=WIRINGS[wiring] | HOSTILE)) == [(True, 4)] * 4


@every_wiring
def test_a_pull_gives_the_reduction_in_every_dtype(fabric, wiring):
    rng = np.random.default_rng(0)
    cases = [
        (operands(rng, (4, 1200), dtype, op, True), op) for dtype, op in zip(REDUCIBLE, OPS * 2, strict=False)
    ]

    async def main(xpu):
        windows = [(await xpu.group_window(xs[xpu.rank]), op) for xs, op in cases]
        return [await window.pull_reduced(7, [1100, 0, 1, 3][xpu.rank], op) for window, op in windows]

    result = fabric.run("plain", main, ranks=4, set=WIRINGS[wiring] | HOSTILE)
    for got, count in zip(returned(result), [1100, 0, 1, 3], strict=True):
        assert_same(got, [reduced(list(xs), op)[7 : 7 + count] for xs, op in cases], bits=False)


@pytest.mark.slow
@every_wiring
def test_neither_passes_an_earlier_store(fabric, wiring):
    async def main(xpu):
        window, sums = await xpu.group_window(np.zeros(4, np.int64)), []
        for value in range(1, 6):
            for peer in range(4):
                await window.store(peer, xpu.rank, value)
            sums += (await window.pull_reduced(xpu.rank, 1)).tolist()
            for peer in range(4):
                await window.store(peer, xpu.rank, 99)
            await window.push_all(xpu.rank, [-value])
            sums += (await window.pull_reduced(xpu.rank, 1)).tolist()
        return sums

    wanted = [sign * 4 * value for value in range(1, 6) for sign in (1, -1)]
    assert returned(fabric.run("plain", main, ranks=4, set=WIRINGS[wiring] | HOSTILE)) == [wanted] * 4


def test_a_push_crosses_its_senders_cable_once(fabric):
    async def main(xpu):
        window = await xpu.group_window(np.zeros(2**18, np.uint8))
        if xpu.rank == 0:
            await window.push_all(0, np.ones(2**18, np.uint8))

    assert fabric.run("plain", main).counters.wire_bytes / 2**18 == pytest.approx(1 + 8, rel=0.06)


@pytest.mark.parametrize("wiring", [*FABRICS, "no engine"])
def test_free_waits_for_a_push_and_a_pull_under_way(fabric, wiring):
    async def main(xpu):
        memory = np.ones(10_000, np.int32)
        window = await xpu.group_window(memory)
        work = window.pull_reduced(0, 5000) if xpu.rank else window.push_all(5000, [2] * 5000)
        task = asyncio.ensure_future(work)
        await asyncio.sleep(0)
        await window.free()
        total = int(memory.sum())
        memory[:] = 0
        got = await task
        return total, got is None or set(got.tolist()) == {4}

    result = fabric.run("plain", main, ranks=4, set=WIRINGS[wiring] | HOSTILE)
    assert returned(result) == [(15_000, True)] * 4


def test_free_waits_for_a_push_that_is_behind_a_store(fabric):
    async def main(xpu):
        memory = np.zeros(2**17, np.int32)
        window = await xpu.group_window(memory)
        if xpu.rank == 0:
            await window.store(1, 0, 1)
            task = asyncio.ensure_future(window.push_all(0, np.ones(2**17, np.int32)))
            await asyncio.sleep(0)
        await window.free()
        whole = memory.all()
        if xpu.rank == 0:
            await task
        return whole

    assert returned(fabric.run("plain", main, ranks=2)) == [True] * 2


@pytest.mark.parametrize("wiring", ["one switch", "no engine"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda window: window.push_all(3, [1, 1]), AccessError, "outside"),
        (lambda window: window.push_all(0, [1], (window, 4, 1)), AccessError, "outside"),
        (lambda window: window.pull_reduced(3, 2), AccessError, "outside"),
        (lambda window: window.pull_reduced(0, 1, "xor"), ConfigError, "not a reduction"),
    ],
)
def test_a_bad_access_changes_nothing(fabric, wiring, call, error, message):
    async def main(xpu):
        memory = np.zeros(4)
        window = await xpu.group_window(memory)
        with pytest.raises(error, match=message):
            await call(window)
        await window.free()
        with pytest.raises(AccessError, match="freed"):
            await window.pull_reduced(0, 1)
        return memory.any()

    assert returned(fabric.run("plain", main, ranks=2, set=WIRINGS[wiring])) == [False] * 2


@pytest.mark.parametrize("wiring", ["one switch", "leaf-spine", "no engine"])
@pytest.mark.parametrize("way", ["push", "pull"])
def test_a_member_that_is_cut_off_is_named(fabric, wiring, way):
    async def main(xpu):
        window = await xpu.group_window(np.zeros(4))
        await xpu.compute("50us")
        if xpu.rank:
            return None
        with pytest.raises(PeerUnreachable) as caught:
            await (window.push_all(0, [1]) if way == "push" else window.pull_reduced(0, 4))
        return caught.value.ranks

    result = fabric.run("plain", main, ranks=4, set=WIRINGS[wiring], faults=["down=nic3-*,at=40us"])
    assert returned(result)[0] == [3]
