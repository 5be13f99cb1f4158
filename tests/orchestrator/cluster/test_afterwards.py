"""What a cluster leaves when it ends: its log and jobs, and nothing that says that it is still up."""

import errno
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from fabriclab.orchestrator.cluster import archive
from fabriclab.orchestrator.cluster.messages import EventLine, JobView, LogEntry
from fabriclab.orchestrator.cluster.state_dir import LOG_HEADING, StateDir
from tests.orchestrator.cluster.driving import Driver, eventually
from tests.support import ROOT, cli_json, write


@pytest.mark.slow
def test_a_live_drill_outlasts_down_and_the_next_up_until_it_is_purged(bring_up, tmp_path):
    cluster = bring_up("--workers=0")
    viewer = shutil.copy(cluster.folder / "keys/viewer.key", tmp_path)
    program = write(tmp_path, "p.py", "async def main(xpu):\n    print(xpu.params['token'])")
    cluster.do("submit", "--program", program, "--param=token=swordfish")
    digest = cluster.json("submit", "--size=8KiB", "--fault=kill=sw1,at=1us")["digest"]
    assert cluster.endless_job() == 3
    cluster.do("fault", "kill=sw0")
    eventually(lambda: cluster.logged("detected sw0 is dead"))
    assert "down --purge" in cluster.do("down")

    assert [path.name for path in cluster.folder.iterdir()] == ["cluster.record"]
    assert stat.S_IMODE((cluster.folder / "cluster.record").stat().st_mode) == 0o700
    assert cluster.logged("injected kill sw0") and cluster.json("logs")["entries"][-1]["event"] == "down"
    assert cluster.json("diagnose")["findings"][0]["where"] == "sw0"
    cluster.do("report", f"--out={tmp_path}/last.html")
    assert 'class="struck"' in (tmp_path / "last.html").read_text()
    assert "kill: sw0" in cluster.do("export")
    (drill,) = cli_json("drill", write(tmp_path, "2.yaml", cluster.do("export", 2)), "--workers=0")["drills"]
    assert drill["ok"] and drill["result"]["digest"] == digest
    assert "swordfish" in cluster.do("logs") and "swordfish" not in cluster.do("logs", "--key", viewer)
    assert "takes the admin key" in cluster.call("export", 1, "--key", viewer).error

    cluster = bring_up("--workers=0")
    assert cluster.json("submit", "--size=8", "--detach")["job"] == 4
    assert digest in cluster.do("export", 2) and cluster.logged("injected kill sw0")
    cluster.do("down", "--purge")
    assert not cluster.folder.exists() and cluster.call("logs").status == 1


def test_the_record_and_the_log_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "LINES_KEPT", 10)
    monkeypatch.setattr(archive, "JOBS_KEPT", 3)
    state_dir = StateDir(str(tmp_path))
    for number in range(1, 46):
        state_dir.archive.add_line(EventLine(LogEntry(number, "", 0, number, "done", "")))
        state_dir.archive.add_job(JobView(number, "done"), None)
    assert sorted(path.name for path in state_dir.archive.folder.glob("*.job")) == [
        "43.job",
        "44.job",
        "45.job",
    ]
    assert [line.entry.number for line in state_dir.archive.lines()] == list(range(36, 46))
    assert (state_dir.archive.folder / "log.jsonl").read_text().count("\n") <= 20
    state_dir.log.write_text(LOG_HEADING + "an old line\n" * 200_000 + "the last line\n")
    state_dir.clear()
    kept = state_dir.log.read_text()
    assert (
        len(kept) <= 2**20 and kept.startswith(f"{LOG_HEADING}an old line\n") and kept.endswith("last line\n")
    )


@pytest.mark.slow
def test_a_closed_terminal_stops_a_cluster_in_order(bring_up, tmp_path):
    ready = tmp_path / "ready"
    cluster = bring_up("--workers=0", f"--ready-file={ready}")
    eventually(ready.exists)
    cluster.orchestrator.send_signal(signal.SIGHUP)
    assert cluster.orchestrator.wait(30) == 130
    assert not ready.exists()
    assert [path.name for path in cluster.folder.rglob("*") if path.is_file()] == ["log.jsonl"]


def test_a_full_disk_gives_one_line_and_leaves_no_log(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", full)
    done = Driver(tmp_path).call("up", "plain", "--detach")
    assert done.status == 2 and "No space left on device" in done.error
    assert not (tmp_path / "cluster.log").exists()


@pytest.mark.parametrize("text", ["", LOG_HEADING[:9]])
def test_a_log_that_a_full_disk_cut_short_is_still_ours(tmp_path, text):
    write(tmp_path, "cluster.log", text)
    assert "was not up" in Driver(tmp_path).do("down")


@pytest.mark.parametrize(
    ("resolved", "own", "chosen"),
    [
        ("127.0.1.1", "fe80::1 192.0.2.7", "192.0.2.7"),
        ("192.0.2.9", "192.0.2.7", "192.0.2.9"),
        ("", "", "127.0.0.1"),
    ],
)
def test_the_batch_script_listens_where_other_nodes_can_reach_it(tmp_path, resolved, own, chosen):
    """Every command that it calls is a stand-in, so nothing listens."""
    commands = {"getent": f"echo {resolved}", "hostname": f"echo {own}", "fabriclab": 'echo "$@"', "srun": ""}
    for name, line in commands.items():
        write(tmp_path, name, f"#!/bin/sh\n{line}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}
    done = subprocess.run(
        ["bash", ROOT / "examples/cluster.sbatch"], env=environment, capture_output=True, text=True
    )
    assert f"--remote {chosen}:0" in done.stdout
