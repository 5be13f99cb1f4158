"""Each case gives all the findings of a run, so that a heap of them fails as a wrong one does."""

import json
import re
import shutil
from pathlib import Path

import pytest

import fabriclab
from fabriclab.core.units import parse_size
from tests.support import cli, cli_json, write

LEAVES = {"profile": "plain", "shape": {"kind": "leaf-spine", "xpus": 6, "xpus_per_leaf": 2, "spines": 2}}
SPRAYED = LEAVES | {"transport": {"paths": "spray", "give_up": "500us"}}
PLANES = {"profile": "plain", "shape": {"kind": "single-tier", "xpus": 4, "planes": 3}}
EXCHANGE = {"collective": "alltoall", "size": "96KiB", "iters": 2}
TRAINING = {"workload": "training", "size": "4KiB", "params": {"compute": "100us"}}
ABSENT_RANK = str(Path(__file__).with_name("absent_rank.py"))


@pytest.fixture
def diagnosed(tmp_path):
    def diagnose(topology, **options):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        fabriclab.run(topology, **options, workers=0, check=False, out=tmp_path / "run")
        return fabriclab.diagnose(tmp_path / "run").findings

    return diagnose


def named(findings):
    assert all(each.evidence and each.advice for each in findings)
    return [f"{each.cause} at {each.where}" for each in findings]


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (["degrade=spine1->leaf*,loss=10%"], ["degraded-switch at spine1"]),
        (["degrade=leaf1,corrupt=10%"], ["degraded-switch at leaf1"]),
        (["degrade=spine1,latency=5us"], ["degraded-switch at spine1"]),
        (["degrade=spine1,rate=25Gbps"], ["degraded-switch at spine1"]),
        (["flap=spine1-*,at=1us,duration=2us"], ["degraded-switch at spine1"]),
        (["degrade=leaf0-spine1,loss=10%"], ["lossy-link at leaf0-spine1"]),
        (["pause=nic3,at=1us,duration=2ms"], ["hung-device at nic3"]),
        (["pause=spine0,at=1us,duration=2ms"], ["hung-device at spine0"]),
        (["pause=nic3,at=1us,duration=10us"], ["straggler at nic3"]),
        (["pause=xpu3,at=1us,duration=2ms"], ["straggler at xpu3"]),
        (["kill=manager,at=1us,duration=2us"], ["dead-manager at manager"]),
        (["kill=manager", "kill=spine0,at=1us"], ["dead-device at spine0", "dead-manager at manager"]),
        (
            ["degrade=spine1,loss=10%", "degrade=nic0-leaf0,loss=10%"],
            ["degraded-switch at spine1", "lossy-link at nic0-leaf0"],
        ),
        (["drain=spine0,standing=true"], []),
    ],
)
def test_each_fault_is_one_finding(diagnosed, faults, expected):
    assert named(diagnosed(SPRAYED, **EXCHANGE, faults=faults)) == expected


def test_a_switch_is_hung_also_if_the_job_ends_soon_by_other_planes(diagnosed):
    """Beside a job in the background, the run is read at once, long before 50 RTTs have passed."""
    noise = {"name": "noise", "workload": "permutation", "size": "4KiB", "xpus": 2, "background": True}
    jobs = [{"name": "job", "algo": "direct", "xpus": 2} | EXCHANGE, noise]
    found = diagnosed(PLANES, job={"version": 1, "jobs": jobs}, faults=["pause=sw1,at=1us,duration=20ms"])
    assert named(found) == ["hung-device at sw1"] and "still takes up none" in found[0].evidence


@pytest.mark.parametrize("drain", [True, False])
def test_a_planned_reboot_is_no_finding_but_a_later_death_is(diagnosed, drain):
    job = {"workload": "training", "size": "4KiB", "iters": 6, "params": {"compute": "100us"}}
    upgrade = {"upgrade": "spine0", "firmware": "2.11", "reboot": "20us", "drain": drain}
    assert diagnosed(SPRAYED, **job, faults=[upgrade]) == []
    found = diagnosed(SPRAYED, **job, faults=[upgrade, "kill=spine0,step=4"])
    assert named(found) == ["dead-device at spine0"]
    assert float(found[0].evidence.split("found it dead at ")[1].removesuffix(" us")) > 400


def test_two_lossy_cables_of_a_switch_with_many_sound_ones_are_two_findings(diagnosed):
    faults = ["degrade=nic1-sw0,loss=20%", "degrade=nic5-sw0,loss=20%"]
    found = diagnosed("plain", collective="alltoall", size="128KiB", iters=2, faults=faults)
    assert sorted(named(found)) == ["lossy-link at nic1-sw0", "lossy-link at nic5-sw0"]


def test_a_black_hole_beside_a_lossy_plane_is_not_put_down_to_its_nic(diagnosed):
    found = diagnosed(PLANES, **EXCHANGE, faults=["blackhole=nic2-sw1", "degrade=sw2,loss=15%"])
    assert named(found) == ["black-hole at nic2-sw1", "degraded-switch at sw2"]


