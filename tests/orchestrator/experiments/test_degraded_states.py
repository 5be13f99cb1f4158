"""The degraded states of `availability`, against plain runs with the same failures as standing faults."""

import itertools
import random

import networkx as nx
import pytest

import fabriclab
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.experiments.availability.default_job import default_job
from fabriclab.orchestrator.experiments.availability.incident import write_incident
from fabriclab.orchestrator.experiments.availability.parts import PartKind, parts_of, xpus_lost_with
from fabriclab.orchestrator.experiments.availability.states import StateTimer
from fabriclab.orchestrator.files.catalog import find_topology
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.loading.load import load_topology

RING = {"size": "64MiB", "algo": "ring"}
# Four leaves with four xPUs each and two uplinks, so that a lost uplink is felt.
LEAVES = {"shape": {"kind": "leaf-spine", "xpus": 16, "xpus_per_leaf": 4, "spines": 2}}
ALLTOALL = {"collective": "alltoall", "size": "16MiB", "algo": "direct"}


def servers(name, count):
    keys = read_yaml(find_topology(name)).data
    return keys | {"shape": keys["shape"] | {"xpus": 8 * count}}


class Case:
    def __init__(self, source, job):
        self.source = source
        self.job = job
        self.topology = load_topology(source)
        self.timer = StateTimer(self.topology, job, str)
        self.by_name = {part.name: part for part in parts_of(self.topology)}

    def parts(self, names):
        return [self.by_name[name] for name in names.split()]

    def step(self, names):
        """After a restart."""
        failed = self.parts(names)
        return self.timer.state(failed, self.timer.place(failed)).step

    def exact_step(self, names):
        failed = self.parts(names)
        return self.timer.exact_step(failed, self.timer.place(failed))

    def cut_off(self, names):
        return self.timer.state(self.parts(names), self.timer.home).cut_off

    def draw(self, draws, count):
        kind_by_kind = [
            list(parts) for _, parts in itertools.groupby(self.by_name.values(), lambda p: p.kind)
        ]
        return {draws.choice(draws.choice(kind_by_kind)) for _ in range(count)}

    def plain_run(self, failed, placement):
        job = {key: value for key, value in self.job.items() if key != "spares"}
        return fabriclab.run(
            self.source,
            job={"jobs": [{"name": "job", "xpus": list(placement), **job}]},
            faults=[part.as_fault() | {"standing": True} for part in failed],
            fidelity="flow",
        )


def test_the_parts_of_two_networks_and_what_they_take_with_them():
    case = Case(servers("dgx-h100", 2), RING)
    counts = {kind: sum(part.kind is kind for part in case.by_name.values()) for kind in PartKind}
    assert (counts[PartKind.XPU], counts[PartKind.SERVER], counts[PartKind.NIC]) == (16, 2, 32)
    assert [part.optics for part in case.parts("nic3-tor3 upnic3-upsw0")] == ["fro", "copper"]
    lost = {
        name: xpus_lost_with(case.topology.wiring, case.parts(name)) for name in ("xpu3", "nic3", "host1")
    }
    assert lost == {"xpu3": {3}, "nic3": set(), "host1": set(range(8, 16))}


def test_redundancy_shows_by_mechanism():
    single = Case(LEAVES, RING)
    assert single.cut_off("leaf1") == {4, 5, 6, 7}
    assert single.cut_off("nic5") == {5}
    dual = Case({"profile": "hpn", "shape": {"xpus": 16}}, {"size": "64MiB"})
    assert dual.step("tor0") > 1.2 * dual.timer.healthy_step
    relayed = Case(servers("dgx-h100", 2), RING)
    assert relayed.step("nic3") >= relayed.timer.healthy_step
    assert relayed.cut_off("nic3 upnic3") == {3}


