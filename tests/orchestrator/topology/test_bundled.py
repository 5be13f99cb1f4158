"""Every bundled fabric runs, and a user can add one."""

import re

import pytest

import fabriclab
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import ROOT, cli, cli_json, write

FULL_SIZE = {"upn512-512": 512, "sue-1024": 1024, "nvlink-72": 72, "hpn-15360": 15_360}
FULL_SIZE |= {"nvl72-pair": 144, "hpn-pod": 15_360, "clos-pod": 15_360, "nvl72-512": 512, "upn512-pod": 512}
SMALL = [name for name in catalog.topologies() if name not in FULL_SIZE]
PROFILES = ["upn512", "sue", "ualink", "nvlink", "infiniband", "rocev2", "uec", "ub-mesh", "hpn", "tcp"]
JOBS = {
    "allreduce": {"size": "32KiB"},
    "alltoall": {"collective": "alltoall", "size": "32KiB"},
    "moe": {"workload": "moe", "iters": 1, "params": {"tokens": 3, "hidden": 512, "top_k": 2}},
}


@pytest.mark.parametrize("name", catalog.topologies())
@pytest.mark.slow
def test_it_has_its_size_and_nothing_to_warn_of(name):
    topology = load_topology(name)
    assert topology.wiring.xpus >= 8 and topology.wiring.xpus == FULL_SIZE.get(name, topology.wiring.xpus)
    assert list(advice_on(topology)) == []
    assert name not in PROFILES or topology.keys.profile == name


@pytest.mark.parametrize("name", PROFILES)
def test_every_figure_of_a_profile_has_its_source_or_is_called_an_assumption(name):
    lines = catalog.profiles()[name].read_text().splitlines()
    figures = [
        line for line in lines if re.match(r" +\w+: \S", line) and not re.match(r"  (kind|xpus):", line)
    ]
    assert figures and [line for line in figures if " # " not in line] == []


def runs(name):
    """The largest take long, so only the soak runs them on all their ranks."""
    if load_topology(name).wiring.xpus <= 16:
        return [(name, None)]
    return [(name, 12), pytest.param(name, None, marks=pytest.mark.soak)]


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("name", "ranks"), [run for name in SMALL for run in runs(name)])
def test_a_job_is_right_on_clean_wires_and_through_loss_and_a_flap(name, ranks, job):
    clean = fabriclab.run(name, ranks=ranks, **JOBS[job])
    assert clean.counters.lost == 0
    flap = {"flap": "nic1-*", "at": f"{clean.time_us / 3}us", "duration": "3us"}
    lossy = {"links.loss": 0.03, "links.retry": False}
    if load_topology(name).keys.scale_up:
        lossy |= {"scale_up.links.loss": 0.03, "scale_up.links.retry": False}
    assert fabriclab.run(name, ranks=ranks, set=lossy, faults=[flap], **JOBS[job]).counters.retransmitted > 0


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param(1, marks=pytest.mark.slow),
        pytest.param(200, marks=[pytest.mark.soak, pytest.mark.timeout(1500)]),
    ],
)
@pytest.mark.parametrize("name", SMALL)
def test_a_chaos_campaign_passes(tmp_path, name, runs):
    report = cli_json("chaos", name, "--runs", runs, "--cores=1", "--seed", SMALL.index(name), cwd=tmp_path)
    assert (report["runs"], report["failures"]) == (runs, [])


@pytest.mark.slow
def test_the_pod_is_too_large_to_run_whole_and_a_slice_of_it_runs():
    whole = cli("run", "hpn-15360", "--workers=0", "--size=1KiB")
    assert whole.returncode == 2 and "shape.xpus" in whole.stderr and "--algo" not in whole.stderr
    assert fabriclab.run("hpn-15360", size="16KiB", set={"shape.xpus": 16}).ok


@pytest.mark.slow
def test_the_spare_of_a_ub_mesh_takes_a_dead_xpus_place():
    program, small = ROOT / "examples/elastic_training.py", {"shape.xpus": 9}
    result = fabriclab.run("ub-mesh", program, set=small, faults=["kill=xpu4,step=2"])
    assert [rank.device for rank in result.ranks] == [f"xpu{each}" for each in (0, 1, 2, 3, 9, 5, 6, 7, 8)]


def test_a_users_profile_is_one_file_and_a_record_does_without_it(tmp_path):
    profile = write(tmp_path, "mine.yaml", "profile: sue\nlinks: {rate: 100Gbps}")
    topology = write(tmp_path, "rack.yaml", "profile: mine.yaml\nshape: {xpus: 3}")
    expected = fabriclab.run("sue", set={"links.rate": "100Gbps", "shape.xpus": 3}).digest
    assert cli_json("run", topology, "--workers=0", "--out", tmp_path / "kept")["digest"] == expected
    profile.unlink()
    assert cli("replay", tmp_path / "kept").returncode == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [("profile: mine.yaml", "in a circle"), ("\nlinks: {rate: 5}", "mine.yaml:2: links.rate")],
)
def test_a_mistake_in_a_profile_is_named_there(tmp_path, text, words):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(fabriclab.ConfigError, match=words):
        load_topology(write(tmp_path, "rack.yaml", "profile: mine.yaml"))


def test_another_kind_of_shape_drops_the_keys_of_the_old_one():
    assert fabriclab.run("hpn", size="4KiB", set={"shape.kind": "torus", "shape.xpus": 4}).ok
