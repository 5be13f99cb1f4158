"""Workloads and job files on a standing cluster."""

import pytest
from msgspec.structs import replace

import fabriclab
from fabriclab.cli.commands.submit import _with_helpers
from fabriclab.model.job import FileProgram, Job, Reservation, ScriptProgram, SharedProgram, Tenant
from fabriclab.model.job_options import JobOptions
from fabriclab.orchestrator.cluster.authorization import checked_job
from fabriclab.orchestrator.jobs.build import build_job
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.orchestrator.cluster.driving import LocalCluster
from tests.orchestrator.cluster.test_export import repeated
from tests.support import write


def test_a_submitted_job_file_is_exported_with_the_same_digest(tmp_path):
    write(tmp_path, "helper.py", "NAP = '9us'")
    write(tmp_path, "nap.py", "import helper\nasync def main(xpu):\n    await xpu.compute(helper.NAP)")
    text = """
        jobs:
          - {name: noise, workload: incast, size: 8KiB, xpus: [xpu2, xpu0], background: true}
          - {name: nap, program: nap.py, reserve: {bandwidth: 1Gbps}}
    """
    with LocalCluster(tmp_path / "cluster").up("--workers=1") as cluster:
        for flags in (["--job", write(tmp_path, "jobs.yaml", text)], ["--workload=moe", "--param=hidden=8"]):
            result, home = cluster.json("submit", *flags), tmp_path / flags[0]
            home.mkdir()
            assert result["ok"] and result["jobs"][0]["steps_us"]
            assert repeated(cluster, home)["digest"] == result["digest"]


def test_a_cluster_admits_jobs_itself_whatever_the_client_has_checked():
    topology = load_topology("plain")
    one = Tenant("a", build_job(JobOptions(workload="moe", ranks=2), topology, str), [0, 1])

    def admit(*tenants):
        return checked_job(Job(SharedProgram(list(tenants), True), 99, b""), topology)

    assert (admit(one).tenants, admit(one).ranks) == ([one], 2)
    for tenants, words in (
        ([one, replace(one, name="b")], "not free"),
        ([replace(one, xpus=[0, 8])], "from 0 to 7"),
        ([replace(one, xpus=[0])], "an xPU for each"),
        ([replace(one, reservation=Reservation(reduce_slots=257))], "asks for 257"),
        ([replace(one, job=replace(one.job, params=b""))], "damaged"),
    ):
        with pytest.raises(fabriclab.ConfigError, match=words):
            admit(*tenants)


def test_a_script_reaches_the_cluster_as_a_script_and_is_refused(tmp_path):
    script = ScriptProgram(FileProgram(str(tmp_path / "train.py"), "print(1)"), "", [], 1, 0, 0, None)
    with pytest.raises(fabriclab.ConfigError, match="cannot run a PyTorch script"):
        checked_job(_with_helpers(Job(script, 2, b"")), load_topology("plain"))
