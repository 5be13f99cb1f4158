"""Flows take the paths of frames, and have the rates that those paths and their connections allow."""

import pytest

from tests.flow.helpers import LEAF_SPINE, MIB, US_PER_MIB, ends, outcome, send, sent_bytes
from tests.support import servers
from tests.traffic import FRAME_US, PLAIN

# No flow has another's ends the other way round, and some pairs have several.
FLOWS = [(source, 8 + (3 * source + turn // 2) % 8, 2**17) for source in range(8) for turn in range(3)]
WIDE = {"profile": "plain", "shape": {"kind": "leaf-spine", "xpus": 16, "xpus_per_leaf": 4, "spines": 3}}
FAT_TREE = {"profile": "plain", "shape": {"kind": "fat-tree", "xpus": 16, "radix": 4}}
TWO_PORTS = {
    "profile": "hpn",
    "shape": {"kind": "rail", "xpus": 16, "xpus_per_host": 2, "hosts_per_segment": 2, "spines": 3},
}
OLD_NICS = {**WIDE, "devices": [{"match": "nic0..7", "spray": False}]}
SLOW_SPINE = [{"match": "leaf*-spine0", "set": {"rate": "100Gbps"}}]
ACROSS = [(source, 4 + source, MIB) for source in range(4)]


@pytest.mark.parametrize(
    ("topology", "settings"),
    [
        (WIDE, {"transport.paths": "ecmp"}),
        (WIDE, {"transport.paths": "pinned", "shape.parallel": 2}),
        (WIDE, {"transport.paths": "ecmp", "transport.connections": 2}),
        (WIDE, {"transport.paths": "pinned", "transport.connections": 2}),
        (FAT_TREE, {"transport.paths": "ecmp"}),
        (FAT_TREE, {"transport.paths": "ecmp", "switch.hash_seed": 7}),
        (TWO_PORTS, {"transport.paths": "ecmp"}),
        (TWO_PORTS, {"transport.recovery": "go-back-n"}),
        (OLD_NICS, {}),
        ({**OLD_NICS, "overrides": SLOW_SPINE}, {"transport.paths": "weighted"}),
        (servers(16, 4, outer="rocev2", spines=0, planes=1), {}),
    ],
)
def test_flows_collide_exactly_where_frames_do(topology, settings):
    frames = sent_bytes(outcome(FLOWS, topology, settings, "timing", seed=3))
    flows = sent_bytes(outcome(FLOWS, topology, settings, seed=3))
    # Frames have acknowledgements besides, which come to far less than one queue pair's bytes.
    is_split = settings.get("transport.connections", 1) > 1
    if is_split:
        assert {each for each in flows if flows[each]} == {each for each in frames if frames[each] > 2**15}
    else:
        assert flows == pytest.approx(frames, abs=2**14)


def test_one_flow_takes_its_bytes_and_headers_and_a_round_trip():
    (end,) = ends(send([(0, 1, MIB)]))
    assert end == pytest.approx(US_PER_MIB + FRAME_US + 4, abs=0.05)


def test_a_short_flow_leaves_its_share_to_a_long_one():
    short, long = ends(send([(1, 0, 10 * MIB), (2, 0, 30 * MIB)]))
    assert short == pytest.approx(20 * US_PER_MIB, rel=0.005)
    assert long == pytest.approx(40 * US_PER_MIB, rel=0.005)


@pytest.mark.parametrize(
    ("paths", "uplinks"), [("spray", 2 * 0.25), ("adaptive", 1 + 0.25), ("weighted", 1 + 0.25)]
)
def test_a_slow_uplink_holds_spraying_back_unless_it_is_weighed(paths, uplinks):
    slow = {"overrides": [{"match": "leaf0-spine0", "set": {"rate": "25Gbps"}}], "transport.paths": paths}
    assert send(ACROSS, LEAF_SPINE, slow).time_us == pytest.approx(4 * US_PER_MIB / uplinks, rel=0.04)


@pytest.mark.parametrize(
    ("settings", "uplinks"),
    [
        ({"transport.paths": "adaptive"}, 2 * 0.25),
        ({"transport.paths": "weighted"}, 1 + 0.25),
        ({"transport.congestion": "nscc"}, 1 + 0.25),
    ],
)
def test_weights_and_marks_see_past_the_first_switch(settings, uplinks):
    slow = {"overrides": [{"match": "leaf1-spine0", "set": {"rate": "25Gbps"}}], **settings}
    assert send(ACROSS, LEAF_SPINE, slow).time_us == pytest.approx(4 * US_PER_MIB / uplinks, rel=0.04)


def test_more_queue_pairs_use_more_paths():
    thin = {"overrides": [{"match": "leaf*-spine*", "set": {"rate": "50Gbps"}}], "transport.paths": "pinned"}
    one, two = (send([(0, 4, 16 * MIB)], LEAF_SPINE, {**thin, "transport.connections": n}) for n in (1, 2))
    assert one.time_us == pytest.approx(32 * US_PER_MIB, rel=0.01)
    assert two.time_us == pytest.approx(16 * US_PER_MIB, rel=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"transport.window": "16KiB"},
        {"transport.window": "32KiB", "transport.connections": 2, "links.delay": "10us"},
        {"faults": [{"degrade": "nic0-sw0", "set": {"delay": "10us"}}]},
        {"devices": [{"match": "nic1", "mtu": 256}]},
        {"overrides": [{"match": "xpu1-nic1", "set": {"rate": "40Gbps"}}]},
        {"links.flow_control": "credits", "links.credits": 16_640},
        {"links.retry": True, "links.replay_buffer": 16_640},
    ],
    ids=str,
)
def test_what_holds_one_connection_back_does_so_as_with_frames(settings):
    flow = [(0, 1, MIB)]
    slowed = send(flow, PLAIN, settings).time_us
    assert slowed > 1.15 * send(flow).time_us
    assert slowed == pytest.approx(send(flow, PLAIN, settings, "timing").time_us, rel=0.1)


def test_a_short_message_does_not_wait_for_the_window():
    flow = [(0, 1, 8192)]
    assert send(flow, PLAIN, {"transport.window": "16KiB"}).time_us == send(flow).time_us


@pytest.mark.parametrize(
    ("classes", "first_end"),
    [([{}, {}], 4), ([{"weight": 3}, {"weight": 1}], 4 / 3), ([{"priority": 1}, {}], 1)],
)
def test_classes_share_a_link_by_priority_and_weight(classes, first_end):
    """One flow meets three others. Without classes it is one of four."""
    named = [{**classes[1], "name": "rest"}, {**classes[0], "name": "one", "match": "nic1"}]
    settings = {"qos.classes": named} if any(classes) else {}
    result = send([(source, 0, 16 * MIB) for source in range(1, 5)], PLAIN, settings)
    assert ends(result)[0] == pytest.approx(16 * first_end * US_PER_MIB, rel=0.01)
    assert result.time_us == pytest.approx(64 * US_PER_MIB, rel=0.01)


def test_many_flows_that_are_let_in_late_still_end_at_their_own_times(monkeypatch):
    flows = [(n % 7, 7 + n % 5, 3000 * (1 + n % 40), f"{900 * n}ns") for n in range(200)]
    exact = send(flows)
    monkeypatch.setattr("fabriclab.flow.transfers._FLOWS_AT_MOST_GRAIN", 1)
    coarse = send(flows)
    durations = [[flow.end_us - flow.start_us for flow in each.flows] for each in (exact, coarse)]
    assert durations[1] != durations[0]
    assert sum(durations[1]) == pytest.approx(sum(durations[0]), rel=0.03)


def test_the_readings_show_how_busy_each_link_was():
    finished = outcome([(1, 0, 8 * MIB), (2, 0, 8 * MIB)])
    readings = {device.name: device.reading for device in finished.devices}
    seconds = finished.result.time_us / 1e6
    uses = [
        8 * port.sent_bytes / port.rate / seconds
        for port in (readings["sw0"].ports[0], *readings["nic1"].ports)
    ]
    assert uses == pytest.approx([1, 0.5], rel=0.01)
    assert readings["nic0"].host_links[0].sent_bytes == pytest.approx(16 * MIB)
