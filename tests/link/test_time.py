"""Times against closed forms. The settings are spelt out, so that no figure comes from the profile."""

import math

import numpy as np
import pytest

from tests.support import LEAF_SPINE, run

MTU, HEADER, DESCRIPTOR = 4096, 64, 32
FABRIC = {
    "links": {"rate": "400Gbps", "delay": "100ns"},
    "switch.latency": "250ns",
    "host.latency": "200ns",
    "transport": {"mtu": MTU, "header": HEADER},
}


def microseconds(size, gbps=400):
    return size * 8 / gbps / 1000


@pytest.fixture
def put(tmp_path):
    """How long a put from the first xPU to the last takes."""

    def timed(size, faults=(), **changes):
        (tmp_path / "put.csv").write_text(f"src,dst,size\n0,7,{size}\n")
        result = run(flows=tmp_path / "put.csv", set=FABRIC | changes, faults=faults)
        assert faults or result.counters.retransmitted == 0
        return result.flows[0].end_us

    return timed


def closed_form(size, gbps=400, delay=0.1, cables=2):
    """The data there and a reply back. Each host link and switch holds the stream up by one frame."""
    frames, first = max(1, math.ceil(size / MTU)), min(size, MTU)
    latency = 2 * 0.2 + cables * delay + (cables - 1) * 0.25
    host_links = 4 * DESCRIPTOR + 2 * first
    there = size + frames * HEADER + (cables - 1) * (first + HEADER)
    back = cables * HEADER
    return 2 * latency + microseconds(host_links + there + back, gbps)


@pytest.mark.parametrize("size", [0, 8, 4096, 40_960, 2**16, 100_000, 2**20])
@pytest.mark.parametrize(("gbps", "delay"), [(400, 0.1), (100, 1), (800, 0), (25, 5)])
def test_a_put_takes_the_closed_form(put, size, gbps, delay):
    took = put(size, links={"rate": f"{gbps}Gbps", "delay": f"{delay}us"})
    assert took == pytest.approx(closed_form(size, gbps, delay), rel=0.01)


@pytest.mark.parametrize("size", [8, 2**20])
def test_a_put_over_a_spine_takes_the_closed_form(put, size):
    assert put(size, **LEAF_SPINE) == pytest.approx(closed_form(size, cables=4), rel=0.01)


def test_a_long_put_fills_the_link(put):
    assert microseconds(2**23 * (1 + HEADER / MTU)) / put(2**23) > 0.98


@pytest.mark.parametrize("key", ["shape.planes", "shape.parallel"])
def test_four_cables_carry_four_times_as_much(put, key):
    assert put(2**24, **{key: 4}) == pytest.approx(put(2**22), rel=0.01)


def test_four_planes_reduce_four_times_as_much():
    one, four = (run(xpus=2, size=planes * 2**21, set={"shape.planes": planes}).time_us for planes in (1, 4))
    assert four == pytest.approx(one, rel=0.03)


def test_spraying_adds_up_slow_spines(put):
    slow_spines = [{"match": "leaf*-spine*", "set": {"rate": "100Gbps"}}]
    took = put(2**22, **LEAF_SPINE | {"shape.spines": 4, "overrides": slow_spines})
    assert took == pytest.approx(closed_form(2**22, cables=4), rel=0.02)


def test_the_slowest_part_sets_the_pace(put):
    assert put(2**22, **{"host.rate": "100Gbps"}) == pytest.approx(microseconds(2**22, 100), rel=0.01)
    slow_cable = [{"match": "sw0->nic7", "set": {"rate": "100Gbps"}}]
    assert put(2**22, overrides=slow_cable) == pytest.approx(microseconds(2**22 * 65 / 64, 100), rel=0.01)


def test_a_small_window_carries_one_window_per_round_trip(put):
    rtt_us = 2 * (2 * 0.1 + 0.25) + 2 * microseconds(MTU + 2 * HEADER)
    assert put(2**20, **{"transport.window": MTU}) == pytest.approx(256 * rtt_us, rel=0.01)


def test_a_degrade_acts_for_its_duration(put):
    halved_for_20us = {"degrade": "nic0->sw0", "at": "10us", "duration": "20us", "set": {"rate": "200Gbps"}}
    assert put(2**22, [halved_for_20us]) == pytest.approx(closed_form(2**22) + 10, rel=0.005)


def test_flows_into_one_link_share_it_and_flows_out_of_one_take_turns(tmp_path):
    for rows in ("1,0,2MiB\n2,0,2MiB", "0,1,2MiB\n0,2,2MiB"):
        (tmp_path / "flows.csv").write_text(f"src,dst,size\n{rows}\n")
        ends = [flow.end_us for flow in run(flows=tmp_path / "flows.csv", set=FABRIC).flows]
        assert ends == pytest.approx([closed_form(2**22)] * 2, rel=0.03)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_switch_allreduce_puts_fewer_bytes_on_the_wire(ranks):
    switch, ring = (run(xpus=ranks, algo=algo).counters.wire_bytes for algo in ("switch", "ring"))
    assert switch / ring == pytest.approx(ranks / (2 * (ranks - 1)), rel=0.01)
    assert switch == pytest.approx(2 * ranks * 2**20 * (1 + HEADER / MTU), rel=0.01)


@pytest.mark.slow
def test_jitter_adds_half_its_span_on_average():
    async def main(xpu):
        window = await xpu.window(np.zeros(1))
        start = xpu.now
        for _ in range(500 * xpu.rank):
            await window.get(0, 0, 1)
        return (xpu.now - start) / 500 * 1e6

    steady, jittery = (run(main, 2, set={"links.jitter": jitter}).ranks[1].result for jitter in (0, "100ns"))
    assert jittery - steady == pytest.approx(4 * 0.05, rel=0.1)
