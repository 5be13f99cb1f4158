"""Messages: their order, any-source, and what keeps unexpected ones out of a receiver's memory."""

import asyncio
import itertools

import numpy as np
import pytest

from fabriclab import Deadlock, PeerUnreachable
from tests.support import HOSTILE, returned

EAGER, ALLOWANCE = 64 * 2**10, 4 * 2**20
SPRAYED = HOSTILE | {"shape.planes": 2}


async def mixed_sizes(xpu):
    sizes = [9000, 1, 5000, 0, 2, 9000, 3, 40] * 2
    if xpu.rank:
        for number, size in enumerate(sizes):
            xpu.start_send(0, np.full(size, 100 * xpu.rank + number), tag=number // 8)
        return True
    right = []
    for peer, first in itertools.product(range(1, xpu.size), (8, 0)):
        for number in range(first, first + 8):
            x = await xpu.recv(peer, tag=number // 8)
            right.append(np.array_equal(x, np.full(sizes[number], 100 * peer + number)))
    return all(right)


@pytest.mark.fabric(seeds=3)
def test_small_messages_do_not_pass_large_ones_of_the_same_pair_and_tag(fabric):
    assert all(returned(fabric.run("plain", mixed_sizes, ranks=3, set=SPRAYED)))


@pytest.mark.fabric(seeds=3)
def test_recv_any_gets_each_message_once_and_each_senders_in_order(fabric):
    async def main(xpu):
        for number in range(5):
            xpu.start_send(0, np.full(9000 if number == xpu.rank else 1, number), tag=3)
        xpu.start_send(0, [-1], tag=4)
        heard = [await xpu.recv_any(tag=3) for _ in range(20 * (xpu.rank == 0))]
        return [[int(x[0]) for peer, x in heard if peer == sender] for sender in range(4)]

    assert returned(fabric.run("plain", main, ranks=4, set=SPRAYED))[0] == [[0, 1, 2, 3, 4]] * 4


def test_recv_any_takes_the_first_to_arrive(fabric):
    async def main(xpu):
        await xpu.compute(["50us", "30us", "10us", "20us"][xpu.rank])
        return await xpu.send(0, 0) if xpu.rank else [(await xpu.recv_any())[0] for _ in range(3)]

    assert returned(fabric.run("plain", main, ranks=4))[0] == [2, 3, 1]


def test_waiting_receivers_are_served_oldest_first(fabric):
    async def main(xpu):
        if xpu.rank:
            return [await xpu.send(0, number) for number in range(3)]
        first, second, third = await asyncio.gather(xpu.recv_any(), xpu.recv(1), xpu.recv_any())
        return [int(first[1]), int(second), int(third[1])]

    assert returned(fabric.run("plain", main, ranks=2))[0] == [0, 1, 2]


@pytest.mark.parametrize(("size", "waits"), [(0, False), (EAGER, False), (EAGER + 1, True)])
def test_only_a_large_send_waits_for_its_recv(fabric, size, waits):
    async def main(xpu):
        if xpu.rank:
            await xpu.send(0, np.zeros(size, np.uint8))
            return xpu.now > 1e-3
        await xpu.compute("1ms")
        return len(await xpu.recv(1))

    assert returned(fabric.run("plain", main, ranks=2)) == [size, waits]


def bytes_pushed_at_a_deaf_rank(fabric, size, count):
    async def main(xpu):
        for _ in range(count * xpu.rank):
            xpu.start_send(0, np.zeros(size, np.uint8))
        await xpu.compute("1ms")

    return fabric.run("plain", main, ranks=2).counters.wire_bytes / 2


def test_a_large_message_stays_with_its_sender_until_it_is_asked_for(fabric):
    assert bytes_pushed_at_a_deaf_rank(fabric, 2**20, 1) < 1000


def test_small_messages_stop_at_the_allowance(fabric):
    assert bytes_pushed_at_a_deaf_rank(fabric, EAGER, 128) == pytest.approx(ALLOWANCE, rel=0.05)


def test_messages_beyond_the_allowance_arrive_in_order_and_receiving_gives_it_back(fabric):
    async def main(xpu):
        if xpu.rank == 0:
            await xpu.compute("1ms")
            numbers = [int((await xpu.recv(1))[-1]) for _ in range(80)]
            await xpu.compute("1ms")
            return numbers
        ends = []
        for number in range(81):
            await xpu.send(0, np.full(EAGER, number, np.uint8))
            ends.append(xpu.now)
        return sum(end < 1e-3 for end in ends)

    numbers, unasked = returned(fabric.run("plain", main, ranks=2))
    assert numbers == list(range(80)) and unasked in (ALLOWANCE // EAGER - 1, ALLOWANCE // EAGER)


def test_two_large_sends_head_to_head_are_a_named_deadlock(fabric):
    with pytest.raises(Deadlock, match="send to rank 1 with tag 5"):
        fabric.run("plain", lambda xpu: xpu.send(1 - xpu.rank, np.zeros(EAGER), tag=5), ranks=2)


def test_a_rendezvous_with_a_peer_that_is_cut_off_fails_on_both_sides(fabric):
    async def main(xpu):
        await xpu.compute("20us" if xpu.rank else 0)
        with pytest.raises(PeerUnreachable) as caught:
            await (xpu.recv(0) if xpu.rank else xpu.send(1, np.zeros(EAGER)))
        return caught.value.ranks

    assert returned(fabric.run("plain", main, ranks=2, faults=["down=nic1-sw0,at=10us"])) == [[1], [0]]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("spare_reader", [False, True])
def test_cancelled_receives_keep_the_order_of_messages(fabric, order, spare_reader):
    async def main(xpu):
        if xpu.rank:
            return len([xpu.start_send(0, np.full(9000, number)) for number in range(3)])
        await xpu.compute("20us")
        readers = [asyncio.ensure_future(xpu.recv(1)) for _ in range(3 + spare_reader)]
        await xpu.compute("100ns")
        for number in (*order, 3)[: len(readers)]:
            readers[number].cancel()
        await asyncio.wait(readers)
        return [int((await xpu.recv(1))[0]) for _ in range(3)]

    assert returned(fabric.run("plain", main, ranks=2))[0] == [0, 1, 2]
