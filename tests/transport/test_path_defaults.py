"""Windows, timeouts, thresholds and the choice of algorithm follow from the paths that are used."""

import numpy as np
import pytest

import fabriclab
from fabriclab.orchestrator.manager.manager import Manager
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.transport.congestion.controller import Ack, NetworkPath
from fabriclab.transport.congestion.dcqcn import Dcqcn
from fabriclab.transport.congestion.nscc import Nscc
from tests.support import cli, write
from tests.traffic import FRAME, FRAME_US, MIB, PLAIN, custom, incast, send


def with_a_far_host(profile, delay):
    cables = [{"endpoints": [f"nic{i}", "here" if i < 3 else "there"]} for i in range(4)]
    cables.append({"endpoints": ["here", "there"], "delay": delay, "rate": "100Gbps"})
    return {
        "profile": profile,
        "shape": {"kind": "custom", "xpus": 4, "switches": ["here", "there"], "cables": cables},
    }


async def local_incast(xpu):
    if xpu.rank in (1, 2):
        await xpu.send(0, np.ones(2**16, np.int64))
    elif xpu.rank == 0:
        await xpu.recv_any()
        await xpu.recv_any()


@pytest.mark.parametrize("profile", ["plain", "rocev2", "uec", "tcp"])
@pytest.mark.parametrize(
    "job",
    [
        {"program": local_incast, "set": {"links.loss": 0.02}},
        {"size": "768KiB", "ranks": 3, "set": {"switch.reduce_slots": 0}},
        {"size": 96, "ranks": 3, "faults": ["down=nic1-here"], "check": False},
    ],
    ids=["an idle rank", "the choice of algorithm", "giving up"],
)
def test_a_far_idle_host_changes_nothing(profile, job):
    near, far = (fabriclab.run(with_a_far_host(profile, delay), **job) for delay in ("1us", "5ms"))
    assert (near.digest, near.time_us) == (far.digest, far.time_us)


def test_a_far_host_gets_a_window_that_fills_its_own_path():
    fabric = custom(3, ["nic0-a", "nic1-a", "a-b", "nic2-b"])
    far = {"overrides": [{"match": "a-b", "set": {"delay": "50us"}}]}
    assert send([(0, 2, 4 * MIB)], far, fabric).time_us == pytest.approx(1024 * FRAME_US + 104, rel=0.01)


def test_a_paths_round_trip_is_the_sum_of_its_own_cables_and_switches():
    fabric = custom(
        4, ["nic0-a", "nic1-a-25", "a-b-50", "a-c", "c-d", "b-d", "nic2-d", "nic3-nic0", "nic3-b"]
    )
    fabric["switch"] = {**fabric["switch"], "latency": "300ns"}
    paths = path_map_of(load_topology(fabric))

    def closed_form(*gbps):
        return sum(2e6 + (FRAME + 64) * 8e3 / rate for rate in gbps) + (len(gbps) - 1) * 0.6e6

    for ends, rates in {(0, 1): (100, 25), (0, 2): (100, 50, 100, 100), (0, 3): (100,)}.items():
        assert paths.between(*ends) == paths.between(*reversed(ends))
        assert paths.between(*ends).rtt_ps == pytest.approx(closed_form(*rates))
    assert paths.between(0, 2).switches_choose and not paths.between(0, 1).is_multipath


def test_a_detour_that_is_longer_than_give_up_is_waited_for(monkeypatch):
    fabric = custom(2, ["nic0-a", "a-b", "nic1-b", "a-far", "far-b"])
    job = [(0, 1, 4096)], {"overrides": [{"match": "a-far", "set": {"delay": "8ms"}}]}, fabric
    assert send(*job, faults=["down=a-b"]).time_us > 16_000
    monkeypatch.setattr(Manager, "_give_up_around", lambda *_: 0)
    assert not send(*job, faults=["down=a-b"], check=False).ok


