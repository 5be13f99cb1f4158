"""Adaptive routing, and spraying by weight."""

import statistics

import pytest

import fabriclab
from tests.support import events, servers, write
from tests.traffic import FRAME_US, MIB, custom, send
from tests.transport.test_paths import ALONE, LEAVES, across_us

WEIGHTED = {"transport.paths": "weighted"}
# A window for the slow cables' longer RTT, and room for it.
ROOMY = {"transport.window": "512KiB", "switch.buffer": "8MiB"}
SIZE = 4 * MIB


def gbps(topology, settings, **options):
    """The rate on the wire between the end of a flow and that of one twice as long."""
    short, long = (send([(0, 1, size)], ROOMY | settings, topology, **options) for size in (SIZE // 2, SIZE))
    return 100 * (SIZE // 2 // 4096) * FRAME_US / (long.time_us - short.time_us)


def test_adaptive_routing_has_none_of_ecmps_collisions():
    assert across_us("adaptive") == pytest.approx(ALONE + 9, rel=0.03)
    assert statistics.fmean(across_us("ecmp", seed) for seed in range(4)) > 1.5 * ALONE


UNEVEN_SPINES = custom(2, ["nic0-a-400", "nic1-z-400", "a-s0-25", "s0-z-25", "a-s1", "s1-z"])


@pytest.mark.parametrize("paths", ["adaptive", "weighted"])
def test_uneven_spines_carry_the_sum_of_their_rates(paths):
    assert gbps(UNEVEN_SPINES, {"transport.paths": paths}) == pytest.approx(125, rel=0.04)


def test_equal_spraying_loses_on_uneven_spines():
    sprayed, weighted = (
        send([(0, 1, MIB)], {"transport.paths": paths}, UNEVEN_SPINES) for paths in ("spray", "weighted")
    )
    # Half of the frames take the slow spine, where a fifth should.
    assert sprayed.time_us > 1.5 * weighted.time_us


def test_an_adaptive_switch_leaves_a_dark_port_before_the_manager_acts():
    options = {"faults": ["down=leaf0-spine0,at=0us", "down=leaf1-spine0,at=0us"]}
    settings = {**LEAVES, "manager.detect": "1s"}
    assert send([(0, 4, MIB)], {**settings, "transport.paths": "adaptive"}, **options).counters.lost == 0
    assert send([(0, 4, MIB)], {**settings, "transport.paths": "spray"}, **options).counters.lost > 0


@pytest.mark.parametrize("paths", ["adaptive", "weighted"])
def test_go_back_n_is_warned_of_and_resends_what_was_overtaken(paths):
    settings = {"transport.paths": paths, "transport.recovery": "go-back-n"}
    (warning,) = fabriclab.check(UNEVEN_SPINES, set=settings).warnings
    assert "reorders frames" in warning and "selective" in warning
    result = send([(0, 1, MIB // 4)], settings, UNEVEN_SPINES)
    assert result.ok and result.counters.retransmitted > 0 == result.counters.lost


@pytest.mark.parametrize(
    "cables",
    [
        pytest.param(["nic0-a-400", "nic1-z-400", "a-s0", "s0-z-25", "a-s1", "s1-z"], id="a hop later"),
        pytest.param(["nic0-a-400", "nic1-z-400", "a-z-25", "a-z"], id="parallel cables"),
        pytest.param(["nic0-p", "nic0-q", "p-nic1-25", "q-nic1"], id="the peer's own cable"),
        pytest.param(["nic0-p", "nic0-q", "p-y-25", "q-z", "y-nic1", "z-nic1"], id="inside a plane"),
        pytest.param(
            [
                *("nic0-a-400", "nic1-z-400"),
                *("a-b", "b-c0", "b-c1", "c0-d", "c1-d", "d-z-25"),
                *("a-e", "e-f", "f-g", "g-z"),
            ],
            id="paths that meet again",
        ),
    ],
)
def test_weights_follow_the_slowest_cable_wherever_it_is(cables):
    assert gbps(custom(2, cables), WEIGHTED) == pytest.approx(125, rel=0.04)


def test_the_manager_weighs_again_when_a_cable_fails():
    # Spine 0 is left with one of its two cables onward, which the first switch cannot see.
    cables = ["nic0-a-400", "nic1-z-400", "a-s0", "a-s1", "s0-m0-75", "s0-m1-25", "s1-m2"]
    topology = custom(2, [*cables, "m0-z", "m1-z", "m2-z"])
    assert gbps(topology, WEIGHTED) == pytest.approx(200, rel=0.04)
    assert gbps(topology, WEIGHTED, faults=["down=s0-m0,standing=true"]) == pytest.approx(125, rel=0.04)


def test_the_manager_weighs_again_when_a_cable_slows():
    topology = custom(2, ["nic0-p", "nic0-q", "p-nic1", "q-nic1"])
    options = {"faults": ["degrade=p-nic1,rate=25Gbps,at=5us"]}
    settings = {**WEIGHTED, "manager.detect": "1us", "manager.converge": "1us"}
    assert gbps(topology, settings, **options) == pytest.approx(125, rel=0.06)
    result = send([(0, 1, MIB)], settings, topology, **options)
    assert len(events(result, "rerouted")) == 1


def test_the_scale_up_network_can_be_weighted_by_itself(tmp_path):
    rows = write(tmp_path, "rows.csv", "src,dst,size\n0,1,2MB\n")
    topology = {**servers(4, 2), "overrides": [{"match": "upnic1-upsw0", "set": {"rate": "40Gbps"}}]}
    sprayed, weighted = (
        fabriclab.run(topology, flows=rows, set={"scale_up.transport.paths": paths}).time_us
        for paths in ("spray", "weighted")
    )
    assert weighted == pytest.approx(2e6 * 8 / 440e3, rel=0.15) and weighted < sprayed
