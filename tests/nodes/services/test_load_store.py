"""Loads and stores: their order, their packing and their speed."""

import asyncio

import numpy as np
import pytest

from fabriclab import AccessError, PeerUnreachable
from tests.nodes.collectives.reference import BF16, FP8
from tests.support import HOSTILE, LEAF_SPINE, returned

SPRAYED = HOSTILE | {"shape.planes": 3, "links.jitter": "300ns"}


async def stores_then_a_flag(xpu):
    """The reader says which values it could see when each flag arrived."""
    memory = np.zeros(41, np.int64)
    window = await xpu.window(memory)
    if xpu.rank == 0:
        for value in range(1, 41):
            await window.store(1, value, value)
            await xpu.compute("20ns")
            await window.store(1, 0, value)
        await window.flush()
        await xpu.barrier()
        return None
    barrier, seen = asyncio.ensure_future(xpu.barrier()), []
    while not barrier.done():
        seen.append(memory.copy())
        await xpu.compute("100ns")
    in_order = all((each[: each[0] + 1][1:] == np.arange(1, each[0] + 1)).all() for each in seen)
    return in_order and all(np.diff([each[0] for each in seen]) >= 0) and memory[0] == 40


@pytest.mark.fabric(seeds=4)
def test_stores_act_in_order_when_frames_are_sprayed_and_lost(fabric):
    result = fabric.run("plain", stores_then_a_flag, ranks=2, set=SPRAYED)
    assert returned(result)[1] and result.counters.retransmitted and result.counters.reordered


@pytest.mark.fabric(seeds=3)
def test_no_later_access_passes_a_store(fabric):
    async def main(xpu):
        window, peer, seen = await xpu.window(np.zeros(1, np.int64)), (xpu.rank + 3) % xpu.size, []

        async def got():
            return (await window.get(peer, 0, 1))[0]

        async def overwritten():
            await window.put(peer, 0, [-1])
            await window.flush()
            return await window.load(peer, 0)

        reads = [lambda: window.load(peer, 0), got, lambda: window.fetch_add(peer, 0, 7), overwritten]
        for value, read in enumerate(reads * 4):
            await window.store(peer, 0, value)
            seen.append(await read())
        return seen

    wanted = [-1 if value % 4 == 3 else value for value in range(16)]
    assert returned(fabric.run("plain", main, ranks=4, set=HOSTILE | LEAF_SPINE)) == [wanted] * 4


@pytest.mark.fabric(seeds=3)
def test_after_a_flush_everything_is_in_every_peers_memory(fabric):
    async def main(xpu):
        memory = np.zeros((xpu.size, 3000), np.int32)
        window, row = await xpu.window(memory), xpu.rank * 3000
        for peer in range(xpu.size):
            await window.store(peer, row, 1)
            window.push(peer, [(row + 1, np.ones(1499, int))])
            window.push(peer, [(row + 1500, np.ones(1500, int))], ack="implicit")
        await window.flush()
        await xpu.barrier()
        return int(memory.sum())

    assert returned(fabric.run("plain", main, ranks=3, set=SPRAYED)) == [9000] * 3


def test_a_store_takes_no_time_and_a_flush_waits_out_an_outage(fabric):
    async def main(xpu):
        window = await xpu.window(np.zeros(1))
        await asyncio.sleep(20e-6 - xpu.now)
        await window.store(1, 0, 1)
        stored = xpu.now
        await window.flush()
        flushed = xpu.now
        await window.flush()
        return stored, flushed, xpu.now

    result = fabric.run("plain", main, ranks=2, faults=["flap=nic1-sw0,at=10us,duration=90us"])
    stored, flushed, again = returned(result)[0]
    assert stored == pytest.approx(20e-6) and 100e-6 < flushed == again


def test_a_flush_tells_of_a_store_that_never_arrives(fabric):
    async def main(xpu):
        window = await xpu.window(np.zeros(1))
        await xpu.compute("20us")
        await window.store(1, 0, 1)
        await window.flush()

    with pytest.raises(PeerUnreachable, match="rank 1"):
        fabric.run("plain", main, ranks=2, faults=["down=nic1-sw0,at=10us"])


