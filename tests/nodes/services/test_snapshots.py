"""Changing an array after the call that sent it, or while it is retransmitted, never changes what arrives."""

import asyncio

import numpy as np
import pytest

from tests.nodes.collectives.reference import REDUCIBLE, TENSOR_PAIRS, assert_same, expected, make_call
from tests.support import HOSTILE, returned

LOSSY = HOSTILE | {"links.loss": 0.25}


async def while_scribbling(work, arrays):
    """Lets `work` begin, and overwrites `arrays` from that same instant on."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    for array in arrays:
        array[...] = 77
    return await task


@pytest.mark.parametrize("count", [8, 3000, 20_000], ids=["short", "eager", "rendezvous"])
@pytest.mark.parametrize("peer", [0, 1], ids=["self", "other"])
@pytest.mark.parametrize("way", ["send", "put", "explicit", "implicit", "stream", "push_all"])
def test_messages_and_puts(fabric, way, peer, count):
    async def main(xpu):
        x, memory = np.arange(count, dtype=np.int32), np.zeros(count, np.int32)
        window = await xpu.group_window(memory)
        if xpu.rank == 0:
            if way == "send":
                xpu.start_send(peer, x)
            elif way == "stream":
                window.push_stream(peer, [(0, x[:5]), (5, x[5:])])
            elif way in ("explicit", "implicit"):
                window.push(peer, [(0, x)], ack=way)
            else:
                await while_scribbling(window.put(peer, 0, x) if way == "put" else window.push_all(0, x), [x])
            x[:] = 77
        await window.free()
        return await xpu.recv(0) if way == "send" and xpu.rank == peer else memory

    result = fabric.run("plain", main, set=LOSSY | {"shape.xpus": 2})
    np.testing.assert_array_equal(returned(result)[peer], np.arange(count))
    assert result.counters.retransmitted


def test_a_store_of_an_array_element(fabric):
    async def main(xpu):
        memory, x = np.zeros(30), np.zeros(1)
        window = await xpu.window(memory)
        for index in range(30):
            x[0] = index
            await window.store(1 - xpu.rank, index, x)
        await window.free()
        return memory.tolist()

    assert returned(fabric.run("plain", main, ranks=2, set=LOSSY)) == [list(range(30))] * 2


@pytest.mark.parametrize("way", ["get", "pull_reduced"])
def test_a_reply_that_is_sent_again_holds_what_was_first_read(fabric, way):
    async def main(xpu):
        memory = np.full(512, xpu.rank + 1)
        window = await xpu.group_window(memory)
        await asyncio.sleep(20e-6 - xpu.now)
        if xpu.rank == 0:
            return await (window.get(1, 0, 512) if way == "get" else window.pull_reduced(0, 512, "max"))
        await xpu.compute("10us")
        memory[:] = 77
        return None

    faults = ["flap=nic1->sw0,at=20us,duration=30us"]
    result = fabric.run("plain", main, ranks=2, faults=faults, set={"manager.detect": "1ms"})
    assert result.time_us > 50 and set(returned(result)[0].tolist()) == {2}


@pytest.mark.parametrize(("collective", "algo"), TENSOR_PAIRS)
def test_a_collectives_input_and_its_result(fabric, collective, algo):
    call = make_call(np.random.default_rng(0), collective, algo, 3, (1500,), REDUCIBLE[6])
    inputs, options = call.inputs, call.options

    async def main(xpu):
        x, many = inputs[xpu.rank], collective == "alltoall"
        y = await while_scribbling(getattr(xpu, collective)(x, algo=algo, **options), x if many else [x])
        if y is None:
            return None
        kept = [part.copy() for part in y] if many else y.copy()
        # Others may still be waiting for the data that this was made from.
        for part in y if many else [y]:
            part[...] = 77
        return kept

    result = fabric.run("plain", main, set=LOSSY | {"shape.xpus": 3})
    assert_same(returned(result), expected(call))
    assert result.counters.retransmitted


@pytest.mark.parametrize("algo", ["switch", "direct"])
def test_tokens_experts_outputs_and_weights(fabric, algo):
    async def main(xpu):
        tokens, experts, weights = np.full((4, 600), xpu.rank + 1.0), np.tile([0, 2], (4, 1)), np.ones((4, 2))
        got = await while_scribbling(xpu.dispatch(tokens, experts, 3, algo=algo), [tokens, experts])
        y = await while_scribbling(xpu.combine(got.tokens, got, weights, algo=algo), [got.tokens, weights])
        return np.unique(y).tolist()

    assert returned(fabric.run("plain", main, ranks=3, set=LOSSY)) == [[2], [4], [6]]
