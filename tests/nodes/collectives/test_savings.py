"""What the switch saves, in bytes on the wire, and how long collectives take against closed forms."""

import numpy as np
import pytest

from tests.support import LEAF_SPINE, returned

MTU, HEADER = 4096, 64
FABRIC = {
    "links": {"rate": "400Gbps", "delay": "100ns"},
    "switch.latency": "250ns",
    "host.latency": "200ns",
    "transport": {"mtu": MTU, "header": HEADER},
}
SIZE = 2**18


def on_wire(size):
    return size * (1 + HEADER / MTU)


def microseconds(size, gbps=400):
    return size * 8 / gbps / 1000


def slow(link):
    """So slow that a run's time tells how many bytes crossed it."""
    return {"overrides": [{"match": link, "set": {"rate": "4Gbps"}}]}


def copies_by_time(time_us, size=SIZE):
    return time_us / microseconds(on_wire(size), 4)


@pytest.mark.parametrize(
    ("collective", "algo", "copies"),
    [
        ("broadcast", "switch", 1 + 7),
        ("broadcast", "direct", 2 * 7),
        ("allgather", "switch", 1 + 7),
        ("allgather", "ring", 2 * 7),
        ("reduce", "switch", 8 + 1),
        ("reduce", "tree", 2 * 7),
        ("reduce_scatter", "switch", 8 + 1),
        ("reduce_scatter", "halving-doubling", 2 * 7),
    ],
)
def test_the_copies_that_cross_cables(fabric, collective, algo, copies):
    result = fabric.run("plain", collective=collective, algo=algo, size=SIZE, set=FABRIC)
    assert result.counters.wire_bytes / on_wire(SIZE) == pytest.approx(copies, rel=0.04)


@pytest.mark.parametrize("wiring", [{}, LEAF_SPINE], ids=["one switch", "leaf-spine"])
@pytest.mark.parametrize(("algo", "copies"), [("switch", 1), ("direct", 4)])
def test_the_root_of_a_switch_broadcast_sends_its_data_once(fabric, wiring, algo, copies):
    keys = FABRIC | wiring | slow("nic2->*")
    result = fabric.run("plain", collective="broadcast", algo=algo, size=SIZE, root=2, ranks=5, set=keys)
    assert copies_by_time(result.time_us) == pytest.approx(copies, rel=0.05)


@pytest.mark.parametrize(("algo", "ups"), [("switch", 1), ("direct", 4)])
def test_a_switch_dispatch_sends_each_token_up_once(fabric, algo, ups):
    async def main(xpu):
        n = 32 * (xpu.rank == 0)
        # Eight experts on four ranks.
        await xpu.dispatch(np.ones((n, 2000), np.float32), np.tile(np.arange(2, 10), (n, 1)), 10, algo=algo)

    result, size = fabric.run("plain", main, ranks=5, set=FABRIC), 32 * 8000
    assert result.counters.wire_bytes / on_wire(size) == pytest.approx(ups + 4, rel=0.04)
    result = fabric.run("plain", main, ranks=5, set=FABRIC | slow("nic0->sw0"))
    assert copies_by_time(result.time_us, size) == pytest.approx(ups, rel=0.05)


@pytest.mark.parametrize(("algo", "downs"), [("switch", 1), ("direct", 4)])
def test_a_switch_combine_brings_each_token_down_once(fabric, algo, downs):
    async def main(xpu):
        n = 32 * (xpu.rank == 0)
        got = await xpu.dispatch(np.ones((n, 2048), np.float32), np.tile([1, 2, 3, 4], (n, 1)), 5)
        await xpu.barrier()
        start = xpu.now
        await xpu.combine(got.tokens, got, np.ones((n, 4)), algo=algo)
        return (xpu.now - start) * 1e6

    took = returned(fabric.run("plain", main, ranks=5, set=FABRIC | slow("sw0->nic0")))[0]
    assert copies_by_time(took) == pytest.approx(downs, rel=0.1)


def test_a_leafs_uplinks_carry_one_copy_of_an_allreduce(fabric):
    keys = FABRIC | LEAF_SPINE
    result = fabric.run("plain", algo="switch", size=SIZE, set=keys)
    # Up and down 8 NICs' cables, and up from and down to 3 leaves.
    assert result.counters.wire_bytes / on_wire(SIZE) == pytest.approx(2 * 8 + 2 * 3, rel=0.03)
    assert result.counters.switch_reductions == (3 + 1) * SIZE // MTU
    result = fabric.run("plain", algo="switch", size=SIZE, set=keys | slow("leaf0->spine*"))
    # Each of the two uplinks carries half of it.
    assert copies_by_time(result.time_us) == pytest.approx(1 / 2, rel=0.05)


@pytest.mark.parametrize(("slots", "replies"), [(256, 1), (0, 4)])
def test_a_pull_from_a_group_address_brings_the_sum_in_one_reply(fabric, slots, replies):
    async def main(xpu):
        window = await xpu.group_window(np.full(SIZE // 4, xpu.rank, np.float32))
        start = xpu.now
        total = await window.pull_reduced(0, SIZE // 4 * (xpu.rank == 0))
        return (xpu.now - start) * 1e6, set(total.tolist()) == {0 + 1 + 2 + 3 + 4}

    keys = FABRIC | {"switch.reduce_slots": slots}
    result = fabric.run("plain", main, ranks=5, set=keys | slow("sw0->nic0"))
    took, right = returned(result)[0]
    assert right and copies_by_time(took) == pytest.approx(replies, rel=0.1)
    if slots:
        wire_bytes = fabric.run("plain", main, ranks=5, set=keys).counters.wire_bytes
        assert wire_bytes / on_wire(SIZE) == pytest.approx(5 + 1, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("collective", ["broadcast", "allgather", "reduce_scatter"])
def test_two_planes_halve_the_time(fabric, collective):
    job = {"collective": collective, "algo": "switch", "size": 2**23, "ranks": 2}
    keys = FABRIC | {"links": {"rate": "25Gbps", "delay": "100ns"}}
    one, two = (fabric.run("plain", set=keys | {"shape.planes": n}, **job).time_us for n in (1, 2))
    assert one / two == pytest.approx(2, rel=0.05)


# Two host links, two cables and a switch, each of which also holds the stream up by a frame.
ONE_WAY_US = 2 * 0.2 + 2 * 0.1 + 0.25 + 3 * microseconds(MTU)


@pytest.mark.parametrize("ranks", [3, 8])
def test_a_large_ring_allreduce_takes_the_closed_form(fabric, ranks):
    size = 3 * 2**20
    took = fabric.run("plain", algo="ring", size=size, ranks=ranks, set=FABRIC).time_us
    step = ONE_WAY_US + microseconds(on_wire(size / ranks))
    assert took == pytest.approx(2 * (ranks - 1) * step, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 8])
def test_a_large_switch_allreduce_takes_the_closed_form(fabric, ranks):
    size = 3 * 2**20
    took = fabric.run("plain", algo="switch", size=size, ranks=ranks, set=FABRIC).time_us
    assert took == pytest.approx(ONE_WAY_US + microseconds(on_wire(size)), rel=0.05)


@pytest.mark.slow
def test_at_64_xpus_a_small_switch_allreduce_is_ten_times_faster_than_the_ring(fabric):
    switch, ring = (
        fabric.run("plain", algo=algo, size=256, set={"shape.xpus": 64}).time_us
        for algo in ("switch", "ring")
    )
    assert ring > 10 * switch
