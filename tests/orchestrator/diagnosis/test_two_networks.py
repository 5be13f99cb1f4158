import json

import pytest

import fabriclab
from tests.support import cli, servers

PAIRED = servers(outer="infiniband", inner="nvlink")


def findings(folder, topology=PAIRED, **options):
    job = {"size": "128KiB", "iters": 2, "algo": "ring", "workers": 0, "check": False}
    fabriclab.run(topology, **job | options, out=folder / "run")
    return [(each.cause, each.where) for each in fabriclab.diagnose(folder / "run").findings]


@pytest.mark.parametrize("job", [{}, {"algo": None}, {"algo": None, "collective": "alltoall"}])
@pytest.mark.parametrize("spines", [0, 1])
def test_a_healthy_run_has_no_finding(tmp_path, spines, job):
    assert findings(tmp_path, servers(outer="infiniband", inner="nvlink", spines=spines), **job) == []


@pytest.mark.parametrize(
    ("fault", "cause", "place"),
    [
        ("kill=nic2,at=5us", "dead-device", "nic2"),
        ("kill=upnic4,at=5us", "dead-device", "upnic4"),
        ("kill=upsw1,at=5us", "dead-device", "upsw1"),
        ("kill=xpu4,at=5us", "dead-device", "xpu4"),
        ("kill=host1,at=5us", "dead-device", "host1"),
        ("kill=host1,at=5us,duration=5us", "dead-device", "host1"),
        ("degrade=upnic1-upsw0,loss=5%", "lossy-link", "upnic1-upsw0"),
        ("degrade=nic2-*,loss=10%", "lossy-link", "nic2-tor2"),
        ("degrade=upnic1-upsw0,rate=500Gbps", "slow-link", "upnic1-upsw0"),
        ("degrade=nic2-*,rate=100Gbps", "slow-link", "nic2-tor2"),
    ],
)
def test_each_fault_is_one_finding(tmp_path, fault, cause, place):
    assert findings(tmp_path, faults=[fault]) == [(cause, place)]


def test_loss_on_all_cables_of_the_smaller_network_is_one_finding(tmp_path):
    """They are fewer than half of the fabric's cables, so judged among all each would be named."""
    topology = servers(planes=4) | {"links": {"loss": 0.1}}
    ((cause, place),) = findings(tmp_path, topology, collective="alltoall", algo=None)
    assert cause == "lossy-link" and "up" not in place


def test_a_delay_is_held_against_the_round_trip_of_its_own_network(tmp_path):
    far_apart = servers() | {"links": {"delay": "20us"}}
    fault = "degrade=upnic1-upsw0,delay=3us"
    assert findings(tmp_path, far_apart, faults=[fault]) == [("slow-link", "upnic1-upsw0")]


@pytest.mark.parametrize(
    "damage",
    [
        lambda plan: plan["scale_up"].update(frame=0),
        lambda plan: plan["scale_up"].update(domain_of=[0]),
        lambda plan: plan["servers"]["host0"].append("xpu99"),
        lambda plan: plan.pop("scale_up"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, damage):
    findings(tmp_path, size="1KiB")
    path = tmp_path / "run/observed.json"
    observed = json.loads(path.read_text())
    damage(observed["plan"])
    path.write_text(json.dumps(observed))
    done = cli("diagnose", path.parent)
    assert done.returncode == 2 and "is damaged" in done.stderr
