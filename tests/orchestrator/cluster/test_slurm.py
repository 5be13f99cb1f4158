"""The batch script, under a real Slurm of one node. It needs root, and Debian's slurm-wlm and munge."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import fabriclab
from tests.orchestrator.cluster.driving import eventually
from tests.orchestrator.cluster.stand_in import call
from tests.support import ROOT, write

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def slurm(tmp_path):
    host = socket.gethostname().partition(".")[0]
    munge = tmp_path / "munge"
    settings = f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={munge}.socket
        SlurmUser=root
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SlurmdParameters=config_overrides
        NodeName={host} NodeAddr=127.0.0.1 CPUs=4
        PartitionName=all Nodes={host} Default=YES
    """
    environment = os.environ | {
        "SLURM_CONF": str(write(tmp_path, "slurm.conf", settings)),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "FABRICLAB_HOME": str(tmp_path / "clusters"),
        "FABRICLAB_HOST": "127.0.0.1",
    }
    write(tmp_path, "cgroup.conf", "CgroupPlugin=cgroup/v1")
    call("mungekey", "--create", f"--keyfile={munge}.key")
    files = [
        f"--{flag}={munge}.{flag.partition('-')[0]}"
        for flag in ("socket", "key-file", "pid-file", "seed-file")
    ]
    with contextlib.ExitStack() as stack:
        for command in (["munged", "--foreground", "--force", *files], ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(daemon.terminate)
            eventually(Path(f"{munge}.socket").exists)
        eventually(
            lambda: (
                "idle" in subprocess.run(["sinfo"], env=environment, capture_output=True, text=True).stdout
            )
        )
        yield environment


def test_the_batch_script_runs_a_verified_job(slurm, tmp_path):
    script = ROOT / "examples/cluster.sbatch"
    output = tmp_path / "output"
    call(
        "sbatch",
        "--wait",
        "--ntasks=3",
        "--output",
        output,
        script,
        "upn512",
        "--set=links.loss=1%",
        env=slurm,
    )
    digest = fabriclab.run("upn512", set={"links.loss": 0.01}).digest
    assert f"digest {digest}" in output.read_text() and output.read_text().count("joined") == 3
    (kept,) = (tmp_path / "clusters").iterdir()
    assert sorted(path.name for path in kept.iterdir()) == ["cluster.log", "cluster.record"]