def frames_for_stores(fabric, count, gap):
    async def main(xpu):
        memory = np.zeros(count, np.int64)
        window = await xpu.window(memory)
        for index in range(count * xpu.rank):
            await window.store(0, index, index)
            await xpu.compute(gap)
        await window.free()
        return memory

    result = fabric.run("plain", main, ranks=2)
    np.testing.assert_array_equal(returned(result)[0], np.arange(count))
    return result.counters.frame_hops / 2


def test_stores_share_frames_only_when_they_queue(fabric):
    assert frames_for_stores(fabric, 400, 0) < 400 / 8
    assert frames_for_stores(fabric, 400, "1us") >= 400


def test_loads_in_flight_share_frames_and_each_gets_its_own_answer(fabric):
    async def main(xpu):
        window = await xpu.window(np.arange(300) ** 2)
        return await asyncio.gather(*(window.load(0, index) for index in range(300 * xpu.rank)))

    result = fabric.run("plain", main, ranks=2, set=HOSTILE)
    assert returned(result)[1] == [index**2 for index in range(300)]
    assert result.counters.frame_hops < 300


def test_a_flood_of_stores_is_held_back(fabric):
    async def main(xpu):
        memory = np.zeros(1, np.int64)
        window, start = await xpu.window(memory), xpu.now
        for value in range(5000 * xpu.rank):
            await window.store(0, 0, value)
        waited = xpu.now > start
        await window.free()
        return waited, int(memory[0])

    assert returned(fabric.run("plain", main, ranks=2)) == [(False, 4999), (True, 0)]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint64", 2**64 - 1), ("bool", True), (BF16, -1.5), (FP8, 448), ("complex128", 1 - 2j), (">i4", -2)],
)
@pytest.mark.parametrize("peer", [0, 1])
def test_an_element_comes_back_as_it_was_stored(fabric, dtype, value, peer):
    async def main(xpu):
        window = await xpu.window(np.zeros((2, 2), dtype))
        await window.store(peer, xpu.rank + 2, value)
        return await window.load(peer, xpu.rank + 2), await window.load(peer, 1)

    assert returned(fabric.run("plain", main, ranks=2)) == [(value, 0)] * 2


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (lambda window: window.store(0, 4, 1), "element 4 is outside rank 0's window of 4"),
        (lambda window: window.load(1, 2), "element 2 is outside rank 1's window of 2"),
        (lambda window: window.store(1, 0, 1), "read-only"),
        (lambda window: window.store(0, -1, 1), "an index"),
        (lambda window: window.load(2, 0), "there is no rank 2"),
        (lambda window: window.store(0, 0, [1, 2]), "one value"),
        (lambda window: window.store(0, 0, 1.5), "cannot hold"),
    ],
)
def test_a_bad_access_is_refused_at_once_and_changes_nothing(fabric, access, message):
    async def main(xpu):
        memory = np.zeros(4 - 2 * xpu.rank, np.int32)
        memory.flags.writeable = xpu.rank == 0
        window = await xpu.window(memory)
        with pytest.raises(AccessError, match=message):
            await access(window)
        await window.free()
        return memory.any()

    assert returned(fabric.run("plain", main, ranks=2)) == [False] * 2


async def round_trips(xpu):
    window = await xpu.window(np.zeros(1))
    if xpu.rank:
        return await xpu.send(0, await xpu.recv(0))

    async def send_and_reply():
        xpu.start_send(1, np.zeros(1))
        await xpu.recv(1)

    times = []
    for trip in (window.load(1, 0), window.get(1, 0, 1), send_and_reply()):
        await xpu.compute("10us")
        start = xpu.now
        await trip
        times.append(round((xpu.now - start) * 1e9, 3))
    return times


@pytest.mark.parametrize("wiring", [{}, LEAF_SPINE | {"shape.xpus_per_leaf": 1}])
def test_a_load_is_quicker_than_a_get_which_is_no_slower_than_a_send_and_its_reply(fabric, wiring):
    load, get, messages = returned(fabric.run("plain", round_trips, ranks=2, set=wiring))[0]
    assert load < get <= messages
