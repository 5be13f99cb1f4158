"""`split`, and several collectives in flight at once."""

import asyncio

import numpy as np
import pytest

from tests.nodes.collectives.reference import ALGORITHMS, FABRICS
from tests.support import HOSTILE, LEAF_SPINE, returned


def test_members_are_ordered_by_key_then_rank_and_none_opts_out(fabric):
    async def main(xpu):
        group = await xpu.split(["a", "b", "a", None, "a", 7, "b", "a"][xpu.rank], key=-(xpu.rank // 3))
        return group and (group.rank, group.size, (await group.allgather(xpu.rank)).tolist())

    a, b = [7, 4, 0, 2], [6, 1]
    assert returned(fabric.run("plain", main)) == [
        *[(2, 4, a), (1, 2, b), (3, 4, a), None],
        *[(1, 4, a), (0, 1, [5]), (0, 2, b), (0, 4, a)],
    ]


def test_equal_colors_meet_whatever_their_type(fabric):
    async def main(xpu):
        by_number = await xpu.split([1, np.int8(1)][xpu.rank])
        by_name = await xpu.split(["a", np.str_("a")][xpu.rank])
        return by_number.size, by_name.size

    assert returned(fabric.run("plain", main, ranks=2)) == [(2, 2)] * 2


def test_a_group_of_a_group_counts_peers_roots_and_experts_by_its_own_ranks(fabric):
    async def main(xpu):
        half = await xpu.split(xpu.rank % 2, key=-xpu.rank)
        pair = await half.split(half.rank // 2)
        other, me = 1 - pair.rank, np.array([xpu.rank])
        window = await pair.group_window(me.copy())
        await pair.send(other, me)
        peer, sent = await pair.recv_any()
        got = await pair.dispatch([[float(xpu.rank)]], [[other]], 2)
        return [
            peer == other,
            *(int(each[0]) for each in (sent, got.tokens[0], await window.get(other, 0, 1))),
            await window.load(other, 0),
            int((await window.pull_reduced(0, 1))[0]) - xpu.rank,
            int((await pair.broadcast(me, root=0))[0]),
            int((await pair.combine(got.tokens, got, [[2]]))[0, 0]),
        ]

    assert returned(fabric.run("plain", main, set=LEAF_SPINE)) == [
        [True, *[rank ^ 2] * 5, rank | 2, 2 * rank] for rank in range(8)
    ]


def test_messages_of_one_group_are_not_received_in_another(fabric):
    async def main(xpu):
        groups = [xpu, await xpu.split(0), await xpu.split(0)]
        for number, group in enumerate(groups):
            await group.send(1 - xpu.rank, number)
        await xpu.barrier()
        return [int(await group.recv(1 - xpu.rank)) for group in reversed(groups)]

    assert returned(fabric.run("plain", main, ranks=2)) == [[2, 1, 0]] * 2


@pytest.mark.parametrize("wiring", FABRICS)
@pytest.mark.parametrize("faults", [{}, HOSTILE], ids=["clean", "hostile"])
def test_overlapping_groups_started_in_any_order_share_one_slot(fabric, wiring, faults):
    xs = np.random.default_rng(0).integers(-99, 99, (6, 2100)).astype(np.float32)

    async def main(xpu):
        x = xs[xpu.rank]
        rows, columns, everyone = [await xpu.split(color) for color in (xpu.rank // 2, xpu.rank % 2, 0)]
        window = await xpu.group_window(x)

        async def layer():
            got = await everyone.dispatch(x[None], [[0, 5]], 6, algo="switch")
            return (await everyone.combine(got.tokens, got, [[1, 2]], algo="switch"))[0]

        async def later(work):
            await asyncio.sleep(xpu.rng.uniform(0, 5e-6))
            return await work

        calls = [group.allreduce(x, algo="switch") for group in (rows, columns, xpu)]
        return await asyncio.gather(*map(later, [*calls, window.pull_reduced(0, len(x)), layer()]))

    keys = FABRICS[wiring] | faults | {"switch.reduce_slots": 1}
    for rank, got in enumerate(returned(fabric.run("plain", main, ranks=6, set=keys))):
        wanted = [xs[rank & ~1 :][:2].sum(0), xs[rank % 2 :: 2].sum(0), xs.sum(0), xs.sum(0), 3 * xs[rank]]
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("algo", ALGORITHMS["allreduce"])
def test_equal_calls_in_flight_on_one_group_do_not_mix(fabric, algo):
    xs = np.random.default_rng(0).integers(-99, 99, (3, 4, 600))

    async def main(xpu):
        names = ("allreduce", "broadcast", "allgather")
        return await asyncio.gather(
            *(getattr(xpu, name)(x, algo=algo) for name in names for x in xs[xpu.rank])
        )

    for got in returned(fabric.run("plain", main, ranks=3, set=HOSTILE | {"switch.reduce_slots": 1})):
        np.testing.assert_equal(got, [*xs.sum(axis=0), *xs[0], *xs.swapaxes(0, 1)])


def test_a_group_with_a_late_member_holds_no_slot(fabric):
    async def main(xpu):
        pair = await xpu.split(xpu.rank // 2)
        await xpu.compute(["0us", "1ms", "10us", "10us"][xpu.rank])
        await pair.allreduce(np.ones(2000), algo="switch")
        return xpu.now

    ends = returned(fabric.run("plain", main, ranks=4, set={"switch.reduce_slots": 1}))
    assert min(ends[:2]) > 1e-3 and max(ends[2:]) < 50e-6


@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_computing_hides_a_collective(fabric, algo):
    async def main(xpu):
        total, _ = await asyncio.gather(xpu.allreduce(np.ones(2**14), algo=algo), xpu.compute("50us"))
        return total.min()

    result = fabric.run("plain", main, ranks=3)
    assert (result.time_us, returned(result)) == (50, [3] * 3)


@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_a_rank_that_stops_waiting_still_does_its_part(fabric, algo):
    async def main(xpu):
        await xpu.compute("20us" if xpu.rank else 0)
        try:
            first = await asyncio.wait_for(xpu.allreduce(1, algo=algo), None if xpu.rank else 1e-6)
        except TimeoutError:
            first = 0
        return int(first), int(await xpu.allreduce(2, algo=algo))

    assert returned(fabric.run("plain", main, ranks=3)) == [(0, 6), (3, 6), (3, 6)]
