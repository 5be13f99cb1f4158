"""One pool for all of a switch's queues, with dynamic thresholds."""

import statistics

import pytest

import fabriclab
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.loading.load import changed_topology, load_topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.switchd.egress import Egress
from tests.support import fingerprint, servers
from tests.traffic import FRAME, MIB, PLAIN, incast, send

PORTS = 16
POOL = 128 * FRAME
SHARED = {"switch.shared_buffer": POOL}
PFC = {"links.flow_control": "pfc"}


def changes(settings):
    return [(key, Document.of(value, "set")) for key, value in settings.items()]


def loaded(topology, settings=()):
    return load_topology(topology, changes(dict(settings)))


@pytest.fixture
def depths(monkeypatch):
    """The depth of its queue after each data frame's arrival at the switch."""
    seen = []
    admit = Egress.admit

    def watched(egress, frame, ingress):
        is_admitted = admit(egress, frame, ingress)
        if frame.is_data:
            seen.append(egress.queued_bytes[frame.traffic_class])
        return is_admitted

    monkeypatch.setattr(Egress, "admit", watched)
    return seen


def test_it_absorbs_an_incast_that_the_same_memory_in_equal_queues_drops():
    flows = incast(7, 8 * 4096)
    static = send(flows, {"switch.buffer": POOL // PORTS}, workers=0)
    shared = send(flows, SHARED, workers=0)
    assert static.counters.congestion_drops > 0 == shared.counters.congestion_drops
    assert shared.time_us < static.time_us


@pytest.mark.parametrize(("alpha", "congested"), [(1, 1), (1, 4), (0.25, 2), (4, 1), (4, 3)])
def test_congested_queues_settle_at_the_closed_form(depths, alpha, congested):
    flows = [(4 + 2 * target + sender, target, MIB) for target in range(congested) for sender in range(2)]
    # The windows are so wide that the senders never let up.
    result = send(flows, SHARED | {"switch.alpha": alpha, "transport.window": "4MiB"}, workers=0)
    first_copies = 2 * 256 * congested
    steady = depths[first_copies // 2 : first_copies * 9 // 10]
    expected = alpha * POOL / (1 + congested * alpha)
    assert result.counters.congestion_drops
    assert statistics.fmean(steady) == pytest.approx(expected, abs=FRAME)
    # Each frame that comes or goes moves the threshold by alpha frames.
    assert (min(steady), max(steady)) == pytest.approx((expected, expected), abs=(1.5 + alpha) * FRAME)


def test_the_largest_alpha_does_not_overfill_the_pool(depths):
    send(incast(4, MIB // 4), SHARED | {"switch.alpha": 128, "transport.window": "1MiB"}, workers=0)
    assert POOL - 2 * FRAME <= max(depths) <= POOL


def test_a_frame_above_the_threshold_is_trimmed(depths):
    result = send(incast(7, MIB // 8), SHARED | {"switch.trim": True}, workers=0)
    assert result.counters.trimmed > 0 == result.counters.congestion_drops
    assert max(depths) == pytest.approx(POOL / 2, abs=2 * FRAME)


@pytest.mark.parametrize("senders", [2, 6])
def test_pfc_pauses_each_ingress_at_the_dynamic_threshold(depths, senders):
    settings = SHARED | PFC | {"transport.window": "4MiB", "links.delay": "10ns"}
    result = send(incast(senders, MIB), settings, workers=0)
    assert result.counters.pauses > 0 == result.counters.congestion_drops
    assert max(depths) == pytest.approx(senders * POOL / (1 + senders), abs=2 * senders * FRAME)


def test_a_given_pause_threshold_stays_static(depths):
    settings = SHARED | PFC | {"switch.pause_above": 8 * FRAME, "links.delay": "10ns"}
    send(incast(2, MIB // 4), settings | {"transport.window": "4MiB"}, workers=0)
    assert max(depths) == pytest.approx(2 * 8 * FRAME, abs=4 * FRAME)


@pytest.mark.parametrize("flow_control", ["pfc", "credits"])
@pytest.mark.parametrize(
    "settings",
    [{"switch.alpha": 16}, {"switch.alpha": "1/128"}, {"transport.burst": 8}, {"links.retry": True}],
    ids=str,
)
def test_a_lossless_fabric_stays_lossless(flow_control, settings):
    settings = SHARED | {"links.flow_control": flow_control, "transport.window": "1MiB"} | settings
    result = send(incast(12, MIB // 8), settings, workers=0)
    assert result.counters.congestion_drops == result.counters.retransmitted == 0


def test_dynamic_pauses_are_no_storm(tmp_path):
    result = send(incast(12, MIB // 8), SHARED | PFC, workers=0, out=tmp_path)
    causes = {each["cause"] for each in fabriclab.diagnose(tmp_path).to_json()["findings"]}
    assert result.counters.pauses and "pfc-storm" not in causes


def test_the_defaults_go_by_what_a_queue_is_sure_to_get():
    assured = POOL // (1 + PORTS)
    marking = Blueprint(loaded(PLAIN, SHARED | {"transport.congestion": "dcqcn"}), seed=0)
    assert marking.devices[-1].ports[0].ecn == (int(0.2 * assured), int(0.8 * assured))
    bursts = Blueprint(loaded(PLAIN, {"switch.shared_buffer": "1MiB", "transport.burst": "auto"}), seed=0)
    assert bursts.fabric.networks[0].transport.burst == MIB // (1 + PORTS) // 4 // 4096


def test_give_up_allows_for_a_queue_that_fills_the_pool():
    give_ups = [
        Blueprint(loaded(PLAIN, {key: "1GiB"}), seed=0).fabric.give_up
        for key in ("switch.buffer", "switch.shared_buffer")
    ]
    assert give_ups[0] == give_ups[1] > Blueprint(loaded(PLAIN), seed=0).fabric.give_up


def limits(topology):
    return [switch.queue_limit() for switch in topology.switches.values()]


def test_the_higher_layer_says_whether_the_buffer_is_shared():
    file = {"profile": "rocev2", "switch": {"shared_buffer": "2MiB"}}
    shared = loaded(file)
    assert set(limits(shared)) == {MIB} and list(advice_on(shared)) == []
    assert limits(changed_topology(shared)) == limits(shared)
    assert set(limits(loaded(file, {"switch.buffer": 50_000}))) == {50_000}
    assert set(limits(changed_topology(shared, changes({"switch.buffer": 50_000})))) == {50_000}


def test_overrides_and_the_scale_up_network_have_their_own():
    overrides = [
        {"match": "upsw0", "set": {"buffer": 50_000}},
        {"match": "upsw1", "set": {"alpha": 3}},
    ]
    topology = loaded(servers() | {"overrides": overrides}, {"scale_up.switch.shared_buffer": 400_000})
    by_name = {topology.wiring.names[at]: each.queue_limit() for at, each in topology.switches.items()}
    assert [by_name[name] for name in ("upsw0", "upsw1", "upsw2", "spine0")] == [
        50_000,
        300_000,
        200_000,
        MIB,
    ]


def test_both_in_one_command_are_refused_and_in_one_file_the_shared_one_wins():
    with pytest.raises(fabriclab.ConfigError, match=r"switch\.buffer: .*shared_buffer.*leave one out"):
        loaded("plain", SHARED | {"switch.buffer": "1MiB"})
    topology = loaded({"switch": {"buffer": "1MiB", "shared_buffer": POOL}})
    assert limits(topology) == [POOL // 2] and "leave one out" in topology.notes[0]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"switch.shared_buffer": 100}, "switch.shared_buffer: 100 bytes cannot hold one frame"),
        ({"switch.alpha": 0}, "switch.alpha: expected a number from 0.0078125 to 128"),
        ({"switch.alpha": "1/0"}, "switch.alpha: expected a number"),
        ({"switch.alpha": True}, "switch.alpha: expected a number"),
    ],
)
def test_bad_figures_are_refused(settings, told):
    with pytest.raises(fabriclab.ConfigError, match=told):
        loaded("plain", settings)


def test_alpha_alone_gets_a_warning():
    (warning,) = advice_on(loaded("plain", {"switch.alpha": 2}))
    assert "switch.alpha does nothing without switch.shared_buffer" in warning


@pytest.mark.slow
def test_a_run_with_every_knob_is_the_same_in_any_placement():
    settings = SHARED | PFC | {"links.mtu": 4096, "transport.congestion": "dcqcn"}
    settings |= {"transport.dcqcn": {"f": 1, "rai": "2Gbps", "increase_interval": "1rtt"}}
    runs = [send(incast(5, MIB // 4), settings, workers=workers) for workers in (0, 2)]
    assert fingerprint(runs[0]) == fingerprint(runs[1])
