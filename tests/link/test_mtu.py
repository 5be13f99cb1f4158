"""A link whose MTU is below the transport's."""

import pytest

import fabriclab
from fabriclab.orchestrator.experiments.drill.outages import leave_a_way
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import errors, events, fingerprint, run, servers
from tests.traffic import PLAIN, send

QUICK = {"shape.xpus": 3, "transport.give_up": "400us"}
MECHANISMS = {
    "plain": {},
    "bursts": {"transport.burst": 4},
    "retry": {"links.retry": True},
    "credits": {"links.flow_control": "credits", "links.credits": "16KiB"},
    "pfc": {"links.flow_control": "pfc", "transport.recovery": "go-back-n"},
    "telemetry": {"transport.congestion": "hpcc"},
}
each_mechanism = pytest.mark.parametrize("settings", MECHANISMS.values(), ids=MECHANISMS)


def narrow(link, mtu=1024):
    return {"overrides": [{"match": link, "set": {"mtu": mtu}}]}


def flow(size, settings, **options):
    return send([(1, 0, size)], QUICK | settings, workers=0, check=False, **options)


@each_mechanism
def test_an_mtu_equal_to_the_transports_changes_nothing(settings):
    assert fingerprint(flow(50_000, settings | {"links.mtu": 4096})) == fingerprint(flow(50_000, settings))


@each_mechanism
@pytest.mark.parametrize("link", ["nic1->sw0", "sw0->nic0"])
def test_a_payload_of_the_mtu_passes_and_one_byte_more_ends_in_an_error_that_names_the_link(settings, link):
    assert flow(1024, settings | narrow(link)).ok
    result = flow(1025, settings | narrow(link))
    assert result.counters.giants > 0 == result.counters.link_replays == result.counters.watchdog_trips
    assert errors(result)[1] == "PeerUnreachable"
    cable = "nic1-sw0" if "nic1" in link else "nic0-sw0"
    assert f"{cable} drops frames above its MTU of 1024 bytes" in result.ranks[1].error.message


def test_a_burst_counts_by_its_longest_frame_and_so_does_its_path_check():
    result = flow(4097, {"transport.burst": 4} | narrow("nic1-sw0", 3000))
    assert errors(result)[1] == "PeerUnreachable"


def test_a_nic_that_sends_short_frames_fits_a_narrow_link_even_in_bursts():
    settings = narrow("nic1-sw0") | {"devices": [{"match": "nic1", "mtu": 1024}]}
    result = flow(50_000, settings | {"transport.burst": 4})
    assert result.ok and not result.counters.giants
    assert list(filter(lambda line: "links.mtu" in line, advice_on(load_topology(PLAIN | settings)))) == []


@each_mechanism
@pytest.mark.parametrize("algo", ["ring", "switch"])
def test_with_another_path_the_result_is_right(settings, algo):
    settings = settings | {"shape.planes": 2, "transport.paths": "pinned"} | narrow("nic1-sw0")
    result = run(xpus=3, set=settings, size="96KiB", algo=algo, workers=0)
    assert result.ok and result.counters.giants


def test_the_manager_routes_round_an_mtu_that_a_fault_lowers_and_returns_once_it_is_raised():
    result = run(
        xpus=3,
        set={"shape.planes": 2},
        faults=["degrade=nic1-sw0,mtu=1500,at=1us,duration=150us"],
        algo="switch",
        size="64KiB",
        iters=40,
        workers=0,
    )
    assert [each.what for each in events(result, "detected")] == [
        "nic1-sw0 drops frames above its MTU of 1500 bytes"
    ]
    assert [each.what for each in events(result, "mended")] == ["nic1-sw0 carries frames again"]


def test_a_narrow_scale_up_link_is_gone_round_over_the_other_network():
    topology = servers(xpus=4, per_server=2, planes=1) | narrow("upnic1-upsw0")
    result = fabriclab.run(topology, size="64KiB", algo="ring", workers=0)
    assert result.ok and result.counters.giants and result.counters.network_failovers


def test_it_is_diagnosed_at_its_link_from_the_counters_alone(tmp_path):
    run(xpus=4, set={"shape.planes": 2} | narrow("sw1->nic2"), size="64KiB", workers=0, out=tmp_path)
    for path in tmp_path.iterdir():
        if path.name != "observed.json":
            path.unlink()
    observed = tmp_path / "observed.json"
    observed.write_text(observed.read_text().replace("drops frames above its MTU of 1024 bytes", ""))
    assert "MTU" not in observed.read_text()
    first = fabriclab.diagnose(tmp_path).to_json()["findings"][0]
    assert (first["cause"], first["where"]) == ("mtu-mismatch", "nic2-sw1")


@pytest.mark.parametrize(
    ("planes", "mtu", "is_demanded"), [(1, 1024, False), (2, 1024, True), (1, 4096, True)]
)
def test_the_judge_demands_success_only_where_full_frames_have_a_path(planes, mtu, is_demanded):
    keys = {"shape": {"xpus": 2, "planes": planes}}
    job_set = build_job_set({}, load_topology(keys), str)
    assert leave_a_way(load_topology(keys | narrow("nic1-sw0", mtu)), job_set, fired=[]) == is_demanded
    topology = load_topology(keys | {"faults": [{"degrade": "nic1-sw0", "set": {"mtu": mtu}}]})
    assert leave_a_way(topology, job_set, fired=[(topology.faults[0], 0)]) == is_demanded


def test_check_warns_on_either_network():
    topology = servers() | narrow("nic1-*")
    topology["scale_up"]["links"] = {"mtu": 2048}
    outer, inner = (line for line in advice_on(load_topology(topology)) if "links.mtu" in line)
    assert outer.startswith("links.mtu: full frames vanish on nic1-") and "from 1024 to 4096" in outer
    assert inner.startswith("scale_up.links.mtu: full frames vanish on upnic0-upsw0 and on 11 other cables")
