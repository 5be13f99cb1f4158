"""With two networks, an xPU chooses its way to each peer, and changes it without losing or repeating data."""

import asyncio
import itertools

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.services.base import failover
from tests.support import EVERY_DEVICE, errors, events, fingerprint, returned, servers

ROUNDS = 20
# Rank 0 works on a peer in its server, one on its rail, and one on another rail.
PEERS = (1, 3, 4)


async def every_kind_of_access(xpu):
    """Each kind would show a lost, repeated or reordered parcel in what the peers hold in the end."""
    counter = np.zeros(2, np.int64)
    log = np.zeros(ROUNDS, np.int64)
    block = np.zeros(20_000, np.int32)
    windows = [await xpu.window(array) for array in (counter, log, block)]
    counters, logs, blocks = windows

    async def work_on(peer):
        for number in range(ROUNDS):
            xpu.start_send(peer, number)
            await logs.store(peer, number, number + 1)
            await counters.store(peer, 1, number + 1)
            # No later access passes a store.
            assert await logs.load(peer, number) == number + 1
            assert await counters.fetch_add(peer, 0, 1) == number
            if number % 10 == 5:
                await blocks.put(peer, 0, np.full(block.size, number))
                assert set(await blocks.get(peer, 0, block.size)) == {number}

    if xpu.rank == 0:
        await asyncio.gather(*map(work_on, PEERS))
        await counters.flush()
    elif xpu.rank in PEERS:
        assert [int(await xpu.recv(0)) for _ in range(ROUNDS)] == list(range(ROUNDS))
        await counters.wait_until(0, "==", ROUNDS)
    return counter.tolist(), log.tolist()


def run_accesses(*faults, topology=None, **options):
    return fabriclab.run(topology or servers(), every_kind_of_access, faults=list(faults), **options)


def assert_exactly_once(result):
    for peer in PEERS:
        assert list(returned(result)[peer]) == [[ROUNDS, ROUNDS], list(range(1, ROUNDS + 1))]


def test_a_healthy_fabric_relays_nothing():
    result = run_accesses()
    assert_exactly_once(result)
    assert result.counters.relayed_bytes == result.counters.network_failovers == 0


BREAKS = [
    "kill=nic0",
    "kill=nic4",
    "kill=upnic0",
    "kill=upnic1",
    "restart=nic0",
    "down=nic0-*",
    "down=upnic0-*",
    "blackhole=nic4-*",
    "kill=upsw0..1",
    "flap=nic0-*,duration=60us",
]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "spines"), list(itertools.product(BREAKS, (1, 0))))
def test_a_change_of_way_loses_and_repeats_nothing(fault, spines):
    result = run_accesses(f"{fault},at=47us", topology=servers(spines=spines))
    assert_exactly_once(result)
    assert result.counters.network_failovers > 0


async def one_addition_at_100_us(xpu):
    cell = np.zeros(1, np.int64)
    window = await xpu.window(cell)
    await asyncio.sleep(100e-6 - xpu.now)
    if xpu.rank == 0:
        await window.fetch_add(3, 0, 1)
    added_at = xpu.now
    await asyncio.sleep(10e-3)
    return added_at, int(cell[0])


def test_a_nic_that_hangs_is_gone_round_after_one_give_up():
    faults = ["pause=nic3,at=50us,duration=5ms"]
    result = fabriclab.run(servers(), one_addition_at_100_us, faults=faults, set={"transport.give_up": "1ms"})
    assert 1.1e-3 < returned(result)[0][0] < 1.2e-3
    assert returned(result)[3][1] == 1


def test_a_relay_may_die_too():
    async def main(xpu):
        window = await xpu.window(np.zeros(1, np.int64))
        return [int(await window.fetch_add(3, 0, 1)) for _ in range(60 if xpu.rank == 0 else 0)]

    # Only ranks 0 to 3 run. With its own NIC dead, xpu0 goes through xpu2 first, and then through xpu1.
    faults = ["kill=nic0,standing=true", "kill=upnic2,at=40us"]
    result = fabriclab.run(servers(), main, ranks=4, faults=faults)
    assert returned(result)[0] == list(range(60))
    assert result.counters.network_failovers > 0


