"""The compatibility matrix acts on the versions that neighbours have heard."""

import pytest

from fabriclab import ConfigError
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.planning.admission import require_admitted
from tests.orchestrator.topology.bring_up.fabrics import (
    HEADER,
    LEAVES,
    MTU,
    found,
    load,
    muted,
    per_frame,
    put,
    wire_ns,
)
from tests.support import run, write


def old(device, **rule):
    devices = [{"match": "*", "firmware": "2.10"}, {"match": device, "firmware": "2.9"}]
    return {"devices": devices, "compatibility": [{"firmware": "<2.10", **rule}]}


@pytest.mark.parametrize(
    ("conditions", "fitting"),
    [
        ("<2.10", ["2", "2.9"]),
        ("2.0", ["2"]),
        ("2.*", ["2", "2.9", "2.10", "2.10.1"]),
        (">2.9,<=2.10", ["2.10"]),
        ("!=2.10,>=2.9", ["2.9", "2.10.1", "20"]),
    ],
)
def test_versions_compare_part_by_part(conditions, fitting):
    versions = [None, "2", "2.9", "2.10", "2.10.1", "20"]
    assert [each for each in versions if satisfies(each, conditions)] == fitting


def test_a_quarantined_xpu_is_refused_and_the_others_run():
    settings = old("nic7", action="quarantine")
    with pytest.raises(ConfigError, match=r"xpu7 is not admitted: nic7 is quarantined for firmware 2\.9"):
        require_admitted(load(settings), range(8))
    require_admitted(load(settings), range(7))
    assert run(set=settings, ranks=7, size="4KiB").counters.switch_reductions


def test_the_xpus_behind_a_quarantined_switch_are_cut_off():
    topology = load(LEAVES | old("leaf1", action="quarantine"))
    require_admitted(topology, range(4))
    with pytest.raises(ConfigError, match="xpu4 is cut off from xpu3: leaf1 is quarantined"):
        require_admitted(topology, [3, 4])


def test_leaves_with_no_spine_left_serve_only_their_own():
    topology = load(LEAVES | old("spine*", action="quarantine"))
    require_admitted(topology, range(4, 8))
    with pytest.raises(ConfigError, match=r"cut off .*spine0 is quarantined .*, and spine1 is quarantined"):
        require_admitted(topology, range(8))


def test_a_quarantined_switch_is_routed_around_and_no_mend_lets_it_back(tmp_path):
    settings = {"shape.planes": 2} | old("sw1", action="quarantine")
    assert per_frame(tmp_path, {"shape.planes": 2})[1] == wire_ns(MTU + HEADER, 800)
    for faults in ([], ["up=*", "restart=sw1"]):
        assert per_frame(tmp_path, settings, *faults)[1] == wire_ns(MTU + HEADER, 400)


def test_a_degraded_rate_sets_the_time(tmp_path):
    settings = old("nic0", action="degrade", rate="100Gbps")
    assert per_frame(tmp_path, settings)[1] == wire_ns(MTU + HEADER, 100)


def test_without_its_engine_the_hosts_reduce():
    assert run(set=old("nic0", action="degrade", without="engine"), size="4KiB").counters.switch_reductions
    assert not run(set=old("sw0", action="degrade", without="engine"), size="4KiB").counters.switch_reductions


def test_without_retry_the_transport_repairs(tmp_path):
    drop = {"drop": "nic0->sw0", "nth": 5}
    for device, resent in (("nic2", 0), ("nic0", 1)):
        settings = {"links.retry": True} | old(device, action="degrade", without="retry")
        assert put(tmp_path, settings, drop).counters.retransmitted == resent


def test_a_rule_for_a_pair_acts_only_on_their_cables():
    rule = {"match": "sw0", "firmware": "2.10", "neighbour": "2.9", "action": "degrade", "rate": "100Gbps"}
    links = load(old("nic3", **rule)).links
    assert [channel for channel, link in enumerate(links) if link.rate == 100 * 10**9] == [6, 7]


def test_the_last_rule_wins_so_a_list_can_say_who_is_allowed():
    rules = [{"action": "quarantine"}, {"firmware": "2.*", "action": "admit"}]
    topology = load({"devices": [{"match": ["sw0", "nic0..6"], "firmware": 2}], "compatibility": rules})
    assert found(topology, "quarantined") == ["nic7, for no stated firmware (compatibility[0])"]


def test_without_its_frames_a_version_is_not_learnt():
    settings = LEAVES | old("spine0", action="quarantine")
    assert found(load(settings, muted("spine0->leaf0")), "quarantined")
    assert not found(load(settings, muted("spine0->*")), "quarantined")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("devices: [{match: sw0, firmware: 2.10}]", r"devices\[0\].firmware: .*put the version in quotes"),
        ("devices: [{match: sw0, firmware: new}]", "is not a version"),
        ("devices: [{match: sw9, firmware: 1}]", "matches no device"),
        ("devices: [{match: sw0, mtu: 1024}]", "mtu: is for NICs"),
        ("devices: [{match: sw0}]", "says nothing"),
        ("devices: [{match: nic0, rates: []}]", "rates: is empty"),
        ("devices: [{match: nic0, controllers: [reno]}]", "not known"),
        ("compatibility: [{firmware: 2.10, action: admit}]", "put the version in quotes"),
        ("compatibility: [{firmware: '~2', action: admit}]", "not a range of versions"),
        ("compatibility: [{firmware: 2}]", "action: is missing"),
        ("compatibility: [{action: degrade}]", "degrade needs"),
        ("compatibility: [{action: admit, rate: 1Gbps}]", "it is for degrade"),
        ("links: {training: maybe}", "is no outcome"),
        ("faults: [{degrade: '*', set: {training: fail}}]", "cannot change during a job"),
    ],
)
def test_bad_input_names_its_line(tmp_path, line, message):
    with pytest.raises(ConfigError, match=rf"t\.yaml:2: .*{message}"):
        load_topology(write(tmp_path, "t.yaml", f"version: 1\n{line}\n"))
