import asyncio

import numpy as np
import pytest

from fabriclab import PeerUnreachable
from tests.support import LEAF_SPINE, run


async def ping_at(xpu):
    """Rank 0 sends at each of the given microseconds, and rank 1 returns when each came."""

    async def send(when):
        await asyncio.sleep(when * 1e-6)
        await xpu.send(1, np.zeros(1))

    if xpu.rank == 0:
        await asyncio.gather(*map(send, xpu.params["times"]))
        return None
    return [(await xpu.recv(0), xpu.now * 1e6)[1] for _ in xpu.params["times"]]


def delays(times, faults, **options):
    arrivals = run(ping_at, 2, params={"times": times}, faults=faults, **options).ranks[1].result
    return [arrival - time for arrival, time in zip(arrivals, times, strict=True)]


def held_up(times, faults):
    return [delay > 1 for delay in delays(times, faults)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "counter"),
    [("loss", "lost"), ("corrupt", "corrupted"), ("duplicate", "duplicated"), ("reorder", "reordered")],
)
def test_each_impairment_hits_its_share_of_data_and_acknowledgements(tmp_path, key, counter):
    (tmp_path / "put.csv").write_text("src,dst,size\n0,1,16MiB\n")

    def hits(link):
        return run(
            flows=tmp_path / "put.csv", set={"overrides": [{"match": link, "set": {key: 0.05}}]}
        ).counters

    data = hits("nic0->sw0")
    assert data[counter] / (4096 + data.retransmitted) == pytest.approx(0.05, abs=0.012)
    assert hits("sw0->nic0")[counter] > 10


def test_only_what_was_lost_is_resent(tmp_path):
    (tmp_path / "put.csv").write_text("src,dst,size\n0,1,4MiB\n")
    counters = run(flows=tmp_path / "put.csv", faults=["degrade=nic0->sw0,loss=5%"]).counters
    assert 0.9 * counters.lost <= counters.retransmitted <= counters.lost


def test_a_frame_is_lost_if_the_link_was_down_at_any_time_in_its_flight():
    def lost(at):
        fault = {"flap": "nic0-sw0", "at": at, "duration": "1ns"}
        return run(
            ping_at, 2, params={"times": [0]}, faults=[fault], set={"links.delay": "1us"}
        ).counters.lost

    # It is on the cable from 0.2 to 1.2 us, and inside the switch until 1.45 us.
    assert [lost(at) for at in ("100ns", "700ns", "1300ns")] == [0, 1, 0]


def test_flaps_repeat_as_often_as_asked():
    flap = {"flap": "nic0-sw0", "at": "100us", "duration": "10us", "every": "100us"}
    assert held_up([105, 150, 205, 305], [flap | {"times": 2}]) == [True, False, True, False]
    assert held_up([105, 150, 205, 305], [flap]) == [True, False, True, True]


def test_an_endless_flap_costs_nothing_while_the_fabric_is_idle():
    flap = {"flap": "nic0-sw0", "duration": "4us", "every": "10us"}
    assert held_up([3_000_000_001, 3_000_000_055], [flap]) == [True, False]


def test_the_end_of_a_flap_does_not_mend_a_cut():
    faults = ["down=nic0-sw0", "flap=nic0-sw0,duration=5us", "up=sw0-nic0,at=50us"]
    assert 40 < delays([10], faults)[0] < 100


def test_overlapping_degrades_are_undone_one_by_one():
    faults = [
        "degrade=nic0->sw0,delay=300ns,duration=20us",
        "degrade=nic0->sw0,delay=500ns,at=10us,duration=20us",
    ]
    *slowed, plain = delays([5, 15, 25, 35], faults)
    assert np.subtract(slowed, plain) == pytest.approx([0.2, 0.4, 0.4])


def test_an_outage_costs_only_time_until_give_up():
    give_up = {"transport.give_up": "1ms"}
    assert 900 < delays([0], ["flap=nic0-sw0,duration=900us"], set=give_up)[0] < 920
    with pytest.raises(PeerUnreachable):
        delays([0], ["flap=nic0-sw0,duration=1100us"], set=give_up)


@pytest.mark.parametrize(
    ("shape", "link"),
    [({"shape.planes": 2}, "nic0-sw0"), ({"shape.parallel": 2}, "sw0->nic1:1"), (LEAF_SPINE, "leaf0-spine1")],
)
def test_retransmissions_find_the_path_that_is_left(shape, link):
    assert run(size="256KiB", algo="ring", set=shape, faults=[{"down": link}]).counters.retransmitted > 0


def test_a_very_slow_link_is_not_taken_for_a_dead_one():
    assert run(xpus=3, size="64KiB", algo="ring", faults=["degrade=nic1-sw0,rate=1Mbps"]).time_us > 500_000


def test_a_fault_after_the_end_is_a_warning():
    with pytest.warns(UserWarning, match="never fired"):
        result = run(size=4, faults=["flap=nic0-sw0,at=0,duration=1us", "down=nic0-sw0,at=1s"])
    assert result.faults == [{"flap": "nic0-sw0", "fired_us": 0.0}, {"down": "nic0-sw0", "fired_us": None}]
