"""The host link as a link: its name, its timing under overrides and faults, and its counters."""

import numpy as np
import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.topology.keys.host_links import match_links
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import fingerprint, servers

KIB = 2**10
PAIR = {"profile": "plain", "shape": {"kind": "single-tier", "xpus": 2}, "links": {"rate": "400Gbps"}}


def one_put(size):
    async def main(xpu):
        memory = np.zeros(size, np.uint8)
        window = await xpu.window(memory)
        await xpu.compute(f"{20_000_000 - round(xpu.now * 1e12)}ps")
        if xpu.rank == 0:
            await window.put(1, 0, np.full(size, 7, np.uint8))
        took = xpu.now * 1e6 - 20
        await xpu.barrier()
        return took, int(memory.sum())

    return main


def put_time(size, *faults, **overrides):
    """In microseconds, of a put from xpu0 to xpu1 that starts at 20 us."""
    topology = {**PAIR, "overrides": [overrides]} if overrides else PAIR
    result = fabriclab.run(topology, one_put(size), faults=list(faults), workers=0)
    assert result.ranks[1].result[1] == 7 * size
    assert result.counters["retransmitted"] == 0
    return result.ranks[0].result[0]


def crossing(size, gbps):
    return size * 8 / gbps / 1000


def names(topology, pattern):
    wiring = load_topology(topology).wiring
    cables, host_channels = match_links(wiring, [pattern])
    return len(cables), [wiring.channel_name(channel) for channel in host_channels]


def test_only_a_pattern_with_an_xpu_names_host_links():
    two = servers(4, 2)
    assert names(two, "xpu3-nic3") == names(two, "NIC3-xpu3") == (0, ["xpu3->nic3", "nic3->xpu3"])
    assert names(two, "upnic3->xpu3") == (0, ["upnic3->xpu3"])
    assert names(two, "xpu3->*") == (0, ["xpu3->nic3", "xpu3->upnic3"])
    assert names(PAIR, "xpu*->nic*") == (0, ["xpu0->nic0", "xpu1->nic1"])
    for pattern in ("*", "nic1-*", "*-nic1"):
        assert names(PAIR, pattern)[1] == []


@pytest.mark.parametrize("size", [64 * KIB, 256 * KIB])
@pytest.mark.parametrize("match", ["xpu0->nic0", "nic1->xpu1", ["xpu0->nic0", "nic1->xpu1"]])
def test_a_slow_link_at_either_end_or_both_paces_a_transfer(size, match):
    # All but one frame stream at the slow rate. That frame is stored and forwarded, as it is when alone.
    frame = 4 * KIB
    alone = put_time(frame, match=match, set={"rate": "50Gbps"})
    expected = alone + crossing(size - frame, 50)
    assert put_time(size, match=match, set={"rate": "50Gbps"}) == pytest.approx(expected, rel=0.02)
    fault = {"degrade": match, "set": {"rate": "50Gbps"}}
    assert put_time(size, fault) == pytest.approx(expected, rel=0.02)


def test_a_slow_receiver_paces_frames_that_move_in_bursts():
    topology = {**PAIR, "overrides": [{"match": "nic1->xpu1", "set": {"rate": "50Gbps"}}]}
    result = fabriclab.run(topology, one_put(64 * KIB), set={"transport.burst": 16}, workers=0)
    assert result.ranks[0].result[0] > crossing(64 * KIB, 50)


def test_a_delay_is_added_once_for_each_crossing_of_its_direction():
    usual = load_topology(PAIR).keys.host.latency / 1e6
    longer = put_time(KIB, match="xpu0->nic0", set={"delay": "3us"})
    assert longer - put_time(KIB) == pytest.approx(3 - usual)
    assert put_time(KIB, "degrade=xpu1-nic1,delay=3us") - put_time(KIB) == pytest.approx(2 * (3 - usual))


def test_a_backlog_speeds_up_when_the_fault_ends():
    # The link carries next to nothing until 40 us, and then has all of it waiting.
    took = put_time(256 * KIB, "degrade=nic1->xpu1,rate=1Gbps,at=19us,duration=21us")
    assert 20 + crossing(250 * KIB, 400) < took < 20 + put_time(256 * KIB)


