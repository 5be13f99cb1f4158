"""The manager learns the wiring from frames, and the job runs on what it learnt."""

import json

import pytest

from fabriclab import ConfigError
from fabriclab.model.trees import trees_for
from fabriclab.orchestrator.cluster.live_faults import read_live
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.records.folder import load_run
from fabriclab.orchestrator.run.launch import RunOptions
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.planning.admission import require_admitted
from tests.orchestrator.topology.bring_up.fabrics import LEAVES, SWAP, found, load, muted, per_frame
from tests.support import cli, events, fingerprint, run

NAMED = [
    "planned nic0-leaf0 (ports 0 and 0), found nic0-leaf1 (ports 0 and 0)",
    "planned nic4-leaf1 (ports 0 and 0), found nic4-leaf0 (ports 0 and 0)",
]


def test_two_swapped_cables_are_named_exactly():
    result = run(set=LEAVES, faults=["miswire=[leaf1-nic4,nic0-leaf0]"], size="4KiB")
    assert [(each.time_us, each.what) for each in events(result, "miswired")] == [(0, each) for each in NAMED]
    assert list(advice_on(load(LEAVES, SWAP))) == [f"miswired: {each}" for each in NAMED]


def test_a_swap_on_one_switch_is_told_by_its_ports():
    assert found(load({}, {"miswire": ["nic2-sw0", "nic5-sw0"]}), "miswired") == [
        "planned nic2-sw0 (ports 0 and 2), found nic2-sw0 (ports 0 and 5)",
        "planned nic5-sw0 (ports 0 and 5), found nic5-sw0 (ports 0 and 2)",
    ]


def test_a_second_swap_can_undo_the_first():
    assert list(advice_on(load(LEAVES, SWAP, SWAP))) == []


@pytest.mark.parametrize(("dst", "planned", "swapped"), [(1, 2, 4), (5, 4, 2)])
def test_routes_follow_the_wiring_that_was_found(tmp_path, dst, planned, swapped):
    assert per_frame(tmp_path, LEAVES, dst=dst)[0] == planned
    assert per_frame(tmp_path, LEAVES, SWAP, dst=dst)[0] == swapped


def test_trees_follow_it_too():
    assert trees_for(load(LEAVES, SWAP).engines, range(8))[0].branches == [[0, 5, 6, 7], [1, 2, 3, 4]]


def test_without_the_frames_the_swap_is_not_learnt():
    topology = load(LEAVES, SWAP, muted("nic0-*"))
    assert found(topology, "miswired") == NAMED[1:]
    with pytest.raises(ConfigError, match="xpu0 is cut off from xpu1: no frame was heard on nic0-leaf0"):
        require_admitted(topology, range(8))


@pytest.mark.parametrize("fault", [{"down": "leaf0->spine0"}, {"kill": "spine0"}, {"partition": "spine0"}])
def test_only_a_standing_fault_hides_a_cable(fault):
    assert "leaf0-spine0" in found(load(LEAVES, SWAP, fault | {"standing": True}), "unheard")[0]
    assert not found(load(LEAVES, SWAP, fault), "unheard")


def test_unheard_cables_withdraw_trees_but_keep_the_order_of_additions():
    faults = [SWAP, muted(["leaf0-spine0", "leaf1-spine1"]), muted("leaf1-spine2")]
    settings = LEAVES | {"shape.spines": 4}
    assert load(settings, *faults).engines == load(settings, SWAP).engines
    counters = run(set=settings, faults=faults, size="16KiB", algo="switch").counters
    assert counters.switch_reductions and not (counters.lost or counters.host_fallbacks)


def test_loss_and_corruption_delay_bring_up_but_teach_nothing_false():
    clean, rough = load(LEAVES, SWAP), load(LEAVES | {"links.loss": 0.2, "links.corrupt": 0.2}, SWAP)
    assert found(rough, "miswired") == NAMED and not rough.survey.shut
    assert found(clean, "discovered")[0].endswith(" ns)") and found(rough, "discovered")[0].endswith(" us)")


def test_there_is_no_bring_up_with_nothing_to_learn():
    assert load(LEAVES).survey.findings == []
    quiet = {"devices": [{"match": "*", "firmware": 1}]}
    assert fingerprint(run(set=quiet, size="4KiB")) == fingerprint(run(size="4KiB"))


@pytest.mark.slow
def test_it_repeats_in_other_processes_and_from_a_run_folder(tmp_path):
    settings = LEAVES | {
        "links.training_failure": 0.4,
        "manager.seed": 3,
        "devices": [{"match": "nic1", "firmware": "2.10", "mtu": 512, "selective": False}],
        "compatibility": [{"firmware": "2.10", "action": "degrade", "rate": "50Gbps"}],
    }
    options = {"set": settings, "faults": [SWAP], "size": "16KiB"}
    first = run(**options, out=tmp_path / "run")
    assert events(first, "slowed") and events(first, "degraded")
    again = load_run(tmp_path / "run", RunOptions(workers=2), str).run.execute().result
    assert (fingerprint(again), again.timeline) == (fingerprint(first), first.timeline)


def test_check_reports_it():
    done = cli("check", "plain", "--json", "--fault", "miswire=[nic0-sw0,nic1-sw0]")
    assert len(json.loads(done.stdout)["warnings"]) == done.stderr.count("warning: miswired: planned") == 2


def test_a_standing_cluster_refuses_it():
    with pytest.raises(ConfigError, match="cannot be a live fault"):
        read_live(Document.of(SWAP, "fault"), load(LEAVES), None)


@pytest.mark.parametrize(
    ("settings", "fault", "message"),
    [
        (LEAVES, {"miswire": "nic0-leaf0"}, r"names 1; write it like \[nic0-leaf0, nic4-leaf1\]"),
        (LEAVES, {"miswire": "nic*-leaf0"}, "names 4"),
        (LEAVES, SWAP | {"at": "2us"}, "at: cables are swapped before the job"),
        (LEAVES, SWAP | {"duration": "2us"}, "does not go with miswire"),
        (LEAVES, {"miswire": ["nic0-leaf0", "leaf0-spine0"]}, "would cable leaf0 to itself"),
        ({"shape.planes": 2}, {"miswire": ["nic0-sw0", "nic1-sw1"]}, "leaves xpu. no path to xpu."),
        ({"shape.kind": "torus"}, {"miswire": ["nic0-r0", "nic1-r1"]}, "inside a chip"),
    ],
)
def test_bad_swaps_are_refused(settings, fault, message):
    with pytest.raises(ConfigError, match=message):
        load(settings, fault)
