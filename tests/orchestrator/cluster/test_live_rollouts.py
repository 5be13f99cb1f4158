"""Rollouts on a standing cluster, with a job and with none."""

import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.cluster.messages import Inject
from tests.orchestrator.cluster.driving import eventually
from tests.support import write

pytestmark = pytest.mark.slow

FABRIC = """
    profile: plain
    shape: {xpus: 2, planes: 2}
    manager: {detect: 1us, converge: 2us}
    devices: [{match: "*", firmware: "2.10"}]
    compatibility: [{firmware: "3", action: quarantine}]
    firmware:
      releases: [{firmware: "2.12", set: {latency: 5us}}]
"""


def switches(cluster):
    return [(each["state"], each["firmware"]) for name, each in cluster.devices().items() if "sw" in name]


def test_versions_last_from_job_to_job(bring_up, tmp_path):
    cluster = bring_up("--workers=0", fabric=[write(tmp_path, "fabric.yaml", FABRIC)])

    def step_us():
        return cluster.json("submit", "--size=8KiB")["steps_us"][0]

    healthy = step_us()
    assert (
        "batch 1 (sw0, sw1) would leave" in cluster.call("fault", "upgrade=sw*,firmware=2.12,batch=2").error
    )
    assert "done" in cluster.do("fault", "upgrade=sw*,firmware=2.12,batch=2,drain=false")
    assert step_us() > healthy + 4 and "2.12 on 2 (sw0, sw1)" in cluster.do("status")
    assert "rolled back" in cluster.do("fault", "upgrade=sw*,firmware=3,canary=1")
    assert "stopped" in cluster.do("fault", "upgrade=sw*,firmware=3")
    assert switches(cluster) == [("quarantined", "3"), ("up", "2.12")]

    # Under a job, which an export then repeats.
    job = cluster.endless_job()
    cluster.do("fault", "upgrade=sw*,firmware=2.11,reboot=3us")
    eventually(lambda: cluster.logged("rollout to 2.11 done"))
    cluster.do("fault", "upgrade=sw*,firmware=2.12,reboot=3us,slo.p99=8us")
    eventually(lambda: cluster.logged("rollout to 2.12 rolled back"))
    cluster.do("fault", "upgrade=sw*,firmware=2.13,reboot=3us,slo={p99: 1s, steps: 10000}")
    eventually(lambda: cluster.logged("undrained sw0")[3:])
    assert cluster.json("status")["faults"][0]["firmware"] == "2.13"
    cluster.do("fault", "--clear")
    eventually(lambda: cluster.logged("rollout to 2.13 stopped"))
    cluster.do("cancel")
    eventually(lambda: cluster.json("status")["jobs_ended"] == job)
    assert switches(cluster) == [("up", "2.13"), ("up", "2.11")]
    assert cluster.json("status")["counters"]["lost"] == 0
    (drill,) = fabriclab.drill(write(tmp_path, "export.yaml", cluster.do("export")), workers=0).drills
    assert [each.outcome for each in drill.result.rollouts] == ["done", "rolled back", "stopped"]
    assert step_us() == healthy

    # A target waits for a job, and a job's own upgrade ends with it.
    assert "for the next job" in cluster.do("fault", "upgrade=sw1,firmware=2.14,reboot=1s,slo.p99=1s")
    assert cluster.json("submit", "--size=8KiB")["rollouts"][0]["outcome"] == "unfinished"
    assert cluster.logged("is unfinished")
    own = cluster.json("submit", "--size=8KiB", "--iters=12", "--fault=upgrade=sw0,firmware=2.15,reboot=1us")
    assert own["rollouts"][0]["outcome"] == "done"
    assert switches(cluster) == [("up", "2.13"), ("up", "2.11")]


def test_a_cluster_verifies_an_image_with_its_own_keys_and_opens_no_file(bring_up, tmp_path):
    trusted, unknown = (fabriclab.keygen(tmp_path / name) for name in ("trusted.pem", "unknown.pem"))
    cluster = bring_up("--workers=0", f"--set=firmware.trusted_keys={trusted}")
    image = write(tmp_path, "sw.bin", "firmware")
    upgrade = f"upgrade=sw0,firmware=2.11,image={image}"
    fabriclab.sign(image, key=tmp_path / "unknown.pem", firmware="2.11")
    assert "no trusted key" in cluster.call("fault", upgrade).error
    assert "image: is missing" in cluster.call("fault", "upgrade=sw0,firmware=2.11").error
    refusal = cluster.call("submit", f"--set=firmware.trusted_keys={unknown}", f"--fault={upgrade}")
    assert "cannot change whom the cluster trusts" in refusal.error

    fabriclab.sign(image, key=tmp_path / "trusted.pem", firmware="2.11")
    by_path = Inject({"upgrade": "sw0", "firmware": "2.11", "image": str(image)}, wall_seconds=None)
    with (
        fabriclab.connect(cluster.folder)._access.open() as client,
        pytest.raises(ConfigError, match="no file"),
    ):
        client.ask(by_path, str)
    assert switches(cluster)[0] == ("up", None)
    cluster.do("fault", upgrade)
    assert switches(cluster)[0] == ("up", "2.11")