@pytest.mark.parametrize(
    "faults",
    [
        ["flap=xpu0->nic0,at=19us,duration=31us"],
        ["flap=nic1->xpu1,at=19us,duration=31us"],
        ["down=xpu0-nic0,at=19us,until=50us"],
        ["down=xpu0-nic0,at=19us", "up=xpu0-nic0,at=50us"],
    ],
)
def test_a_stall_costs_its_time_and_loses_nothing(faults):
    assert 30 + crossing(64 * KIB, 400) < put_time(64 * KIB, *faults) < 30.01 + put_time(64 * KIB)


def test_a_stall_holds_up_what_a_slow_link_has_queued():
    slow = "degrade=nic1->xpu1,rate=50Gbps"
    stalled = put_time(256 * KIB, slow, "flap=nic1->xpu1,at=40us,duration=100us")
    assert stalled - put_time(256 * KIB, slow) == pytest.approx(100, abs=0.01)


def test_nobody_gives_up_on_a_long_stall():
    assert put_time(KIB, "flap=xpu1-nic1,at=19us,duration=1s") == pytest.approx(1e6, rel=1e-4)


def test_what_a_nic_acknowledged_during_a_stall_outlives_it():
    faults = ["flap=upnic1->xpu1,at=19us,duration=100us", "kill=upnic1,at=60us"]
    result = fabriclab.run(servers(2, 2), one_put(64 * KIB), faults=faults, workers=0)
    assert result.ranks[1].result[1] == 7 * 64 * KIB
    assert result.ranks[0].result[0] > 99


@pytest.mark.parametrize("workers", [2, pytest.param(15, marks=pytest.mark.slow)])
def test_every_placement_gives_the_same_run(workers):
    options = {
        "size": "96KiB",
        "iters": 3,
        "set": {"overrides": [{"match": "xpu2->nic2", "set": {"delay": "3ns", "rate": "90Gbps"}}]},
        "faults": [
            "degrade=xpu*-*nic*,delay=20ns,at=2us,duration=3us",
            "degrade=xpu1-upnic1,rate=20Gbps,delay=4us,at=6us,duration=5us",
            "flap=xpu3-*,at=1us,duration=2us,every=5us",
            "fail=xpu0-nic0,mtbf=4us,mttr=2us",
        ],
    }
    here = fabriclab.run(servers(4, 2), workers=0, **options)
    assert fingerprint(fabriclab.run(servers(4, 2), workers=workers, **options)) == fingerprint(here)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["degrade=xpu0-nic0,loss=1%"], "no 'loss'.* only rate and delay"),
        (["down=xpu0-nic0"], "must come back; use flap .* kill=nic0"),
        (["down=xpu0-nic0,at=5us", "up=xpu0-nic0,at=2us"], "must come back"),
        (["fail=xpu0-nic0,mtbf=5us"], "give it 'mttr'"),
        (["flap=xpu0-nic0,duration=2us,every=3us"] * 2, "two endless flaps"),
        (["blackhole=xpu0-nic0"], "host link.* name its NIC's cable"),
        (["drop=xpu0->nic0"], "host link.* name its NIC's cable"),
        (["miswire=[xpu0-nic0,xpu1-nic1]"], "host link.* name its NIC's cable"),
        (["flap=xpu0-nic1,duration=1us"], "only to its own NICs, as in xpu0-nic0"),
        (["flap=xpu7-nic7,duration=1us"], r"the xPUs are xpu0\.\.1"),
    ],
)
def test_what_cannot_apply_is_refused(faults, message):
    with pytest.raises(ConfigError, match=message):
        fabriclab.run(PAIR, faults=faults, workers=0)


def test_an_override_with_a_cables_key_is_refused_at_that_key():
    with pytest.raises(ConfigError, match=r"set\.optics: a host link has no 'optics'"):
        load_topology({**PAIR, "overrides": [{"match": "xpu0-nic0", "set": {"optics": "lpo"}}]})
