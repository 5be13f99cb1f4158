import json
from xml.etree import ElementTree

import pytest

import fabriclab
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.load import Amendments, read_drills
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.run.launch import RunOptions
from tests.support import cli, cli_json, write

DRILL = """
version: 1
topology: plain
set: {shape.planes: 2, shape.xpus: 3}
job: {collective: allreduce, size: 64KiB, iters: 10}
faults:
  - {step: 3, after: 1us, kill: sw0}
"""


def loaded(name):
    return read_drills(str(name), Amendments(RunOptions(seed=None, workers=0)))[0]


def report_of(name):
    drill = loaded(name)
    return DrillReport(drill, drill.run.execute(), drill.without_faults().execute())


def misses(report):
    return [check.name for check in report.checks() if not check.ok]


@pytest.mark.parametrize("name", catalog.drills())
@pytest.mark.slow
def test_a_bundled_drill_passes_also_as_a_copy(name, tmp_path):
    assert misses(report_of(write(tmp_path, "copy.yaml", catalog.drills()[name].read_text()))) == []


@pytest.mark.slow
def test_a_dozen_drills_are_listed_and_shown():
    names = [entry["name"] for entry in cli_json("list")["drills"]]
    assert len(names) >= 12 and cli("show", names[0]).stdout == catalog.drills()[names[0]].read_text()


@pytest.mark.slow
def test_the_figures_follow_from_two_plain_runs(tmp_path):
    job = {"size": "64KiB", "iters": 10, "set": {"shape.planes": 2, "shape.xpus": 3}}
    clean, faulty = (
        fabriclab.run("plain", **job),
        fabriclab.run("plain", **job, faults=["kill=sw0,step=3,after=1us"]),
    )
    (drill,) = cli_json("drill", write(tmp_path, "d.yaml", DRILL))["drills"]
    assert drill["ok"] and drill["slowdown"] == pytest.approx(faulty.time_us / clean.time_us)
    assert drill["recovery_us"] == pytest.approx(faulty.steps_us[3] - 1, abs=0.5)
    assert drill["result"]["digest"] == faulty.digest and drill["result"]["processes"] == 8


@pytest.mark.parametrize(
    ("expect", "missed"),
    [
        (
            "{ok: true, p50: {max: 5us}, p99: {min: 30us, max: 50us}, recovery: {min: 30us}}",
            [],
        ),
        ("{ok: false}", ["ok"]),
        ("{error: peerunreachable}", ["error"]),
        (
            "{time: {max: 30us}, p50: {min: 5us}, p95: {max: 5us}, p99: {max: 5us}}",
            ["time", "p50", "p95", "p99"],
        ),
        ("{recovery: {max: 30us}, slowdown: {max: 1.5}}", ["recovery", "slowdown"]),
        (
            "{counters: {lost: {max: 0}, corrupted: {min: 1}, host_fallbacks: {min: 3, max: 3}}}",
            ["lost", "corrupted"],
        ),
    ],
)
def test_each_expectation_can_fail(tmp_path, expect, missed):
    assert misses(report_of(write(tmp_path, "d.yaml", f"{DRILL}expect: {expect}"))) == missed


def test_a_fault_that_never_fired_and_a_figure_that_is_unknown_fail_the_drill(tmp_path):
    assert misses(report_of(write(tmp_path, "d.yaml", DRILL.replace("step: 3", "step: 30")))) == ["fault"]
    text = (
        DRILL.replace("sw0", "xpu0")
        + "expect: {error: PeerUnreachable, recovery: {max: 1s}, slowdown: {max: 9}}"
    )
    assert misses(report_of(write(tmp_path, "d.yaml", text.replace("1us", "1.01us")))) in (
        ["recovery", "slowdown"],
        ["slowdown"],
    )


