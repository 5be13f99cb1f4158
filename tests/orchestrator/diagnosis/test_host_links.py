import json

import pytest

import fabriclab
from tests.support import cli, servers


def findings(tmp_path, topology="rocev2", **options):
    fabriclab.run(topology, size="64KiB", ranks=4, workers=0, out=tmp_path / "run", **options)
    return [(each.cause, each.where) for each in fabriclab.diagnose(tmp_path / "run").findings]


def override(match, **keys):
    return {"set": {"overrides": [{"match": match, "set": keys}]}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (override("xpu3-nic3", rate="100Gbps"), [("slow-link", "xpu3-nic3")]),
        (override("nic3->xpu3", delay="9us"), [("slow-link", "xpu3-nic3")]),
        ({"faults": ["degrade=xpu3->nic3,rate=100Gbps,duration=2us"]}, [("slow-link", "xpu3-nic3")]),
        ({"faults": ["flap=xpu3-nic3,duration=20us"]}, [("flapping-link", "xpu3-nic3")]),
        # By default a host link is as slow as its NIC's cable, which is then alone to blame.
        (override("nic3-leaf0", rate="100Gbps"), [("slow-link", "nic3-leaf0")]),
        ({"set": {"host.rate": "100Gbps"}}, []),
        (override("xpu7-nic7", rate="100Gbps"), []),
    ],
)
def test_the_finding_is_at_the_link_that_is_slow(tmp_path, options, expected):
    assert findings(tmp_path, **options) == expected


def test_each_network_has_its_own_usual_rate(tmp_path):
    options = override("xpu1-upnic1", rate="500Gbps")
    assert findings(tmp_path, servers(4, 2, inner="nvlink"), **options) == [("slow-link", "xpu1-upnic1")]


def test_the_counters_follow_the_bytes_and_reach_the_report(tmp_path):
    size = 256 * 2**10
    fault = "degrade=xpu1-nic1,rate=100Gbps"
    options = {"collective": "broadcast", "algo": "direct", "size": size, "ranks": 2, "workers": 0}
    fabriclab.run("rocev2", faults=[fault], out=tmp_path / "run", **options)
    lives = json.loads((tmp_path / "run/observed.json").read_text())["lives"]
    readings = {each["direction"]: each for life in lives for each in life["reading"].get("host_links", [])}
    for direction, gbps in (("xpu0->nic0", 400), ("nic1->xpu1", 100)):
        assert readings[direction]["sent_bytes"] == pytest.approx(size, rel=0.01)
        assert readings[direction]["rate"] == gbps * 10**9
        assert readings[direction]["busy_time"] == pytest.approx(size * 8000 / gbps, rel=0.01)
    assert cli("report", tmp_path / "run", "--out", tmp_path / "page.html").returncode == 0
    assert "<td>nic1-&gt;xpu1</td>" in (tmp_path / "page.html").read_text()


def test_a_run_that_succeeds_still_names_a_slow_host_link():
    fault = "degrade=xpu1-nic1,rate=100Gbps"
    run = cli("run", "plain", "--workers", "0", "--size", "4KiB", "--fault", fault)
    assert run.returncode == 0 and "slow-link at xpu1-nic1" in run.stdout
