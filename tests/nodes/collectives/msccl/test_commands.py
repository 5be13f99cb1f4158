"""An MSCCL file works wherever an algorithm's file does."""

import shutil

import pytest
from msgspec.structs import replace

import fabriclab
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import JobOptions
from fabriclab.orchestrator.cluster.authorization import NotAllowed, admit
from fabriclab.orchestrator.cluster.messages import Submit
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.nodes.collectives.msccl.files import DOUBLING, RING, File, direct, edited
from tests.support import cli, cli_json, run, write


@pytest.mark.slow
def test_a_run_folder_replays_without_the_file(tmp_path):
    algo = shutil.copy(DOUBLING, tmp_path)
    first = cli_json("run", "plain", "--algo", algo, "--size", 64, "--workers", 0, "--out", tmp_path / "run")
    (tmp_path / DOUBLING.name).unlink()
    assert cli_json("replay", tmp_path / "run")["digest"] == first["digest"]


def test_a_job_file_gives_it_as_many_xpus_as_it_is_for(tmp_path):
    direct("broadcast", 3, root=2).save(tmp_path)
    jobs = write(
        tmp_path, "jobs.yaml", "jobs: [{name: a, algo: broadcast.xml, size: 64}, {name: b, size: 64}]"
    )
    assert [rank.job for rank in run(job=jobs, workers=0).ranks] == [*"aaabbbbb"]


def test_a_workload_overlaps_its_calls():
    assert len(run(workload="training", algo=RING, size="16KiB", iters=1, workers=0).ranks) == 4


@pytest.mark.slow
def test_bench_warns_once_for_all_its_sizes():
    done = cli("bench", "allreduce", "plain", "--algo", RING, "-b", 4, "-e", 16, "-f", 2, "-n", 1)
    assert (done.returncode, done.stderr.count("was padded")) == (0, 1)


def test_compare_runs_the_files_job_in_every_row(tmp_path):
    algo = direct("allgather", 3, maxBytes=2400).save(tmp_path)
    built_in, of_the_file = fabriclab.compare("plain", sweep=[f"algo=direct,{algo}"]).rows
    assert (built_in.ranks, built_in.algorithms, of_the_file.algorithms) == (3, ["direct"], [algo.name])
    # The two send the same messages.
    assert built_in.time_us == pytest.approx(of_the_file.time_us, rel=0.02)
    with pytest.raises(fabriclab.ConfigError, match="fixed number of ranks"):
        fabriclab.compare(["plain", "rocev2"], algo=algo, ranks="all")


@pytest.mark.slow
def test_a_chaos_campaign(tmp_path):
    assert fabriclab.chaos("plain", algo=direct("gather", 3, root=1).save(tmp_path), runs=6).ok


@pytest.mark.slow
def test_races_takes_its_job_from_the_file(tmp_path):
    algo = direct("scatter", 3, 7, root=1, maxBytes=1000).save(tmp_path)
    clean = cli("races", "plain", "--algo", algo, "--seeds", 1)
    assert (clean.returncode, clean.stderr) == (0, "")
    racy = edited(tmp_path, RING, 12, 'depid="1" deps="0"', 'depid="-1" deps="-1"')
    (race,) = cli_json("races", "plain", "--algo", racy, "--seeds", 1)["races"]
    assert (race["first"]["line"], race["second"]["line"]) == (19, 12)


@pytest.mark.slow
def test_a_drill(tmp_path):
    shutil.copy(RING, tmp_path)
    job = f"job: {{algo: {RING.name}, size: 64KiB}}"
    drill = write(tmp_path, "drill.yaml", f"version: 1\ntopology: plain\n{job}\nexpect: {{invariants: true}}")
    assert cli("drill", drill).returncode == 0


def test_scratch_counts_against_the_memory(tmp_path):
    file = File("allreduce", 1, 1, inplace=1)
    file.declared["s_chunks"] = 30_000
    file.add(0, "cpy", "i0", "s29999")
    with pytest.raises(fabriclab.ConfigError, match="memory"):
        run(algo=file.save(tmp_path), size="100MiB")


def test_an_operator_may_submit_one_and_the_cluster_checks_its_text_again():
    topology = load_topology("plain")
    job_set = build_job_set(JobOptions(algo=RING), topology, str)

    def submit(**changes):
        jobs = job_set.with_programs(lambda program: replace(program, **changes))
        request = Submit(topology=topology.written, job_set=jobs, seed=0, time_limit=None)
        return admit("operator", request, topology)[0].job_set.lone_program

    elsewhere = SourceFile("/nowhere/ring.xml", RING.read_text())
    admitted = submit(file=replace(elsewhere, helpers={"code.py": b""}), algo="code.py")
    assert (admitted.file, admitted.algo, admitted.runs_user_code) == (elsewhere, elsewhere.path, False)
    with pytest.raises(fabriclab.ConfigError, match=r"ring\.xml:1: is not well-formed"):
        submit(file=replace(elsewhere, source="import os"))
    for file in (None, replace(elsewhere, path="/nowhere/ring.py")):
        with pytest.raises(NotAllowed):
            submit(file=file)
