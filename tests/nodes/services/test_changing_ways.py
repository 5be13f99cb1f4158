"""What is left of a job on two networks when faults come together, and whom an error or a shrink blames."""

import asyncio
import contextlib

import numpy as np
import pytest

import fabriclab
from fabriclab import PeerUnreachable
from tests.support import errors, returned, servers

QUICK = {"transport.give_up": "1ms", "scale_up.transport.give_up": "1ms"}


async def additions(xpu):
    """Rank 0 adds one at rank 1 at each of the times that it is given."""
    cell = np.zeros(1, np.int64)
    window = await xpu.window(cell)
    if xpu.rank == 0:
        for time in xpu.params["times"]:
            await asyncio.sleep(time - xpu.now)
            await window.fetch_add(1, 0, 1)
        await xpu.send(1, 0)
    else:
        await xpu.recv(0)
    return int(cell[0])


def added(times, faults, settings=()):
    result = fabriclab.run(
        servers(2, 2, planes=1), additions, params={"times": times}, faults=faults, set=QUICK | dict(settings)
    )
    return returned(result)[1]


def test_a_damped_cable_is_used_where_there_is_no_other_way():
    faults = ["down=upnic0-upsw0,at=20us", "flap=nic0-*,at=20us,duration=1us,every=3us,times=3"]
    assert added([200e-6], faults, {"manager.damping": "5ms"}) == 1


def test_a_flap_of_the_last_way_is_ridden_out_though_an_older_connection_gives_up_in_it():
    # The first addition leaves frames in the connection that is cut, which gives up at 1.1 ms.
    faults = ["down=upnic0-upsw0,at=99us", "flap=nic0-*,at=1ms,duration=200us"]
    assert added([100e-6, 1.05e-3], faults) == 2


@pytest.mark.parametrize("victim", ["nic1", "upnic1"])
def test_a_nic_may_die_that_others_have_no_route_to(victim):
    # A connection that keeps to one port must not be opened just to be closed.
    one_port = {"transport.paths": "ecmp", "scale_up.transport.paths": "ecmp"}
    result = fabriclab.run(
        servers(4, 2, spines=0), size="8KiB", set=one_port, faults=[f"kill={victim},at=1us"]
    )
    assert result.ok


async def one_send_and_a_shrink(xpu):
    """After a while the first rank sends to the last. All then shrink, and say who is left."""
    await xpu.barrier()
    await asyncio.sleep(100e-6 - xpu.now)
    if xpu.rank == 0:
        with contextlib.suppress(PeerUnreachable):
            await xpu.send(xpu.size - 1, np.zeros(1))
    await asyncio.sleep(5e-3)
    group = await xpu.shrink()
    return (await group.allgather(xpu.rank)).tolist()


def survivors(*faults, topology=None, settings=()):
    faults = [f"{fault},at=50us" for fault in faults]
    result = fabriclab.run(
        topology or servers(), one_send_and_a_shrink, faults=faults, set=QUICK | dict(settings)
    )
    (left,) = {tuple(rank.result) for rank in result.ranks if rank.ok}
    return list(left)


@pytest.mark.parametrize("spines", [1, 0])
@pytest.mark.parametrize(
    ("faults", "left"),
    [
        (["kill=nic0", "kill=upnic5"], [0, 1, 2, 3, 4, 5]),
        (["kill=nic0", "kill=xpu5"], [0, 1, 2, 3, 4]),
        (["restart=nic0", "restart=upnic0"], [1, 2, 3, 4, 5]),
        (["partition=host1"], [0, 1, 2]),
        (["kill=host1"], [0, 1, 2]),
    ],
)
def test_a_shrink_leaves_out_only_those_that_have_no_way(faults, left, spines):
    assert survivors(*faults, topology=servers(spines=spines)) == left


def test_a_shrink_waits_for_each_network_by_its_own_give_up():
    left = survivors("partition=host0", topology=servers(6, 2), settings={"scale_up.transport.give_up": "1s"})
    assert left == [2, 3, 4, 5]


def test_a_wait_for_a_rank_whose_nics_have_restarted_names_it():
    async def main(xpu):
        await asyncio.sleep(100e-6)
        if xpu.rank == 0:
            await xpu.recv(1)

    result = fabriclab.run(
        servers(2, 2), main, faults=["restart=nic1,at=9us", "restart=upnic1,at=9us"], check=False
    )
    assert errors(result) == ["PeerUnreachable", None]
    assert "depends on rank 1" in result.ranks[0].error.message


def test_a_way_may_have_four_legs():
    # On unjoined rails, xpu5 is left with only its rail, and xpu3 with only its server.
    faults = ["kill=nic0,standing=true", "kill=upnic5,standing=true"]
    job = {"jobs": [{"name": "a", "xpus": [3, 5], "size": 1000, "collective": "broadcast", "algo": "direct"}]}
    assert fabriclab.run(servers(spines=0), job=job, faults=faults).counters.relayed_bytes == 3 * 1000


def test_a_send_with_no_way_fails_at_once_though_nothing_else_wakes_its_rank():
    async def main(xpu):
        await asyncio.sleep(100e-6)
        if xpu.rank == 0:
            with pytest.raises(PeerUnreachable):
                await xpu.send(1, 0)
            return xpu.now
        return await asyncio.sleep(1e-3)

    result = fabriclab.run(servers(2, 2), main, faults=["kill=nic1,at=9us", "kill=upnic1,at=9us"])
    assert returned(result)[0] < 105e-6


def test_a_shrink_counts_on_no_relay_of_another_job():
    jobs = [
        {"name": "a", "xpus": [0, 2, 4], "program": one_send_and_a_shrink},
        {"name": "b", "xpus": [1, 3, 5], "size": 8},
    ]
    result = fabriclab.run(servers(6, 2), job={"jobs": jobs}, faults=["kill=nic0,at=50us"])
    assert [rank.ok for rank in result.ranks[:3]] == [False, True, True]
