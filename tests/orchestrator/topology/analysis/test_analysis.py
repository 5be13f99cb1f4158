"""What `check` works out, against closed forms and against trying every loss."""

import itertools
import random
import time

import networkx as nx
import pytest

import fabriclab
from fabriclab.core.errors import ConfigError
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.topology.analysis.bill_of_materials import bill_of
from fabriclab.orchestrator.topology.analysis.bisection import bisection_of
from fabriclab.orchestrator.topology.analysis.diameter import diameter_of
from fabriclab.orchestrator.topology.analysis.weak_points import weak_points_of
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import counted

RATE = 400 * 10**9


def fabric(kind, xpus, overrides=(), **shape):
    links = {"rate": "400Gbps", "optics": "fro"}
    return load_topology(
        {"shape": {"kind": kind, "xpus": xpus, **shape}, "links": links, "overrides": overrides}
    )


def checked(name, *changes, as_json=True):
    result = fabriclab.check(name, set=changes)
    return result.to_json() if as_json else f"{result}\n"


@pytest.mark.parametrize(
    ("kind", "xpus", "shape", "cut", "longest", "weak_switches", "weak_cables"),
    [
        ("single-tier", 16, {}, 8, 2, 1, 16),
        ("single-tier", 15, {"parallel": 2}, 7 * 2, 2, 1, 0),
        ("single-tier", 16, {"planes": 3}, 8 * 3, 2, 0, 0),
        ("leaf-spine", 32, {"xpus_per_leaf": 8, "spines": 2}, 2 * 2, 4, 4, 32),
        ("leaf-spine", 32, {"xpus_per_leaf": 8, "spines": 1}, 2, 4, 4 + 1, 32 + 4),
        ("leaf-spine", 16, {"xpus_per_leaf": 4, "spines": 8}, 8, 4, 4, 16),
        ("fat-tree", 16, {"radix": 4}, 16 // 2, 6, 8, 16),
        ("fat-tree", 64, {"radix": 4, "oversubscription": 4}, 64 // 2 // 4, 6, 8, 64),
        # Twice the cross-section of the longest side, which is not the one that the numbering cuts.
        ("torus", 32, {"dims": [8, 4]}, 2 * 4, 4 + 2, 0, 0),
        ("torus", 64, {"dimensions": 3}, 2 * 16, 3 * 2, 0, 0),
        ("torus", 25, {}, 2 * 5 + 2, 2 + 2, 0, 0),
        # Each of 8 rows of 4 is cut into 2 and 2, all joined.
        ("mesh", 32, {"dims": [4, 8]}, 8 * 2 * 2, 2, 0, 0),
        ("mesh", 16, {"spares": 1}, 4 * 2 * 2, 2, 0, 0),
        ("mesh", 2, {"dimensions": 1}, 1, 1, 0, 1),
        # An xPU does not pass on its host's traffic, so a lone ToR and its cables are single points.
        ("rail", 32, {"hosts_per_segment": 2, "spines": 2}, 16, 4, 16, 32),
        ("rail", 32, {"hosts_per_segment": 2, "spines": 1, "tors": 2, "planes": 2}, 8 * 2, 4, 0, 0),
    ],
)
def test_closed_forms(kind, xpus, shape, cut, longest, weak_switches, weak_cables):
    topology = fabric(kind, xpus, **shape)
    assert bisection_of(topology).rate == cut * RATE
    assert diameter_of(topology.wiring).longest.cables == longest
    kinds = [each.kind for each in weak_points_of(topology.wiring)]
    assert (kinds.count("switch"), kinds.count("cable")) == (weak_switches, weak_cables)


@pytest.mark.parametrize("xpus", [8, 16])
def test_the_bisection_finds_halves_that_the_numbering_hides(xpus):
    cables = [{"endpoints": [f"nic{nic}", "ab"[nic % 2]]} for nic in range(xpus)] + [
        {"endpoints": ["a", "b"]}
    ]
    found = bisection_of(fabric("custom", xpus, switches=["a", "b"], cables=cables))
    assert (found.rate, found.half, found.tried_every_half) == (RATE, list(range(0, xpus, 2)), xpus == 8)


def test_the_bisection_puts_slow_cables_on_one_side():
    slow = [{"match": ["nic0->sw0", "nic15-sw0"], "set": {"rate": "100Gbps"}}]
    assert bisection_of(fabric("single-tier", 16, slow)).rate == 6 * RATE + 2 * RATE // 4


def tangles(count):
    rng = random.Random(7)
    while count:
        xpus, switches = rng.randint(2, 5), [f"s{each}" for each in range(rng.randint(1, 7))]
        ends = [[f"nic{nic}", rng.choice(switches)] for nic in range(xpus) for _ in range(rng.randint(1, 2))]
        ends += [rng.sample(switches, 2) for _ in range(rng.randint(0, 2 * len(switches) - 2))]
        ends += [[f"nic{nic}" for nic in rng.sample(range(xpus), 2)] for _ in range(rng.randint(0, 3))]
        try:
            wiring = fabric("custom", xpus, switches=switches, cables=[{"endpoints": e} for e in ends]).wiring
        except ConfigError:
            continue
        if not wiring.has_relays:
            yield wiring
            count -= 1


@counted(40, 3000)
def test_random_wirings_against_trying_every_loss_and_every_pair(count):
    for wiring in tangles(count):
        losses = {wiring.names[each]: wiring.channels_from(each) for each in wiring.switches}
        losses |= {wiring.cable_name(cable): [2 * cable] for cable in range(wiring.cables)}
        after = {name: Reach(wiring, dead) for name, dead in losses.items()}
        found = {each.name: each.parts for each in weak_points_of(wiring)}
        assert set(found) == {name for name, reach in after.items() if reach.stranded_pair()}
        assert not any(after[name].joins(*pair) for name, pair in found.items())
        graph = nx.from_edgelist(map(wiring.ends, range(wiring.cables)))
        distances = {
            pair: nx.shortest_path_length(graph.subgraph([*pair, *wiring.switches]), *pair)
            for pair in itertools.permutations(range(wiring.xpus), 2)
        }
        longest = diameter_of(wiring).longest
        assert longest.cables == distances[longest.between] == max(distances.values())


def test_the_bill_of_a_switched_fabric():
    report = checked("rocev2", "shape.uplinks={rate: 800Gbps, optics: lpo}")
    parts = report["parts"]
    assert [(each["count"], each["ports"]) for each in parts["switches"]] == [(4, 2), (2, 8)]
    assert [(each["count"], each["optics"], each["Gbps"]) for each in parts["cables"]] == [
        (8, "fro", 400),
        (8, "lpo", 800),
    ]
    # In 800G: 4 FRO links and 8 of LPO, so 4 ports on NICs and 4 + 16 on switches.
    assert report["watts"] == pytest.approx(4 * 30 + 8 * 15 + 4 * 7.8 + 20 * 14.3)
    assert report["cost"] == pytest.approx(4 + 8 * 0.7 + 4 * 0.1 + 20 * 0.3)
    assert report["failures_per_year"] == pytest.approx(8 * 0.008 + 8 * 0.0027)


def test_a_torus_buys_no_switch_and_no_cable_to_its_routers():
    bill = bill_of(fabric("torus", 16))
    assert (bill.nics, bill.switches, bill.unpriced_cables) == ([], [], 0)
    assert [(each.count, each.ports) for each in bill.routers] == [(16, 4)]
    assert [each.count for each in bill.cables] == [32]
    assert bill.total.watts == pytest.approx(16 * 30 + 32 * 7.8)


def test_one_cable_without_optics_leaves_the_totals_unknown():
    fitted = "overrides=[{match: nic1..7-sw0, set: {optics: fro}}]"
    report = checked("plain", fitted)
    assert [report[key] for key in ("watts", "cost", "failures_per_year")] == [None] * 3
    assert (report["unpriced_cables"], report["optics"]["watts"]) == (1, 7 * 15)
    assert "unknown: no price for 1 cable without optics" in checked("plain", fitted, as_json=False)


def test_text_groups_the_single_points_and_json_has_them_all():
    assert "512 cables: nic0-sw0, nic1-sw0, ..., nic511-sw0" in checked("upn512-512", as_json=False)
    names = [each["name"] for each in checked("upn512-512")["single_points_of_failure"]]
    assert names == ["sw0", *(f"nic{nic}-sw0" for nic in range(512))]


def test_a_lone_xpu_has_no_halves_and_no_path():
    report = checked("upn512", "shape.xpus=1")
    assert (report["bisection"], report["longest_path"], report["single_points_of_failure"]) == (
        None,
        None,
        [],
    )


@pytest.mark.slow
def test_the_whole_hpn_pod_in_seconds():
    started = time.process_time()
    report = checked("hpn-15360")
    assert time.process_time() - started < 15
    # Seven segments' uplinks, and the 200G ports of half of the eighth.
    assert report["bisection"]["Gbps"] == 7 * 16 * 60 * 400 + 512 * 2 * 200
    assert (report["longest_path"]["cables"], report["single_points_of_failure"]) == (4, [])
