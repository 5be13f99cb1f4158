"""A job that is exported as a drill runs the same way again."""

import contextlib
import io
import json

import psutil
import pytest

from fabriclab.cli import main
from tests.orchestrator.cluster.driving import eventually
from tests.support import cli_json, write


def repeated(cluster, tmp_path):
    """The result of the latest job's export, which must pass."""
    cluster.do("export", "--out", tmp_path / "export.yaml")
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        main.fabriclab(
            ["drill", str(tmp_path / "export.yaml"), "--workers=0", "--json"], standalone_mode=False
        )
    return json.loads(out.getvalue())["drills"][0]["result"]


@pytest.mark.slow
def test_export_gives_a_drill_with_the_same_digest(cluster, tmp_path):
    write(tmp_path, "helper.py", "STEPS = 400")
    source = "import helper\nasync def main(xpu):\n    for _ in range(helper.STEPS):\n"
    program = write(
        tmp_path, "p.py", source + "        await xpu.allreduce([1.5] * 3000)\n        xpu.step()"
    )
    cluster.do("fault", "degrade=nic2-sw1,loss=1%")
    job = cluster.json("submit", "--program", program, "--detach", "--seed=4")["job"]
    cluster.wait_for_steps()
    cluster.do("fault", "degrade=nic1-sw1,rate=1Gbps", "--wall=50ms")
    cluster.do("fault", "flap=nic0-sw0,duration=2us,every=9us", "--wall=200ms")
    psutil.Process(cluster.devices()["sw0"]["pid"]).kill()
    eventually(
        lambda: cluster.logged("detected sw0 is dead")[-1:] and cluster.devices()["sw0"]["state"] == "dead"
    )
    cluster.do("fault", "restart=sw0")
    eventually(lambda: cluster.json("status")["state"] == "idle")
    ended = cluster.json("status")["jobs"][-1]
    cluster.do("export", job, "--out", tmp_path / "out/drill.yaml")
    program.unlink()
    (drill,) = cli_json("drill", tmp_path / "out/drill.yaml", "--workers=0")["drills"]
    assert (
        drill["ok"] and drill["result"]["digest"] == ended["digest"] and len(drill["result"]["faults"]) == 5
    )
    assert cluster.call("export", "--out", tmp_path / "out/drill.yaml").status == 2


@pytest.mark.slow
def test_an_endless_job_is_exported_with_the_steps_that_it_had(cluster, tmp_path):
    cluster.endless_job()
    cluster.do("fault", "kill=sw1")
    cluster.wait_for_steps()
    cluster.do("cancel")
    (drill,) = cli_json("drill", write(tmp_path, "d.yaml", cluster.do("export")), "--workers=0")["drills"]
    start = cluster.logged("started")[-1]["time_us"]
    injected = cluster.logged("injected")[-1]["time_us"]
    assert drill["ok"] and drill["result"]["faults"] == [
        {"kill": "sw1", "fired_us": pytest.approx(injected - start)}
    ]


def test_an_export_keeps_what_was_derived_from_a_fault_that_never_fired(cluster, tmp_path):
    result = cluster.json("submit", "--size=16KiB", "--fault=degrade=nic0-sw0,rate=800Gbps,at=1s")
    assert repeated(cluster, tmp_path)["digest"] == result["digest"]


def test_a_fault_that_is_cleared_before_its_time_fires_neither_in_the_job_nor_in_its_export(
    cluster, tmp_path
):
    source = (
        f"import asyncio, os\nasync def main(xpu):\n    while not os.path.exists({str(tmp_path / 'go')!r}):\n"
    )
    source += "        xpu.step()\n        await asyncio.sleep(1e-6)\n    await asyncio.sleep(20)"
    cluster.do("submit", "--program", write(tmp_path, "p.py", source), "--detach")
    cluster.wait_for_steps()
    for fault in ("kill=xpu1,at=10s", "restart=xpu2,at=10s", "--clear"):
        cluster.do("fault", fault)
    write(tmp_path, "go", "")
    eventually(lambda: cluster.json("status")["jobs"][-1]["state"] != "running")
    assert cluster.json("status")["jobs"][-1]["state"] == "done"
    assert [fault["fired_us"] for fault in repeated(cluster, tmp_path)["faults"]] == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("is_program", [False, True])
def test_the_export_of_a_cancelled_job_ends_at_the_time_of_the_cancel(cluster, tmp_path, is_program):
    if is_program:
        source = "async def main(xpu):\n    while True:\n        await xpu.barrier()\n        xpu.step()"
        cluster.do("submit", "--program", write(tmp_path, "p.py", source), "--detach")
        cluster.wait_for_steps()
    else:
        cluster.endless_job("--set=transport.give_up=10s")
        cluster.do("fault", "blackhole=nic0-sw*")
    cluster.do("cancel")
    job = cluster.json("status")["jobs"][-1]
    assert repeated(cluster, tmp_path)["time_us"] == pytest.approx(job["end_us"] - job["start_us"])


@pytest.mark.slow
def test_live_faults_on_host_links_show_in_status_and_are_repeated(cluster, tmp_path):
    cluster.do("fault", "degrade=xpu1-nic1,rate=50Gbps")
    assert {"name": "xpu1-nic1", "state": "degraded"} in cluster.json("status")["links"]
    source = "async def main(xpu):\n    for _ in range(150):\n"
    source += "        await xpu.allreduce([1.5] * 3000)\n        xpu.step()"
    cluster.do("submit", "--program", write(tmp_path, "p.py", source), "--detach")
    cluster.wait_for_steps()
    cluster.do("fault", "flap=xpu2-nic2,duration=2us,every=9us")
    for refused in ("down=xpu0-nic0", "degrade=xpu0-nic0,delay=1ns", "flap=xpu2-nic2,duration=8us,every=9us"):
        assert cluster.call("fault", refused).status == 2
    cluster.do("fault", "--clear")
    eventually(lambda: cluster.json("status")["state"] == "idle")
    again = repeated(cluster, tmp_path)
    assert again["digest"] == cluster.json("status")["jobs"][-1]["digest"]
    assert [fault["fired_us"] is not None for fault in again["faults"]] == [True, True]