@pytest.mark.parametrize("lossless", [{"switch.pause_above": "24KiB"}, {"links.credits": "24KiB"}], ids=str)
def test_default_marks_come_before_flow_control_stops_the_senders(lossless):
    control = "credits" if "links.credits" in lossless else "pfc"
    keys = lossless | {"links.flow_control": control, "transport.congestion": "dcqcn"}
    assert send(incast(2, MIB), keys).counters.marked > 0
    assert send(incast(2, MIB), keys | {"switch.ecn": ["200KiB", "800KiB"]}).counters.marked == 0


@pytest.mark.parametrize(("least", "warns"), [("47KiB", False), ("48KiB", True)])
def test_check_warns_of_marks_that_flow_control_keeps_out_of_reach(least, warns):
    switch = {**PLAIN["switch"], "pause_above": "24KiB", "ecn": [least, "1MiB"]}
    topology = load_topology({**PLAIN, "switch": switch, "links": {"flow_control": "pfc"}})
    assert any("paused but never marked" in each for each in advice_on(topology)) == warns


@pytest.mark.parametrize(
    ("setting", "mend"),
    [
        ("links.credits=1MiB", "links.flow_control=credits"),
        ("links.headroom=1MiB", "links.flow_control=pfc"),
        ("links.replay_buffer=1MiB", "links.retry=true"),
        ("links.flit_overhead=8", "links.flit=256"),
        ("switch.pause_above=1MiB", "links.flow_control=pfc"),
        ("qos.watchdog=1ms", "links.flow_control=credits"),
        ("switch.ecn_probability=0.5", "transport.congestion=dcqcn"),
        ("host.small_rate=1Gbps", "host.step_cost=1us"),
    ],
)
def test_a_setting_that_nothing_reads_is_named_where_it_was_given(setting, mend):
    def advice(*settings):
        pairs = (each.split("=") for each in settings)
        document = {"version": 1}
        for key, value in pairs:
            section, name = key.split(".")
            document.setdefault(section, {})[name] = value
        return list(advice_on(load_topology(document)))

    (warning,) = advice(setting)
    assert f"{setting.partition('=')[0]} does nothing without" in warning
    assert advice(setting, mend) == []


def test_the_warning_has_the_line_and_spares_what_a_bundled_profile_gave(tmp_path):
    file = write(
        tmp_path,
        "t.yaml",
        "profile: ualink\nlinks: {flit: 0}\noverrides:\n  - {match: nic0-sw0, set: {headroom: 0}}",
    )
    (warning,) = cli("check", file).stderr.splitlines()
    assert "t.yaml:4: links.headroom does nothing" in warning


def test_a_controller_that_the_job_never_uses_is_warned_of():
    job = {"size": "16KiB", "ranks": 2, "set": {"transport.congestion": "nscc"}}
    with pytest.warns(UserWarning, match="transport.congestion steered nothing"):
        fabriclab.run("plain", **job)
    assert not fabriclab.run("plain", algo="ring", **job).warnings


PATH = NetworkPath(rate=10**11, round_trip=12e-6, frame=4160, trims=True)


def ack(now, round_trip=12e-6, marked=False):
    return Ack(now, size=4160, round_trip=round_trip, delay=0, marked=marked, hops=(), in_flight=0)


def test_nsccs_largest_window_follows_the_least_round_trip_that_it_has_seen():
    controller = Nscc(PATH)
    for count in range(1000):
        controller.on_ack(ack(count * 1e-6, round_trip=4e-6))
    assert controller.window == pytest.approx(1.5 * 4e-6 * 10**11 / 8)


def test_dcqcn_keeps_a_mark_that_comes_inside_its_decrease_interval():
    controller = Dcqcn(PATH)
    for each in (ack(0, marked=True), ack(20e-6, marked=True), ack(37e-6)):
        controller.on_ack(each)
    assert controller.rate == pytest.approx(10**11 / 4)


def test_a_slow_idle_host_does_not_slow_an_engine_that_has_a_rate():
    slow = {"overrides": [{"match": "nic7-sw*", "set": {"rate": "25Gbps"}}]}
    times = [fabriclab.run("nvlink", ranks=6, size="96KiB", set=keys).time_us for keys in ({}, slow)]
    assert times[0] == times[1]