def test_of_two_xpus_that_have_lost_different_planes_one_has_to_go():
    case = Case({"shape": {"kind": "single-tier", "xpus": 6, "planes": 2}}, RING)
    assert not case.cut_off("nic1-sw0 nic4-sw0")
    assert case.cut_off("nic1-sw0 nic4-sw1") in ({1}, {4})


@pytest.mark.slow
def test_with_two_networks_the_job_keeps_the_largest_connected_set():
    source = {
        "shape": {"kind": "rail", "xpus": 12, "xpus_per_host": 2, "spines": 1},
        "scale_up": {"planes": 1},
    }
    case = Case(source, RING)
    wiring = case.topology.wiring
    draws = random.Random(0)
    cut_though_alive = 0
    for _ in range(100):
        failed = case.draw(draws, 8)
        dead = xpus_lost_with(wiring, failed)
        graph = nx.Graph((f"xpu{wiring.xpu_of(nic)}", wiring.names[nic]) for nic in wiring.nics)
        cables = set(range(wiring.cables)) - {part.number for part in failed if part.kind is PartKind.CABLE}
        graph.add_edges_from([wiring.names[end] for end in wiring.ends(cable)] for cable in cables)
        graph.remove_nodes_from([*(part.name for part in failed), *(f"xpu{xpu}" for xpu in dead)])
        largest = max(sum("xpu" in name for name in names) for names in nx.connected_components(graph))
        unusable = case.timer.unusable(failed)
        assert len(unusable) == 12 - largest, failed
        cut_though_alive += unusable != dead
    assert cut_though_alive > 10


def test_a_server_is_left_whole_while_there_are_whole_spare_ones():
    case = Case(servers("dgx-h100", 3), {**RING, "spares": 8})
    place = case.timer.place
    assert place(case.parts("xpu3")) == (*range(16, 24), *range(8, 16))
    assert place(case.parts("xpu3 xpu12")) == (0, 1, 2, 19, *range(4, 12), 20, 13, 14, 15)
    assert place(case.parts("host0 xpu12")) is None
    assert place(case.parts("xpu20")) == case.timer.home


def test_equal_states_are_timed_once():
    case = Case(LEAVES, ALLTOALL)
    for leaf, spine in itertools.product(range(4), range(2)):
        name = f"leaf{leaf}-spine{spine}"
        assert case.step(name) == pytest.approx(case.exact_step(name), rel=1e-6)
    assert case.timer.states_timed == 1


@pytest.mark.parametrize(
    ("source", "job", "one", "other"),
    [
        (
            {"shape": LEAVES["shape"] | {"spines": 3}},
            ALLTOALL,
            "leaf0-spine0 leaf1-spine0",
            "leaf0-spine0 leaf1-spine1",
        ),
        (
            LEAVES | {"overrides": [{"match": "leaf0-spine0", "set": {"rate": "50Gbps"}}]},
            ALLTOALL,
            "spine0",
            "spine1",
        ),
        (LEAVES, ALLTOALL | {"spares": 4}, "leaf0-spine0", "leaf3-spine0"),
        (LEAVES, ALLTOALL | {"spares": 4}, "leaf3-spine0", "leaf3-spine0 leaf0"),
        ({"shape": {"kind": "mesh", "xpus": 5, "dimensions": 1}}, RING, "r0-r1", "r0-r2"),
        (servers("dgx-h100", 3), {"size": "1GiB", "ranks": 18, "algo": "hierarchical"}, "nic0", "nic5"),
    ],
    ids=["relative position", "override", "idle leaf", "placement", "order of ranks", "rails in use"],
)
def test_states_that_only_look_alike_are_told_apart(source, job, one, other):
    case = Case(source, job)
    assert case.step(one) != pytest.approx(case.step(other), rel=1e-4)
    assert (case.step(one), case.step(other)) == (case.exact_step(one), case.exact_step(other))