def test_loss_on_all_cables_of_a_nic_is_one_finding(diagnosed):
    (finding,) = diagnosed(PLANES, **EXCHANGE, faults=["degrade=nic2-*,loss=20%"])
    assert finding.where.startswith("nic2-") and "3 of nic2's 3 cables" in finding.evidence


@pytest.mark.parametrize("buffer", [{"buffer": "64KiB"}, {"shared_buffer": "128KiB"}])
def test_an_overflow_blames_the_switch_only_below_its_planned_buffer(diagnosed, buffer):
    topology = {"profile": "plain", "shape": {"kind": "single-tier", "xpus": 5}, "switch": buffer}
    incast = {"workload": "incast", "size": "64KiB"}
    assert named(diagnosed(topology, **incast)) == ["incast at nic0"]
    fault = {"degrade": "sw0", "set": dict.fromkeys(buffer, "32KiB")}
    assert named(diagnosed(topology, **incast, faults=[fault])) == ["degraded-switch at sw0"]


@pytest.mark.parametrize("fidelity", ["full", "flow"])
@pytest.mark.parametrize("speed", [0.9, 0.3])
def test_a_slow_xpu_is_named_with_its_speed(diagnosed, fidelity, speed):
    found = diagnosed(PLANES, **TRAINING, fidelity=fidelity, faults=[f"degrade=xpu2,speed={speed}"])
    assert named(found) == ["slow-xpu at xpu2"] and f"{speed:.0%}" in found[0].evidence


def test_a_slow_xpu_that_computes_nothing_is_no_finding(diagnosed):
    with pytest.warns(UserWarning, match="slowed nothing"):
        assert diagnosed(PLANES, size="4KiB", faults=["degrade=xpu1,speed=0.5"]) == []


def two_sites(**transport):
    cables = [
        {"endpoints": ["nic0", "a"]},
        {"endpoints": ["nic1", "b"]},
        {"endpoints": ["a", "b"], "delay": "25us"},
    ]
    shape = {"kind": "custom", "xpus": 2, "switches": ["a", "b"], "cables": cables}
    return {"profile": "plain", "shape": shape, "links": {"rate": "25Gbps"}, "transport": transport}


def test_the_window_that_the_advice_gives_holds_the_path(diagnosed):
    job = {"workload": "incast", "size": "512KiB"}
    (finding,) = diagnosed(two_sites(window="32KiB"), **job)
    assert named([finding]) == ["small-window at nic1"]
    window = re.search(r"transport.window to (\w+)", finding.advice)[1]
    bandwidth_delay = 25e9 / 8 * 2 * 25e-6
    assert bandwidth_delay < parse_size(window) < 2 * bandwidth_delay
    assert diagnosed(two_sites(window=window), **job) == []


def test_a_small_window_is_no_finding_if_nothing_fills_it_or_the_receiver_is_the_limit(diagnosed):
    assert diagnosed(two_sites(window="32KiB"), workload="incast", size="16KiB") == []
    found = diagnosed("plain", workload="incast", size="256KiB", set={"transport.window": "16KiB"})
    assert "small-window" not in [each.cause for each in found]


def test_a_small_window_is_named_where_a_switch_does_the_sums(diagnosed):
    job = {"algo": "switch", "size": "64KiB", "ranks": 2}
    (finding,) = diagnosed("upn512", **job, set={"transport.window": "4KiB"})
    assert finding.cause == "small-window" and "to a switch's engine" in finding.evidence
    window = re.search(r"transport.window to (\w+)", finding.advice)[1]
    assert diagnosed("upn512", **job, set={"transport.window": window}) == []


def test_a_nic_is_hung_however_long_the_round_trip_is(diagnosed):
    found = diagnosed(two_sites(), size="4KiB", faults=["pause=nic1,duration=200us"])
    assert named(found) == ["hung-device at nic1"]


def test_a_long_hang_does_not_hide_a_slow_xpu(diagnosed):
    faults = ["degrade=xpu2,speed=0.8,duration=40us", "pause=nic0,duration=2ms"]
    assert named(diagnosed(PLANES, **TRAINING, faults=faults)) == ["hung-device at nic0", "slow-xpu at xpu2"]


@pytest.mark.parametrize(("job", "is_in_doubt"), [({"workload": "incast"}, True), ({"algo": "ring"}, False)])
def test_the_advice_says_if_the_switch_of_a_lossy_cable_is_in_doubt(diagnosed, job, is_in_doubt):
    star = {"profile": "plain", "shape": {"kind": "single-tier", "xpus": 2}}
    (finding,) = diagnosed(star, **job, size="256KiB", faults=["degrade=sw0->nic0,loss=10%"])
    assert ("sw0 sent too little on its other cables" in finding.advice) == is_in_doubt


