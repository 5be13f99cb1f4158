"""Tests to copy. Installing fabriclab is all it takes to get the `fabric` fixture and marker.

pytest examples/test_my_code.py
"""

import numpy as np
import pytest

import fabriclab


async def sum_of_ranks(xpu):
    return await xpu.allreduce(np.full(5000, xpu.rank), algo="ring")


@pytest.mark.fabric(seeds=5)
def test_the_sum_is_right_on_bad_links(fabric):
    # Link retry would hide these from the transport.
    wires = {"links.loss": 0.05, "links.reorder": 0.1, "links.retry": False}
    result = fabric.run("upn512", sum_of_ranks, set=wires)
    assert result.counters.retransmitted > 0
    for rank in result.ranks:
        np.testing.assert_array_equal(rank.result, np.full(5000, 28))


def test_a_flap_only_costs_time(fabric):
    healthy = fabric.run("upn512", sum_of_ranks)
    flapped = fabric.run("upn512", sum_of_ranks, faults=["flap=nic3-sw0,at=2us,duration=5us"])
    assert flapped.time_us > healthy.time_us
    np.testing.assert_array_equal(flapped.ranks[0].result, healthy.ranks[0].result)


def test_a_cut_cable_is_an_error_and_not_a_hang(fabric):
    with pytest.raises(fabriclab.PeerUnreachable) as caught:
        fabric.run("upn512", sum_of_ranks, faults=["down=nic3-sw0,at=2us"])
    assert 3 in caught.value.ranks


# This one needs pytest-asyncio.
@pytest.mark.asyncio
async def test_from_a_coroutine(fabric):
    result = await fabric.run_async("upn512", sum_of_ranks, ranks=3)
    assert result.ranks[0].result[0] == 3