@pytest.mark.slow
def test_a_dead_nic_at_the_root_of_a_tree_does_not_stand_for_the_others():
    keys = servers("dgx-h100", 4) | {"nccl": {"gpu": "h100", "algorithm": "tree"}}
    case = Case(keys | {"shape": keys["shape"] | {"xpus": 8, "xpus_per_host": 2}}, {"size": "256MiB"})
    assert case.step("nic0") == case.exact_step("nic0")
    assert case.step("nic4") == case.exact_step("nic4") > 1.1 * case.step("nic0")


def test_under_ecmp_several_equal_states_are_timed_and_keep_their_spread(monkeypatch):
    monkeypatch.setattr(f"{StateTimer.__module__}._MOST_XPUS_TINY", 0)
    case = Case(LEAVES | {"transport": {"paths": "ecmp"}}, ALLTOALL | {"spares": 4})
    steps = [case.step(f"xpu{xpu}") for xpu in range(12)]
    assert case.timer.states_timed == 8
    assert steps[:8] == [case.exact_step(f"xpu{xpu}") for xpu in range(8)]
    assert len(set(steps)) > 1
    assert steps == [case.step(f"xpu{xpu}") for xpu in range(12)]


def test_paths_that_are_kept_neither_hide_a_lost_cable_nor_remember_it():
    case = Case({"profile": "hpn", "shape": {"xpus": 16}}, {"size": "64MiB"})
    # The first state makes the kept paths while a cable is out.
    steps = {names: case.exact_step(names) for names in ("nic0-tor0", "", "tor1")}
    assert steps["nic0-tor0"] > 1.1 * steps[""]
    for names, step in steps.items():
        assert step == pytest.approx(
            case.plain_run(case.parts(names), case.timer.home).time_us * 1e6, rel=1e-6
        )


def test_single_spares_are_sampled_sooner_where_estimates_choose_the_algorithm(monkeypatch):
    monkeypatch.setattr(f"{StateTimer.__module__}._MOST_XPUS_WHOLE_WITH_ESTIMATES", 8)
    for job, is_split in (({"size": "1MiB"}, True), (RING, False)):
        case = Case(LEAVES, job | {"spares": 4})
        assert case.step("xpu1 leaf1-spine0") == pytest.approx(case.exact_step("xpu1 leaf1-spine0"), rel=0.2)
        assert case.timer.states_split == is_split


def test_the_default_job_runs_in_rings_only_on_a_large_fabric_under_ecmp():
    def algo(profile, xpus, **options):
        topology = load_topology({"profile": profile, "shape": {"xpus": xpus}})
        return default_job(options, topology, str).get("algo")

    assert algo("rocev2", 288) == "ring"
    assert algo("rocev2", 288, algo="direct") == "direct"
    assert algo("rocev2", 16) is None
    assert algo("uec", 288) is None


_FABRICS = [
    (servers("dgx-h100", 4), {"size": "256MiB", "spares": 8}),
    (servers("hpn-servers", 4), {"size": "256MiB", "spares": 8}),
    ({"profile": "uec", "shape": {"xpus": 24}}, ALLTOALL | {"spares": 8}),
    ({"shape": {"kind": "torus", "xpus": 16}}, RING | {"spares": 4}),
]


@pytest.mark.parametrize(
    "states", [pytest.param(4, marks=pytest.mark.slow), pytest.param(150, marks=pytest.mark.soak)]
)
@pytest.mark.parametrize(("source", "job"), _FABRICS, ids=["dgx", "hpn", "uec", "torus"])
def test_a_state_takes_as_long_as_a_plain_run_with_its_failures(source, job, states):
    case = Case(source, job)
    draws = random.Random(0)
    while states:
        failed = case.draw(draws, draws.randint(1, 2))
        if placement := case.timer.place(failed):
            states -= 1
            plain = case.plain_run(failed, placement).time_us * 1e6
            assert case.timer.exact_step(failed, placement) == pytest.approx(plain, rel=1e-6), failed
            assert case.timer.state(failed, placement).step == pytest.approx(plain, rel=0.01), failed


