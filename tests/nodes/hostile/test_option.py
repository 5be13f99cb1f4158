"""`schedule` with the other features: placements, faults, files, run folders and clusters."""

import asyncio

import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.api.listener import PYTHON
from fabriclab.api.running import plan_run
from fabriclab.orchestrator.cluster.authorization import checked_jobs
from tests.nodes.hostile.guarantees import RANKS, program_for
from tests.support import ROOT, cli, fingerprint, run, servers

JOB = {"algo": "ring", "size": 96}
TWO_JOBS = {"jobs": [{"name": "a", "ranks": 2, **JOB}, {"name": "b", "ranks": 2, **JOB}]}


def test_the_default_is_the_natural_schedule():
    natural = run(None, 3, schedule=" Natural", **JOB)
    assert fingerprint(natural) == fingerprint(run(None, 3, **JOB))
    assert natural.schedule == "natural"
    assert run(None, 3, schedule="hostile", **JOB).digest != natural.digest


@pytest.mark.slow
def test_it_repeats_in_any_placement_with_two_networks_a_fault_and_a_timeout():
    inner = program_for(1)

    async def main(xpu):
        return await asyncio.wait_for(inner(xpu), 100e-6)

    options = {"ranks": RANKS, "schedule": "hostile", "seed": 1, "faults": "kill=nic0,at=30us"}
    results = [fabriclab.run(servers(4, 2), main, workers=workers, **options) for workers in (0, 3)]
    assert results[0].faults[0].fired_us
    assert fingerprint(results[0]) == fingerprint(results[1])


@pytest.mark.parametrize("job", [JOB, {"job": TWO_JOBS}])
@pytest.mark.slow
def test_a_run_folder_keeps_it(tmp_path, job):
    result = run(None, 4, schedule="hostile", out=tmp_path / "run", **job)
    assert result.schedule == "hostile"
    assert fabriclab.replay(tmp_path / "run").matches


@pytest.mark.slow
def test_a_job_of_a_file_and_a_drill_have_the_key():
    first, second = TWO_JOBS["jobs"]
    natural = run(None, 4, job=TWO_JOBS)
    mixed = run(None, 4, job={"jobs": [first, {**second, "schedule": "hostile"}]}, seed=1)
    assert mixed.jobs[0].time_us == natural.jobs[0].time_us
    assert mixed.jobs[1].time_us > natural.jobs[1].time_us
    drill = {"topology": "plain", "ranks": 2, "job": JOB, "expect": {"ok": True}}
    for keys, flags in (({"schedule": "hostile"}, {}), ({}, {"schedule": "hostile"})):
        assert fabriclab.drill(drill | keys, workers=0, **flags).drills[0].result.schedule == "hostile"


@pytest.mark.parametrize("job", [JOB, {"job": TWO_JOBS}, {"program": ROOT / "examples" / "lock.py"}])
def test_a_cluster_keeps_it(job):
    planned = plan_run("plain", {"schedule": "hostile", **job}, PYTHON, usual_workers=0).run
    assert checked_jobs(planned.job_set, planned.topology).schedule == "hostile"


@pytest.mark.slow
def test_the_summary_and_the_report_say_that_times_mean_nothing(tmp_path):
    done = cli(
        "run", "plain", "--size", 96, "--schedule", "hostile", "--workers", 0, "--out", tmp_path / "run"
    )
    assert "its times mean nothing" in done.stdout and "bandwidth" not in done.stdout
    fabriclab.report(tmp_path / "run")
    assert "its times mean nothing" in (tmp_path / "run" / "report.html").read_text()


def test_what_is_about_time_refuses_it():
    with pytest.raises(ConfigError, match="schedule: the hostile schedule needs frames"):
        run(schedule="hostile", fidelity="flow")
    with pytest.raises(ConfigError, match="times mean nothing"):
        fabriclab.compare(["plain"], schedule="hostile")
    for expect in ({"time": {"max": "1ms"}}, {"jobs": {"a": {"p99": {"max": "1ms"}}}}):
        with pytest.raises(ConfigError, match=r"expect\..*times mean nothing"):
            fabriclab.drill({"topology": "plain", "job": TWO_JOBS, "expect": expect}, schedule="hostile")
    with pytest.raises(ConfigError, match="did you mean 'hostile'"):
        run(schedule="hostle")
