"""What `check` says of two networks, and of rails that only relays join."""

import itertools
import random

import networkx as nx
import pytest

import fabriclab
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.topology.analysis.bill_of_materials import cabled_rate
from fabriclab.orchestrator.topology.analysis.diameter import diameter_of
from fabriclab.orchestrator.topology.analysis.weak_points import weak_points_of
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import counted


def test_two_dgx_servers_against_closed_forms():
    result = fabriclab.check("dgx-h100")
    rails, nvlink = result.networks
    assert (result.switches, result.cables, result.devices) == (10 + 8, 32 + 64, 3 * 16 + 18)
    assert (result.bisection.Gbps, result.bisection.half) == (8 * 400, list(range(8)))
    assert (rails.bisection_Gbps, nvlink.bisection_Gbps, nvlink.domains) == (8 * 400, 4 * 3600, 2)
    assert (result.longest_path.cables, result.longest_path.between) == (4, (0, 9))
    assert (result.single_points_of_failure, result.relayed_pair) == ([], None)
    assert nvlink.watts == pytest.approx(2 * fabriclab.check("nvlink").watts)
    assert result.cost == pytest.approx(rails.cost + nvlink.cost)
    assert "in upsw0, upsw1, upsw2, upsw3 of the first domain" in str(result)
    assert cabled_rate(load_topology("dgx-h100"), [0, 9]) == (3600 + 400) * 1e9


def test_a_nics_cable_is_a_weak_point_only_where_no_neighbour_can_relay():
    result = fabriclab.check("dgx-h100", set={"shape.xpus": 9})
    assert {each.name for each in result.single_points_of_failure} == {"tor0", "nic8-tor0"}


@pytest.mark.parametrize("name", ["dgx-h100", "rocev2"])
def test_rails_that_are_not_joined_are_mentioned(name):
    shape = {"kind": "rail", "xpus": 4, "xpus_per_host": 2, "spines": 0}
    result = fabriclab.check(name, set={"shape": shape})
    assert (result.relayed_pair, result.longest_path.cables) == ((0, 3), 4)
    assert result.single_points_of_failure == [] and "neighbours relay" in str(result)


def relayed_wirings(count):
    rng = random.Random(3)
    while count:
        xpus, switches = rng.randint(2, 9), [f"s{each}" for each in range(rng.randint(1, 4))]
        ends = [[f"nic{nic}", rng.choice(switches)] for nic in range(xpus) for _ in range(rng.randint(0, 2))]
        ends += [rng.sample(switches, 2) for _ in range(rng.randint(0, len(switches) - 1))]
        ends += [[f"nic{nic}" for nic in rng.sample(range(xpus), 2)] for _ in range(rng.choice([0, 0, 1]))]
        custom = {"kind": "custom", "switches": switches, "cables": [{"endpoints": each} for each in ends]}
        rail = {"kind": "rail", "xpus_per_host": rng.randint(1, 3), "spines": rng.randint(0, 1)}
        scale_up = rng.choice([False, {"xpus": rng.randint(1, 4), "planes": rng.randint(1, 2)}])
        try:
            topology = load_topology(
                {"shape": rng.choice([custom, rail]) | {"xpus": xpus}, "scale_up": scale_up}
            )
        except fabriclab.ConfigError:
            continue
        if topology.wiring.has_relays:
            yield topology.wiring
            count -= 1


def distance(wiring, pair):
    """Through relays only if there is no other path."""
    graph = nx.Graph()
    for cable in range(wiring.cables):
        graph.add_edge(*(wiring.xpu_of(end) if wiring.is_nic(end) else end for end in wiring.ends(cable)))
    direct = graph.subgraph([*pair, *wiring.switches])
    return nx.shortest_path_length(direct if nx.has_path(direct, *pair) else graph, *pair)


@counted(60, 3000)
def test_random_wirings_against_trying_every_loss_and_every_pair(count):
    for wiring in relayed_wirings(count):
        pairs = list(itertools.combinations(range(wiring.xpus), 2))
        losses = {wiring.names[each]: wiring.channels_from(each) for each in wiring.switches}
        losses |= {wiring.cable_name(cable): [2 * cable] for cable in range(wiring.cables)}
        after = {name: Reach(wiring, dead) for name, dead in losses.items()}
        found = {each.name: each.parts for each in weak_points_of(wiring)}
        assert set(found) == {name for name in after if not all(after[name].joins(*pair) for pair in pairs)}
        assert not any(after[name].joins(*pair) for name, pair in found.items())
        assert diameter_of(wiring).longest.cables == max(distance(wiring, pair) for pair in pairs)


@pytest.mark.parametrize("section", ["", "scale_up."])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"transport.recovery": "go-back-n", "transport.paths": "spray"}, "transport.paths: spraying"),
        ({"transport.burst": 200}, "transport.burst: few fit"),
        ({"transport.congestion": "hpcc", "transport.telemetry": False}, "transport.telemetry"),
        ({"links.flow_control": "pfc", "links.headroom": "1KiB"}, "links.headroom: 1 KiB is less"),
        ({"links.flow_control": "pfc", "switch.trim": True}, "switch.trim"),
        ({"links.ber": 1e-5}, "links.fec"),
        ({"links.replay_buffer": "1MiB"}, "links.replay_buffer does nothing"),
    ],
)
def test_each_network_gets_its_own_advice(section, changes, words):
    fabric = {"shape": {"xpus": 4, "planes": 2}, "scale_up": {"xpus": 2, "planes": 2}}
    other = "" if section else "scale_up."
    keys = {f"{section}{key}": value for key, value in changes.items()} | {f"{other}links.retry": True}
    (warning,) = fabriclab.check(fabric, set=keys).warnings
    assert f"{section}{words}" in warning and ("scale_up" in warning) == bool(section)