@pytest.mark.slow
def test_many_distant_failures_cost_what_the_worst_of_each_network_do_together():
    params = {"model": "llama3-8b", "tp": 8, "zero": 1}
    case = Case(servers("dgx-h100", 8), {"workload": "llm", "params": params, "spares": 8})
    names = "upsw0 upsw8 nic25 nic42 xpu9"
    assert case.step(names) == pytest.approx(case.exact_step(names), rel=0.002)
    assert case.timer.states_split == 1
    assert case.step(names) > 1.02 * max(case.step("upsw0"), case.step("nic25"))
    timed = case.timer.states_timed
    case.step("upsw5 upsw22 nic1 nic16 xpu50")
    assert case.timer.states_timed == timed


def test_in_a_large_pinned_fabric_moved_servers_are_timed_together_ever_more_rarely(monkeypatch):
    monkeypatch.setattr("fabriclab.orchestrator.experiments.availability.states._MOST_XPUS_WHOLE", 0)
    keys = servers("dgx-h100", 1)
    keys["shape"] |= {"xpus": 14, "xpus_per_host": 2}
    case = Case(keys, {"size": "16MiB", "spares": 4})
    pairs = [f"host{one} host{other}" for one, other in itertools.combinations(range(5), 2)]
    steps = [case.step(pair) for pair in pairs]
    # These are the healthy state, and the first, fourth and ninth of the ten placements.
    assert case.timer.states_timed == 4
    assert steps[8] == max(case.timer.healthy_step, case.exact_step(pairs[8]))
    assert [case.step(pair) for pair in pairs] == steps


def test_a_job_file_and_a_topology_with_faults_are_refused():
    with pytest.raises(ConfigError, match="availability is that of one job"):
        StateTimer(load_topology(LEAVES), {"job": "jobs.yaml"}, str)
    faulty = load_topology(LEAVES, faults=[Document.of({"kill": "spine0"}, "--fault")])
    with pytest.raises(ConfigError, match=r"--fault.*draws its own failures"):
        StateTimer(faulty, RING, str)


def exported(case, path, standing, new):
    failed = case.parts(standing)
    placement = case.timer.place(failed)
    write_incident(
        path, case.timer, standing=failed, placement=placement, new=case.by_name[new], heading="One."
    )
    assert fabriclab.drill(path).ok
    return read_yaml(path).data


@pytest.mark.slow
def test_an_incident_that_slows_the_job_is_a_drill_with_its_slowdown(tmp_path):
    case = Case(LEAVES, ALLTOALL | {"spares": 4})
    drill = exported(case, tmp_path / "slow.yaml", "leaf1", "spine0")
    assert drill["job"]["jobs"][0]["xpus"] == "xpu0..3,xpu12..15,xpu8..11"
    # The spine dies half way through the first of three steps.
    expected = (0.5 + 2.5 * case.exact_step("leaf1 spine0") / case.timer.healthy_step) / 3
    assert list(drill["expect"]["slowdown"].values()) == pytest.approx([expected, expected], rel=0.1)
    assert not fabriclab.drill(tmp_path / "slow.yaml", set={"shape.spines": 4}).ok


def test_an_incident_that_stops_the_job_is_a_drill_with_its_error(tmp_path):
    drill = exported(Case(LEAVES, RING), tmp_path / "stop.yaml", "spine1", "xpu9")
    assert drill["expect"] == {"error": "PeerUnreachable"}
    with pytest.raises(ConfigError, match="never overwritten"):
        exported(Case(LEAVES, RING), tmp_path / "stop.yaml", "", "leaf2")


@pytest.mark.slow
def test_the_drill_of_an_incident_has_its_own_copy_of_the_flows(tmp_path):
    flows = tmp_path / "flows.csv"
    flows.write_text("src,dst,size\n0,9,64MB\n")
    case = Case(LEAVES, {"flows": flows})
    flows.unlink()
    assert exported(case, tmp_path / "a.yaml", "", "spine0")["job"]["flows"] == "a.files/flows.csv"
