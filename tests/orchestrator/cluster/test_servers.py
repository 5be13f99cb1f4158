"""A standing cluster with two networks, and a process for each device."""

import json
import os
import signal

import pytest

import fabriclab
from tests.orchestrator.cluster.driving import LocalCluster, eventually
from tests.orchestrator.cluster.test_metrics import scrape
from tests.support import cli, cli_json, servers, write

pytestmark = pytest.mark.slow

TOPOLOGY = servers(4, 2, outer="infiniband", inner="nvlink", planes=1)
JOB = ("--size=32KiB", "--iters=2")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    topology = write(folder, "servers.yaml", json.dumps(TOPOLOGY))
    with LocalCluster(folder / "cluster").up("--metrics=0", fabric=[topology]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def healthy():
    return fabriclab.run(TOPOLOGY, size="32KiB", iters=2, workers=0).digest


def dead_in(cluster):
    return {name for name, device in cluster.devices().items() if device["state"] == "dead"}


def down_in(cluster):
    return {link["name"] for link in cluster.json("status")["links"] if link["state"] == "down"}


def findings_of(cluster):
    return [(each["cause"], each["where"]) for each in cluster.json("diagnose")["findings"]]


def exported_digest(cluster, folder):
    cluster.do("export", f"--out={folder}/job.yaml")
    assert cli("drill", folder / "job.yaml", "--workers=0", "--out", folder / "drilled").returncode == 0
    return json.loads((folder / "drilled/result.json").read_text())["digest"]


def test_each_device_is_a_process_and_a_job_has_the_digest_of_a_run(cluster, healthy):
    devices = cluster.devices()
    assert {"xpu3", "nic3", "upnic3", "upsw1"} <= devices.keys()
    assert len({device["pid"] for device in devices.values()}) == len(devices)
    assert cluster.json("submit", *JOB)["digest"] == healthy
    assert findings_of(cluster) == []


@pytest.mark.parametrize(
    ("device", "cables"),
    [("nic3", {"nic3-tor1"}), ("upnic3", {"upnic3-upsw1"}), ("upsw1", {"upnic2-upsw1", "upnic3-upsw1"})],
)
def test_every_rank_outlives_a_nic_or_a_scale_up_switch(cluster, healthy, tmp_path, device, cables):
    cluster.do("fault", f"kill={device}")
    assert dead_in(cluster) == {device} and down_in(cluster) == cables
    result = cluster.json("submit", *JOB)
    assert result["ok"] and result["digest"] == exported_digest(cluster, tmp_path) != healthy
    assert findings_of(cluster) == [("dead-device", device)]
    cluster.do("fault", f"restart={device}")
    assert cluster.json("submit", *JOB)["digest"] == healthy


def test_a_dead_server_takes_all_its_devices_and_leaves_the_other_usable(cluster, healthy, tmp_path):
    cluster.endless_job()
    cluster.do("fault", "kill=host1")
    eventually(lambda: cluster.json("status")["jobs"][-1]["state"] == "failed")
    assert dead_in(cluster) == {"xpu2", "xpu3", "nic2", "nic3", "upnic2", "upnic3", "upsw1"}
    assert findings_of(cluster) == [("dead-device", "host1")]
    assert exported_digest(cluster, tmp_path) == cluster.json("status")["jobs"][-1]["digest"]
    assert cluster.json("submit", *JOB, "--ranks=2")["ok"]
    cluster.do("fault", "restart=host1")
    assert cluster.json("submit", *JOB)["digest"] == healthy


def test_a_dead_xpu_takes_both_its_nics_and_a_restart_of_one_brings_all_back(cluster, healthy):
    cluster.do("fault", "kill=xpu1")
    assert dead_in(cluster) == {"xpu1", "nic1", "upnic1"}
    assert down_in(cluster) == {"nic1-tor1", "upnic1-upsw0"}
    cluster.do("fault", "restart=upnic1")
    assert dead_in(cluster) == set()
    assert cluster.json("submit", *JOB)["digest"] == healthy


def test_a_restart_of_an_xpu_in_a_dead_server_leaves_the_rest_dead(cluster):
    cluster.do("fault", "kill=host1")
    cluster.do("fault", "restart=xpu2")
    assert dead_in(cluster) == {"xpu3", "nic3", "upnic3", "upsw1"}
    assert cluster.json("submit", *JOB, "--ranks=3")["ok"]


@pytest.mark.parametrize("nic", ["nic1", "upnic2"])
def test_a_job_goes_on_when_a_nics_process_is_killed_and_its_folder_replays(cluster, healthy, tmp_path, nic):
    pid = cluster.devices()[nic]["pid"]
    submit = cluster.start("submit", "--size=1KiB", "--iters=20", "--out", tmp_path / "run")
    eventually(
        lambda: [job for job in cluster.json("status")["jobs"] if job["state"] == "running" and job["steps"]]
    )
    os.kill(pid, signal.SIGKILL)
    assert submit.wait() == 0, submit.log.read_text()
    assert dead_in(cluster) == {nic}
    digest = cluster.json("status")["jobs"][-1]["digest"]
    assert findings_of(cluster) == [("dead-device", nic)]
    assert cli_json("replay", tmp_path / "run", "--workers=0")["digest"] == digest
    assert exported_digest(cluster, tmp_path) == digest
    assert cluster.json("submit", *JOB)["ok"]
    cluster.do("fault", "--clear")
    assert cluster.json("submit", *JOB)["digest"] == healthy


def test_a_live_fault_on_a_scale_up_cable_is_diagnosed_and_exported(cluster, tmp_path):
    cluster.json("submit", "--size=1KiB", "--iters=20", "--detach")
    cluster.wait_for_steps(1)
    cluster.do("fault", "degrade=upnic0-upsw0,rate=100Gbps")
    digest = eventually(lambda: cluster.json("status")["jobs"][-1]["digest"])
    assert findings_of(cluster) == [("slow-link", "upnic0-upsw0")]
    assert exported_digest(cluster, tmp_path) == digest


def test_an_operator_may_tune_the_scale_up_network_but_not_recable_it(cluster, healthy):
    operator = f"--key={cluster.folder}/keys/operator.key"
    tuned = cluster.json("submit", *JOB, operator, "--set=scale_up.links.delay=1us")
    assert tuned["ok"] and tuned["digest"] != healthy
    for change, refusal in (
        ("scale_up.planes=2", "cannot change the cluster's devices"),
        ("scale_up=false", "cannot change the cluster's devices"),
        ("scale_up.transport.congestion=examples/delay_controller.py", "scale_up.transport.congestion"),
    ):
        done = cluster.call("submit", operator, f"--set={change}")
        assert done.status == 2 and refusal in done.error
    assert cluster.call("fault", f"--key={cluster.folder}/keys/viewer.key", "kill=host1").status == 2


def test_the_metrics_tell_the_networks_apart(cluster):
    before = scrape(cluster)
    cluster.do("submit", *JOB, "--ranks=2")
    after = scrape(cluster)
    for metric in ("link_sent_bytes_total", "sent_frames_total", "round_trips_total"):
        assert after(metric, network="scale-up") > before(metric, network="scale-up")
        assert after(metric, network="scale-out") == before(metric, network="scale-out")
    for metric in ("idle_round_trip_seconds", "frame_bytes"):
        assert after(metric, network="scale-up") != after(metric, network="scale-out")
    assert after("device_up", device="upnic3", network="scale-up") == 1