def test_without_numbers_a_second_copy_acts_again(monkeypatch):
    def times_added():
        # Only the acknowledgement is lost, so the request has arrived before it is sent again.
        result = fabriclab.run(servers(), one_addition_at_100_us, faults=["blackhole=tor0->nic0,at=99us"])
        return returned(result)[3][1]

    assert times_added() == 1
    monkeypatch.setattr(failover._Seen, "is_new", lambda *_: True)
    assert times_added() == 2


def test_without_sending_again_a_dead_nic_strands_its_rank(monkeypatch):
    monkeypatch.setattr(failover.Failover, "_find_another_way", lambda *_, **__: None)
    with pytest.raises(fabriclab.FabricError):
        run_accesses("kill=nic0,at=47us")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, EVERY_DEVICE])
def test_a_change_of_way_is_the_same_in_every_placement(workers):
    faults = ("kill=nic0,at=47us", "kill=upsw2,at=60us", "flap=upnic1-*,at=90us,duration=50us")
    loss = {"links.loss": "1%", "scale_up.links.loss": "1%"}
    here = run_accesses(*faults, set=loss, workers=0)
    assert fingerprint(here) == fingerprint(run_accesses(*faults, set=loss, workers=workers))


async def time_of_a_get(xpu):
    window = await xpu.window(np.zeros(1))
    start = xpu.now
    if xpu.rank == 0:
        await window.get(xpu.params["peer"], 0, 1)
    return xpu.now - start


def test_a_relay_costs_one_more_crossing_of_the_scale_up_network_each_way():
    def get_from(peer):
        return returned(fabriclab.run(servers(spines=0), time_of_a_get, params={"peer": peer}))[0]

    assert get_from(4) == pytest.approx(get_from(1) + get_from(3), rel=0.02)


def test_nothing_about_the_scale_out_network_changes_a_job_inside_a_server():
    def inside(**options):
        result = fabriclab.run(servers(inner="nvlink"), ranks=3, size="256KiB", iters=3, **options)
        return result.steps_us

    slow = {"links.rate": "1Gbps", "links.loss": "5%", "host.latency": "9us", "transport.congestion": "tcp"}
    assert inside() == inside(set=slow | {"shape.spines": 3, "host.call_cost": "1ms"})
    assert inside() == inside(faults=["kill=nic1,at=20us", "kill=tor0,at=1us"])


def test_with_one_network_a_dead_nic_takes_its_rank_with_it():
    result = fabriclab.run("hpn", ranks=16, size="64KiB", faults=["kill=nic3,at=1us"], check=False)
    assert "and with it rank 3" in result.ranks[3].error.message


def test_a_rank_with_no_network_left_is_an_error_at_once():
    result = run_accesses("kill=nic4,at=47us", "kill=upnic4,at=47us", check=False)
    assert errors(result)[0] == "PeerUnreachable"
    assert "nic4 is dead" in result.ranks[0].error.message
    assert events(result, "gave up")[0].time_us < 100


def test_a_server_that_is_cut_off_is_given_up_after_one_give_up_and_not_one_for_each_relay():
    result = run_accesses("partition=host1,at=47us", set={"transport.give_up": "1ms"}, check=False)
    assert errors(result)[0] == "PeerUnreachable"
    assert 1000 < min(each.time_us for each in events(result, "gave up") if "xpu0" in each.what) < 1200


def test_the_xpus_of_another_job_do_not_relay():
    jobs = [{"name": "a", "xpus": [0, 3], "size": "1KiB"}, {"name": "b", "xpus": [1, 2], "size": "1KiB"}]
    topology = servers(4, 2, spines=0)
    assert fabriclab.run(topology, job={"jobs": jobs[:1]}).counters.relayed_bytes > 0
    with pytest.raises(fabriclab.ConfigError, match="xpu0 reaches xpu3 only through the xPUs of other jobs"):
        fabriclab.run(topology, job={"jobs": jobs})


def test_one_network_whose_rails_are_not_joined_is_relayed_inside_the_host():
    shape = {"kind": "rail", "xpus": 4, "xpus_per_host": 2, "spines": 0}
    on_rails = fabriclab.run({"shape": shape}, size="64KiB", algo="hierarchical")
    across = fabriclab.run({"shape": shape}, size="64KiB", collective="alltoall", algo="direct")
    assert on_rails.counters.relayed_bytes == 0
    # Each of the four ranks has one peer that is neither in its host nor on its rail.
    assert across.counters.relayed_bytes == 4 * 16 * 2**10
