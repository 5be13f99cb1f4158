"""Tensor push and pull: batches, streams and both acknowledgements."""

import asyncio

import numpy as np
import pytest

from fabriclab import AccessError, ConfigError, PeerUnreachable
from tests.support import HOSTILE, returned

ACKS = ["explicit", "implicit"]
SPRAYED = HOSTILE | {"shape.planes": 2}
TENSORS = [np.arange(1, count + 1, dtype=np.float32) for count in (25_000, 256, 0, 3000)]
BATCH = list(zip((4000, 0, 300, 400), TENSORS, strict=True))
LENGTH = 30_000


def landed(memory):
    return [np.array_equal(memory[at : at + len(x)], x) for at, x in BATCH]


@pytest.mark.fabric(seeds=2)
@pytest.mark.parametrize("ack", ACKS)
def test_a_batch_signals_once_when_all_of_it_has_landed(fabric, ack):
    async def main(xpu):
        memory, count = np.zeros(LENGTH, np.float32), np.zeros(2, np.int32)
        window, flags = await xpu.window(memory), await xpu.window(count)
        handle = window.push(1 - xpu.rank, BATCH, signal=(flags, 0, 5), ack=ack)
        at_first = handle.done()
        await flags.wait_until(0, "!=", 0)
        seen = landed(memory), np.count_nonzero(memory)
        await handle
        await handle
        await window.free()
        return at_first, handle.done(), seen, count.tolist()

    wanted = (False, True, ([True] * 4, sum(map(len, TENSORS))), [5, 0])
    assert returned(fabric.run("plain", main, ranks=2, set=SPRAYED)) == [wanted] * 2


@pytest.mark.fabric(seeds=2)
@pytest.mark.parametrize("ack", ACKS)
def test_each_tensor_of_a_stream_is_whole_when_its_flag_is_set(fabric, ack):
    async def main(xpu):
        memory = np.zeros(LENGTH, np.float32)
        window, flags = await xpu.window(memory), await xpu.window(np.zeros(5, np.int32))

        async def whole(number):
            await flags.wait_until(1 + number, "==", 1)
            return landed(memory)[number]

        handles = window.push_stream(1 - xpu.rank, iter(BATCH), signal=(flags, 1, 1), ack=ack)
        return await asyncio.gather(*map(whole, range(4)), *handles)

    assert returned(fabric.run("plain", main, ranks=2, set=SPRAYED)) == [[True] * 4 + [None] * 4] * 2


@pytest.mark.parametrize("ack", ACKS)
def test_a_streamed_tensor_is_usable_before_its_batch_ends(fabric, ack):
    async def main(xpu):
        memory = np.zeros((8, 2**16), np.uint8)
        window, flags = await xpu.window(memory), await xpu.window(np.zeros(8, np.int32))
        if xpu.rank:
            batch = [(row * 2**16, np.ones(2**16, np.uint8)) for row in range(8)]
            return await asyncio.gather(*window.push_stream(0, batch, signal=(flags, 0, 1), ack=ack))
        await flags.wait_until(0, "==", 1)
        first, rows = xpu.now, memory.all(axis=1).tolist()
        await flags.wait_until(7, "==", 1)
        return rows, (xpu.now - first) * 1e6

    rows, lead_us = returned(fabric.run("plain", main, ranks=2, set={"links.rate": "400Gbps"}))[0]
    assert rows == [True] + [False] * 7
    assert lead_us == pytest.approx(7 * 2**16 * 8 / 400e3, rel=0.05)


def test_a_pulled_stream_gives_its_first_tensor_before_its_last(fabric):
    async def main(xpu):
        window = await xpu.window(np.arange(4 * 8192))
        handles = window.pull_stream(1 - xpu.rank, [(at * 8192, 8192) for at in range(4)])
        await handles[0]
        return handles[-1].done(), np.concatenate([await handle for handle in handles])

    for last_was_done, whole in returned(fabric.run("plain", main, ranks=2)):
        assert not last_was_done
        np.testing.assert_array_equal(whole, np.arange(4 * 8192))


@pytest.mark.parametrize("peer", [0, 1])
@pytest.mark.parametrize("spans", [[(5, 20_000), (0, 0), (3, 4), (29_999, 1)], []], ids=["several", "none"])
def test_a_pulled_batch_gives_arrays_of_ones_own(fabric, peer, spans):
    async def main(xpu):
        window = await xpu.window(np.arange(LENGTH, dtype=np.int32) + xpu.rank)
        for array in await window.pull(peer, spans):
            array[:] = 0
        await window.push(peer, [])
        return await window.pull(peer, spans)

    for got in returned(fabric.run("plain", main, ranks=2, set=SPRAYED)):
        np.testing.assert_equal(got, [np.arange(at, at + count) + peer for at, count in spans])


