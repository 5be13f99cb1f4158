"""Every output names its fidelity, and claims no more than was checked."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.api.listener import PYTHON
from fabriclab.api.running import plan_run
from fabriclab.orchestrator.records.folder import read_observation
from fabriclab.orchestrator.results.tiers import Tiers
from fabriclab.orchestrator.run.progress import describe_time_left
from tests.support import cli, servers, write

RING = {"size": "64KiB", "algo": "ring", "workers": 0}
UNVERIFIED = "no data was verified"
cheaper = pytest.mark.parametrize("fidelity", ["timing", "flow"])


def test_full_is_the_default_and_has_no_caveat():
    result = fabriclab.run("plain", **RING)
    assert (result.fidelity, result.caveats) == ("full", [])


@cheaper
def test_a_run_is_kept_replayed_and_drawn_at_its_fidelity(fidelity, tmp_path):
    done = cli("run", "plain", "--size=64KiB", "--workers=0", "--fidelity", fidelity, "--out", tmp_path)
    verdict = done.stdout.splitlines()[0]
    assert verdict.startswith("ok") and f"fidelity {fidelity}" in verdict and UNVERIFIED in verdict
    assert "right" not in done.stdout
    assert ("frames " in done.stdout) == (fidelity == "timing")
    for document in tmp_path.glob("*.json"):
        assert json.loads(document.read_text())["fidelity"] == fidelity, document
    replayed = fabriclab.replay(tmp_path)
    assert replayed.matches and replayed.fidelity == fabriclab.diagnose(tmp_path).fidelity == fidelity
    page = fabriclab.report(tmp_path).page.read_text()
    assert UNVERIFIED in page
    assert ("retransmitted" in page) == ("peak queue" in page) == (fidelity == "timing")


def test_flow_has_no_counts_of_frames_and_names_what_it_leaves_out():
    result = fabriclab.run("rocev2", fidelity="flow", set={"transport.burst": 4}, **RING)
    assert result.counters.frame_hops is None and result.counters.wire_bytes > 0
    assert all(
        word in result.caveats[1] for word in ("dcqcn", "ECN", "PFC", "go-back-n", "buffers", "bursts")
    )
    assert fabriclab.run("plain", fidelity="flow", **RING).caveats[1] == "left out: queues and buffers"


def test_the_fixture_takes_a_fidelity(fabric):
    assert fabric.run("rocev2", fidelity="flow", **RING).fidelity == "flow"


@cheaper
def test_a_benchmark_counts_no_wrong_elements(fidelity, tmp_path):
    result = fabriclab.bench(
        "allreduce", "plain", minbytes="4K", maxbytes="4K", iters=1, fidelity=fidelity, out=tmp_path
    )
    assert result.fidelity == fidelity and [row.wrong for row in result.rows] == [None]
    assert f"Out of bounds values : N/A, {UNVERIFIED}" in str(result)
    assert UNVERIFIED in fabriclab.report(tmp_path).page.read_text()


def test_a_comparison_of_flows_has_no_figures_of_queues():
    result = fabriclab.compare(["plain", "rocev2"], fidelity="flow", cores=1, **RING)
    assert result.fidelity == "flow" and UNVERIFIED in result.title
    assert "pauses" not in str(result) and "rocev2: left out:" in str(result)
    for row in csv.DictReader(result.to_csv().splitlines()):
        assert (row["fidelity"], row["pauses"], row["drops"]) == ("flow", "", "")
        assert UNVERIFIED in row["caveats"]


def test_the_flag_overrules_the_key_of_a_drill(tmp_path):
    drill = write(tmp_path, "drill.yaml", "topology: plain\njob: {size: 4KiB, fidelity: flow}")
    assert fabriclab.drill(drill, fidelity="timing", workers=0).fidelity == "timing"
    result = fabriclab.drill(drill, junit=tmp_path / "drills.xml")
    assert result.ok and result.fidelity == "flow" and UNVERIFIED in str(result)
    properties = ElementTree.parse(tmp_path / "drills.xml").iter("property")
    assert {each.get("name"): each.get("value") for each in properties}["fidelity"] == "flow"


def test_the_keyword_overrules_the_key_of_a_job_file_and_is_what_is_replayed(tmp_path):
    jobs = {"fidelity": "flow", "jobs": [{"name": "a", "size": "4KiB"}]}
    assert fabriclab.run("plain", job=jobs).fidelity == "flow"
    fabriclab.run("plain", job=jobs, fidelity="timing", out=tmp_path)
    assert fabriclab.replay(tmp_path).fidelity == "timing"


@pytest.mark.parametrize("fidelity", ["timing", "flow"])
@pytest.mark.parametrize(
    ("link", "tier"),
    [
        ("xpu3-nic3", "host links"),
        ("nic3-tor0", "NIC to ToR"),
        ("tor0-spine0", "ToR to spine"),
        ("upnic1-*", "scale-up"),
    ],
)
def test_the_tier_of_a_slow_link_is_the_limit(fidelity, link, tier, tmp_path):
    flows = write(tmp_path, "flows.csv", "src,dst,size\n3,1,256KiB\n1,0,256KiB\n")
    slow = {"overrides": [{"match": link, "set": {"rate": "10Gbps"}}]}
    fabriclab.run(servers() | slow, flows=flows, fidelity=fidelity, workers=0, out=tmp_path / "run")
    assert Tiers(read_observation(tmp_path / "run")).describe_limit().startswith(f"{tier}: ")


def test_a_small_job_blames_no_tier(tmp_path):
    fabriclab.run("plain", size=8, fidelity="flow", out=tmp_path)
    assert Tiers(read_observation(tmp_path)).describe_limit().startswith("no tier")


def test_a_large_run_is_packed_and_its_map_folded(tmp_path, monkeypatch):
    monkeypatch.setattr("fabriclab.orchestrator.records.packing._LARGEST_PLAIN", 100)
    monkeypatch.setattr("fabriclab.reporting.folded_map._MOST_XPUS_DRAWN", 4)
    fabriclab.run(servers(), fidelity="flow", faults="degrade=nic3-tor0,rate=10Gbps", out=tmp_path, **RING)
    assert not (tmp_path / "observed.json").exists()
    page = fabriclab.report(tmp_path).page.read_text()
    assert "NIC to ToR: 6 links" in page and page.count('class="struck"') == 1
    packed = tmp_path / "observed.json.gz"
    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(ConfigError, match=r"observed\.json\.gz: is damaged"):
        fabriclab.report(tmp_path)


def test_a_diagnosis_of_flows_says_what_it_could_not_see(tmp_path):
    fabriclab.run("plain", fidelity="flow", faults="degrade=nic3-sw0,rate=10Gbps", out=tmp_path, **RING)
    result = fabriclab.diagnose(tmp_path)
    assert (result.findings[0].cause, result.findings[0].where) == ("slow-link", "nic3-sw0")
    assert re.search("nothing can show .*incast", str(result))


@pytest.mark.parametrize(("fidelity", "algo"), [("full", "switch"), ("timing", "ring")])
def test_the_progress_of_one_step_follows_its_time(fidelity, algo):
    options = {"size": "1MiB", "ranks": 3, "algo": algo, "fidelity": fidelity}
    seen = []
    outcome = plan_run("plain", options, PYTHON, usual_workers=0).run.execute(
        lambda now, progress: seen.append((now / 1e6, progress.share))
    )
    whole = outcome.result.time_us
    assert len(seen) > 10 and seen[-1][1] == 1
    assert all(share == pytest.approx(min(1, now / whole), abs=0.3) for now, share in seen)


def test_flows_show_progress_as_they_end(tmp_path):
    flows = write(tmp_path, "flows.csv", "src,dst,size\n0,1,1MiB\n2,3,3MiB\n")
    shares = []
    run = plan_run("plain", {"flows": flows, "fidelity": "flow"}, PYTHON, usual_workers=0).run
    run.execute(lambda _, progress: shares.append(progress.share))
    assert pytest.approx(2 / 4, abs=0.02) in shares


def test_the_time_left_follows_from_the_pace_so_far():
    assert describe_time_left(0.25, seconds=10) == ", 25%, about 30 s left"
    assert describe_time_left(0.6, seconds=60, share_before=0.5) == ", 60%, about 4 min left"
    assert describe_time_left(0, seconds=10) == ""