def test_the_command_prints_a_timeline_and_writes_junit_in_which_names_stay_text(tmp_path):
    good, bad = (
        write(tmp_path, "good.yaml", DRILL),
        write(tmp_path, '<b>&"\x01.yaml', DRILL + "expect: {time: {max: 1us}}"),
    )
    done = cli(
        "drill", good, bad, "--workers=0", "--junit", tmp_path / "new/junit.xml", "--out", tmp_path / "runs"
    )
    labels = [line.split()[0] for line in done.stdout.splitlines()[:6]]
    assert done.returncode == 1 and labels == [
        "passed",
        "fault",
        "detected",
        "rerouted",
        "recovered",
        "slowdown",
    ]
    suite = ElementTree.parse(tmp_path / "new/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert [(case.get("name"), case.find("failure") is None) for case in suite] == [
        ("good", True),
        ('<b>&"\\x01', False),
    ]
    assert json.loads((tmp_path / "runs/good/result.json").read_text())["ok"]


def test_paths_lead_from_the_drills_folder_and_parameters_keep_their_case(tmp_path):
    write(tmp_path, "net.yaml", "shape: {xpus: 2}")
    write(tmp_path, "p.py", "async def main(xpu):\n    return xpu.params")
    text = "\ufeffTopology: net.yaml\r\nSEED: 7\r\n\r\njob: {Program: p.py, params: {N: {Deep: 1}}}\r\n"
    (tmp_path / "d.yaml").write_bytes(text.encode())
    result = report_of(tmp_path / "d.yaml").outcome.result
    assert (result.seed, len(result.ranks), result.ranks[0].result) == (7, 2, {"N": {"Deep": 1}})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", r":1: version: this fabriclab reads version 1"),
        ("topology: plain", "topology: upn51", r":2: topology: .*did you mean 'upn512'"),
        ("topology: plain", "", r":1: topology: is missing"),
        ("shape.planes", "shape.plains", r":3: shape.plains: unknown key; did you mean 'planes'"),
        ("64KiB", "64Kb", r":4: job.size: 'Kb' is not a unit"),
        ("iters", "itres", r":4: job.itres: unknown key; did you mean 'iters'"),
        ("collective: allreduce", "program: no.py", r":4: job.program: there is no file"),
        ("sw0", "sw9", r":6: kill: 'sw9' matches no device"),
        ("faults:", "expect: {p99: 4us}\nfaults:", r":5: expect.p99: needs a bound; write \{max: 4us\}"),
        ("faults:", "expect: {p99: {max: 4}}\nfaults:", r":5: expect.p99.max: 4 has no unit"),
        (
            "faults:",
            "expect: {slowdown: {min: 4, max: 1}}\nfaults:",
            r":5: expect.slowdown: min is above max",
        ),
        (
            "faults:",
            "expect: {error: PeerUnreachble}\nfaults:",
            r":5: expect.error: .*did you mean 'PeerUnreachable'",
        ),
        ("faults:", "expect: {ok: true, error: Deadlock}\nfaults:", r":5: expect.error: contradicts"),
        (
            "faults:",
            "expect: {counters: {lots: {min: 1}}}\nfaults:",
            r":5: expect.counters.lots: .*did you mean 'lost'",
        ),
        ("faults:", "seed: x\nfaults:", r":5: seed: expected a whole number"),
    ],
)
def test_a_mistake_gets_its_line_and_mend(tmp_path, old, new, message):
    path = tmp_path / "d.yaml"
    path.write_text(DRILL.lstrip().replace(old, new).lstrip())
    with pytest.raises(fabriclab.ConfigError, match=rf"d\.yaml{message}"):
        loaded(path)


def test_one_bad_file_keeps_all_from_running(tmp_path):
    done = cli("drill", "dead-plane", write(tmp_path, "bad.yaml", "job: 3"), "--junit", tmp_path / "j.xml")
    assert (done.returncode, done.stdout, (tmp_path / "j.xml").exists()) == (2, "", False)


def test_junit_overwrites_only_an_earlier_report(tmp_path):
    other = write(tmp_path, "result.json", "{}")
    assert (cli("drill", "dead-xpu", "--junit", other).returncode, other.read_text()) == (2, "{}")
    report = write(tmp_path, "report", "<testsuites/>")
    assert (
        cli("drill", "dead-xpu", "--workers=0", "--junit", report).returncode == 0
        and "dead-xpu" in report.read_text()
    )
