"""No verdict says that something was met, or right, when nothing was checked."""

import pytest

import fabriclab
from tests.orchestrator.experiments.test_drills import misses, report_of
from tests.orchestrator.jobs.support import share
from tests.support import cli, cli_json, write

PROGRAM = """
    import pathlib

    from fabriclab import PeerUnreachable

    async def main(xpu):
        {first}
        for step in range({steps}):
            await xpu.allreduce(1)
            xpu.step()
        return {result}
"""
FLAP = "{at: 1us, flap: nic1-sw0, duration: 2us}"
KILL = "{at: 0us, kill: sw0}"


@pytest.fixture
def drill(tmp_path):
    def report(expect, *, fault=FLAP, job="{program: p.py}", first="pass", steps=4, result=7):
        write(tmp_path, "p.py", PROGRAM.format(first=first, steps=steps, result=result))
        text = f"topology: plain\nranks: 3\njob: {job}\nfaults: [{fault}]\nexpect: {expect}"
        return report_of(write(tmp_path, "d.yaml", text))

    return report


def got(report, name):
    return next(check.got for check in report.checks() if check.name == name)


@pytest.mark.parametrize(
    ("expect", "missed"),
    [
        ("{ok: false, same_results: true}", ["ok", "same_results"]),
        ("{error: NameError}", ["error"]),
        ("{ok: false, jobs: {job: {ok: false}}}", ["ok", "job ok"]),
        ("{error: NameError, succeeds_without_faults: false}", []),
    ],
)
def test_a_failure_that_the_faults_did_not_cause_meets_nothing(drill, expect, missed):
    report = drill(expect, fault=KILL, first="typo")
    assert misses(report) == missed
    assert all("without faults" in got(report, name) for name in missed)


def test_a_failure_from_the_faults_is_met_but_leaves_no_results_to_compare(drill):
    report = drill("{ok: false, same_results: true}", fault=KILL)
    assert misses(report) == ["same_results"] and got(report, "same_results").startswith("unknown")


def test_a_drill_with_no_fault_may_expect_the_jobs_own_error(drill):
    assert misses(drill("{error: NameError}", fault="", first="typo")) == []


def test_the_results_of_those_that_outlive_a_rank_are_compared(drill):
    report = drill(
        "{same_results: true}", fault="{step: 2, kill: xpu1}", job="{program: programs/elastic.py}"
    )
    assert misses(report) == ["same_results"] and "returned 2, but 3" in got(report, "same_results")


@pytest.mark.parametrize(
    ("expect", "missed"),
    [
        ("{ok: true}", ["steps"]),
        ("{slowdown: {min: 1}, same_results: true}", ["same_results", "steps", "slowdown"]),
    ],
)
def test_a_second_run_that_resumes_from_the_first_fails_the_drill(drill, tmp_path, expect, missed):
    mark = f"pathlib.Path({str(tmp_path / 'done')!r})"
    report = drill(expect, steps=f"1 if {mark}.exists() else 4", result=f"{mark}.touch()")
    assert misses(report) == missed and report.slowdown is None
    assert got(report, "steps").startswith("4 with the faults and 1 without")


def test_a_program_that_runs_for_a_fixed_time_fails_only_a_comparison(drill):
    timed = "while xpu.now < 20e-6: await xpu.allreduce(1); xpu.step()"
    assert misses(drill("{ok: true}", first=timed, steps=0)) == []
    assert misses(drill("{slowdown: {max: 9}}", first=timed, steps=0)) == ["steps", "slowdown"]


def test_steps_that_are_redone_after_a_shrink_are_no_mismatch(drill, tmp_path):
    source = """
        from fabriclab import PeerUnreachable

        async def main(xpu):
            group = xpu
            while True:
                try:
                    for step in range(4):
                        await group.allreduce(1)
                        xpu.step()
                    return
                except PeerUnreachable:
                    group = await group.shrink()
    """
    write(tmp_path, "again.py", source)
    report = drill("{slowdown: {min: 1}}", fault="{step: 2, kill: xpu1}", job="{program: again.py}")
    assert misses(report) == [] and len(report.outcome.result.steps_us) > len(report.clean.result.steps_us)


async def endless(xpu):
    await xpu.recv(0)


@pytest.mark.parametrize("kind", ["collective", "flows", "program"])
def test_a_background_job_that_got_nowhere_is_not_ok(tmp_path, kind):
    # The third rank has no part in the flow, so its program ends at once.
    flows = write(tmp_path, "flows.csv", "src,dst,size\n0,1,4MiB")
    keys = {"collective": {"size": "4MiB"}, "flows": {"flows": flows}, "program": {"program": endless}}[kind]
    quick = {"size": 64, "xpus": 2, "background": True}
    with pytest.warns(UserWarning, match="nothing of the background job 'slow' was checked"):
        result = share(
            main={"size": 1024, "iters": 3, "xpus": 2},
            slow=keys | {"xpus": 3, "background": True},
            quick=quick,
        )
    assert [job.ok for job in result.jobs] == [True, None, True]
    assert result.ok and result.jobs[1].steps_us == []


def test_the_summary_and_a_drill_say_that_nothing_was_checked(tmp_path):
    jobs = write(tmp_path, "j.yaml", "jobs: [{name: a, size: 1KiB}, {name: b, size: 4MiB, background: true}]")
    done = cli("run", "plain", "--job", jobs, "--workers=0")
    assert "b: nothing checked" in done.stdout and "right" not in done.stdout and "warning" in done.stderr
    report = report_of(
        write(tmp_path, "d.yaml", "topology: plain\njob: j.yaml\nexpect: {jobs: {b: {ok: true}}}")
    )
    assert misses(report) == ["b ok"] and len(report.warnings) == 1


def test_diagnose_begins_with_the_jobs_own_error(tmp_path):
    async def main(xpu):
        assert xpu.rank != 2, "the third"
        await xpu.barrier()

    fabriclab.run("plain", main, check=False, out=tmp_path / "r")
    first_line = cli("diagnose", tmp_path / "r").stdout.splitlines()[0]
    assert first_line.startswith("FAILED     AssertionError on rank 2: the third")
    error = cli_json("diagnose", tmp_path / "r")["error"]
    assert (error["type"], error["rank"]) == ("AssertionError", 2)