def test_an_implicit_acknowledgement_saves_the_reply_and_ends_sooner(fabric):
    def pushing(ack):
        async def main(xpu):
            window = await xpu.window(np.zeros(256))
            for _ in range(10 * xpu.rank):
                await window.push(0, [(0, np.ones(256))], ack=ack)

        return fabric.run("plain", main, ranks=2)

    explicit, implicit = map(pushing, ACKS)
    assert explicit.counters.frame_hops - implicit.counters.frame_hops == 10 * 2
    assert implicit.time_us < explicit.time_us


@pytest.mark.fabric(seeds=3)
def test_implicit_pushes_and_stores_act_in_order(fabric):
    async def main(xpu):
        window, peer = await xpu.window(np.zeros(3000)), 1 - xpu.rank
        for value, count in enumerate((3000, 2000, 20, 2), 1):
            window.push(peer, [(0, np.full(count, value))], ack="implicit")
        await window.store(peer, 0, 5)
        return await window.get(peer, 0, 3000)

    for got in returned(fabric.run("plain", main, ranks=2, set=SPRAYED)):
        np.testing.assert_array_equal(got, np.repeat([5, 4, 3, 2, 1], [1, 1, 18, 1980, 1000]))


@pytest.mark.parametrize("ack", ACKS)
@pytest.mark.parametrize(("at", "flag"), [(3, 0), (2, 1)], ids=["tensor", "flag"])
def test_a_batch_that_reaches_outside_changes_nothing(fabric, ack, at, flag):
    async def main(xpu):
        memory, count = np.zeros(4), np.zeros(1)
        window, flags = await xpu.window(memory), await xpu.window(count)
        with pytest.raises(AccessError, match="outside"):
            await window.push(1 - xpu.rank, [(0, [1]), (at, [1, 1])], signal=(flags, flag, 1), ack=ack)
        await window.free()
        return memory.any() or count.any()

    assert returned(fabric.run("plain", main, ranks=2)) == [False] * 2


@pytest.mark.parametrize(
    "ack",
    [
        "explicit",
        "implicit",
    ],
)
def test_a_refused_push_is_heard_of_though_only_a_flush_waits_for_it(fabric, ack):
    async def main(xpu):
        window = await xpu.window(np.zeros(4))
        window.push(1 - xpu.rank, [(3, [1, 1])], ack=ack)
        await window.flush()

    with pytest.raises(AccessError, match="outside"):
        fabric.run("plain", main, ranks=2)


@pytest.mark.parametrize(
    ("ack", "pause"),
    [("explicit", 0), ("implicit", 0), ("explicit", "1s"), ("implicit", "1s")],
)
def test_a_flush_does_not_vouch_for_a_push_that_was_lost(fabric, ack, pause):
    async def main(xpu):
        window = await xpu.window(np.zeros(4))
        await xpu.compute("20us")
        window.push(1, [(0, [1])], ack=ack)
        await xpu.compute(pause)
        await window.flush()

    with pytest.raises(PeerUnreachable, match="rank 1"):
        fabric.run("plain", main, ranks=2, faults=["down=nic1-sw0,at=10us"])


def test_a_handle_outlives_a_wait_that_timed_out(fabric):
    async def main(xpu):
        window = await xpu.window(np.arange(9.0))
        handle = window.pull(1 - xpu.rank, [(7, 2)])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 1e-7)
        return (await handle)[0].tolist()

    assert returned(fabric.run("plain", main, ranks=2)) == [[7, 8]] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda window: window.push(0, [(0, [1])], ack="none"), "'explicit' or 'implicit'"),
        (lambda window: window.push(0, [1, 2]), r"\(index, tensor\) pairs"),
        (lambda window: window.pull(0, (0, 2)), r"\(index, count\) pairs"),
        (lambda window: window.push(0, [(0, [1])], compress="fp4"), "not a compression"),
        (lambda window: window.push(0, [(0, [np.nan])], compress="fp8"), "send it uncompressed"),
        (lambda window: window.put(0, 0, [1], signal=(window, 0)), r"a signal is \(window, index, value\)"),
        (lambda window: window.put(0, 0, [1], signal=(np.zeros(1), 0, 1)), "a signal is"),
        (lambda window: window.put(0, 0, [1], signal=window), "a signal is"),
        (lambda window: window.push_stream(0, [(0, [1])], signal=3), "a signal is"),
    ],
)
def test_a_bad_argument_is_named(fabric, call, message):
    async def main(xpu):
        await call(await xpu.window(np.zeros(4)))

    with pytest.raises(ConfigError, match=message):
        fabric.run("plain", main, set={"shape.xpus": 1})
