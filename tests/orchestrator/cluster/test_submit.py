"""Workloads and job files on a standing cluster."""

import pytest
from msgspec.structs import replace

import fabriclab
from fabriclab.api.cluster.submitting import _with_helpers
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job import Reservation, SourceFile
from fabriclab.model.job_options import JobOptions
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.orchestrator.cluster.authorization import checked_jobs
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.orchestrator.cluster.driving import LocalCluster
from tests.orchestrator.cluster.test_export import repeated
from tests.support import write


@pytest.mark.slow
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
            result = cluster.json("submit", *flags)
            folder = tmp_path / flags[0]
            folder.mkdir()
            assert result["ok"] and result["jobs"][0]["steps_us"]
            assert repeated(cluster, folder)["digest"] == result["digest"]
        flows = write(tmp_path, "flows.yaml", "{fidelity: flow, jobs: [{name: a}]}")
        assert "a cluster runs only full" in cluster.call("submit", "--job", flows).error


def test_a_cluster_refuses_jobs_of_another_fidelity():
    topology = load_topology("plain")
    with pytest.raises(fabriclab.ConfigError, match="a cluster runs only full"):
        checked_jobs(build_job_set(JobOptions(), topology, str, fidelity=Fidelity.FLOW), topology)


def test_a_cluster_admits_jobs_itself_whatever_the_client_has_checked():
    topology = load_topology("plain")
    (alone,) = build_job_set(JobOptions(workload="moe", ranks=2), topology, str).jobs
    one = replace(alone, name="a")

    def admit(*jobs):
        return checked_jobs(JobSet(list(jobs), is_job_file=True, isolated=True), topology)

    assert (admit(one).jobs, admit(one).ranks) == ([one], 2)
    for jobs, words in (
        ([one, replace(one, name="b")], "not free"),
        ([replace(one, xpus=[0, 8])], "from 0 to 7"),
        ([replace(one, xpus=[])], "leaves no xPU for a rank"),
        ([replace(one, reservation=Reservation(reduce_slots=257))], "asks for 257"),
        ([replace(one, params=b"")], "damaged"),
        ([], "list 1 to"),
    ):
        with pytest.raises(fabriclab.ConfigError, match=words):
            admit(*jobs)


@pytest.mark.parametrize(
    "change",
    [{"xpus": [1, 0]}, {"xpus": [0, 99]}, {"background": True}, {"reservation": Reservation(priority=7)}],
)
def test_a_job_outside_a_job_file_cannot_place_itself(change):
    topology = load_topology("plain")
    job_set = build_job_set(JobOptions(ranks=2), topology, str)
    assert checked_jobs(job_set, topology) == job_set
    with pytest.raises(fabriclab.ConfigError, match="only the jobs of a job file"):
        checked_jobs(JobSet([replace(job_set.jobs[0], **change)]), topology)
    for jobs in ([], job_set.jobs * 2):
        with pytest.raises(fabriclab.ConfigError, match="expected one job"):
            checked_jobs(JobSet(jobs), topology)


def test_a_script_reaches_the_cluster_as_a_script_and_is_refused(tmp_path):
    script = ScriptProgram(file=SourceFile(str(tmp_path / "train.py"), "print(1)"))
    with pytest.raises(fabriclab.ConfigError, match="cannot run a PyTorch script"):
        checked_jobs(JobSet.of_one(_with_helpers(script), ranks=2, params=b""), load_topology("plain"))