def test_the_headroom_that_the_advice_gives_ends_the_drops(diagnosed):
    links = {"rate": "100Gbps", "length": "300m"}
    topology = {"profile": "rocev2", "shape": {"kind": "single-tier", "xpus": 3}, "links": links}
    topology |= {"switch": {"pause_above": "32KiB"}}
    job = {"workload": "incast", "size": "256KiB"}
    (finding,) = diagnosed(
        topology, **job, set={"overrides": [{"match": "nic2-sw0", "set": {"headroom": "8KiB"}}]}
    )
    assert named([finding]) == ["short-headroom at nic2-sw0"]
    headroom = re.search(r"links.headroom to (\w+)", finding.advice)[1]
    assert (
        fabriclab.run(topology, **job, workers=0, set={"links.headroom": headroom}).counters.congestion_drops
        == 0
    )


def test_a_starved_class_is_named_for_as_long_as_the_other_had_the_wire(diagnosed, tmp_path):
    classes = [{"name": "bulk"}, {"name": "urgent", "match": "nic1", "priority": 1}]
    topology = {"shape": {"kind": "single-tier", "xpus": 3}, "links": {"rate": "10Gbps"}}
    flows = write(tmp_path, "f.csv", "src,dst,size,start\n1,0,500kB,0\n2,0,4KiB,100us\n")
    (finding,) = diagnosed(topology | {"qos": {"classes": classes}}, flows=flows)
    assert named([finding]) == ["starved-class at nic0-sw0"] and "class 'bulk'" in finding.evidence
    starved_us = float(re.search(r"none for ([\d.]+) us", finding.evidence)[1])
    assert starved_us == pytest.approx(500e3 * 8 / 10e9 * 1e6 - 100, rel=0.05)


@pytest.mark.parametrize(("uplink", "is_named"), [("100Gbps", True), ("400Gbps", False)])
def test_an_order_that_crosses_racks_is_named_if_it_crowds_their_cable(diagnosed, uplink, is_named):
    shape = LEAVES["shape"] | {"xpus": 4, "spines": 1, "uplinks": {"rate": uplink}}
    topology = LEAVES | {"shape": shape, "links": {"rate": "100Gbps"}}

    def with_order(xpus):
        ring = {"name": "ring", "collective": "allreduce", "algo": "ring", "size": "64KiB", "xpus": xpus}
        return diagnosed(topology, job={"version": 1, "jobs": [ring]})

    found = with_order([0, 2, 1, 3])
    assert [each.cause for each in found] == ["rank-order"] * is_named
    assert all("[xpu0, xpu1, xpu2, xpu3]" in each.advice for each in found)
    assert with_order([1, 0, 3, 2]) == []


@pytest.mark.parametrize("way", ["returns", "receives", "differs"])
def test_a_rank_that_never_joins_a_reduction_is_named(diagnosed, way):
    found = diagnosed("upn512", program=ABSENT_RANK, ranks=4, params={"absent": 2, "step": 1, "way": way})
    assert named(found) == ["missing-rank at xpu2"] and "3 of 4 ranks" in found[0].evidence


def test_a_rank_that_a_fault_keeps_from_a_reduction_is_not_blamed(diagnosed):
    found = diagnosed("upn512", program=ABSENT_RANK, ranks=4, faults=["down=nic2-*,at=1us"])
    assert named(found) == ["link-down at nic2-sw0"]


def test_a_reading_of_a_class_that_the_plan_lacks_is_refused(diagnosed, tmp_path):
    diagnosed(PLANES, size="1KiB")
    path = tmp_path / "run/observed.json"
    observed = json.loads(path.read_text())
    starvation = {"channel": 0, "traffic_class": 1, "served_class": 9, "time": 10**12}
    observed["lives"][0]["reading"]["starvations"] = [starvation]
    path.write_text(json.dumps(observed))
    done = cli("diagnose", path.parent)
    assert done.returncode == 2 and "a class that the plan lacks" in done.stderr


def test_a_drill_can_expect_a_finding_at_the_manager(tmp_path):
    drill = (
        "topology: plain\njob: {size: 4KiB}\nfaults: [kill=manager]\nexpect: {diagnosis: {where: manager}}"
    )
    assert cli("drill", write(tmp_path, "d.yaml", drill), "--workers=0").returncode == 0


def test_a_recovery_bound_shorter_than_the_managers_reaction_is_not_met(tmp_path):
    """The step under way ends within 1 us of the death, but the next waits 30 us for new routes."""
    job = "topology: rocev2\njob: {collective: alltoall, size: 128KiB, iters: 4}\n"
    drill = job + "faults: ['kill=spine0,at=20us']\nexpect: {recovery: {max: 1us}}"
    (report,) = cli_json("drill", write(tmp_path, "d.yaml", drill), "--workers=0")["drills"]
    assert not report["ok"] and report["result"]["ok"] and report["recovery_us"] > 30
