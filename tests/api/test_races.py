"""`fabriclab races`, and the checker and the hostile schedule in pytest and in chaos campaigns."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from tests.support import ROOT, cli, write

MAILBOX = ROOT / "tests" / "nodes" / "hostile" / "mailbox.py"
RACE = ROOT / "examples" / "race.py"
THREE_XPUS = {"profile": "plain", "shape": {"xpus": 3}}


def line_of(words):
    return next(number for number, line in enumerate(MAILBOX.read_text().splitlines(), 1) if words in line)


def races(program=None, **options):
    return fabriclab.races(THREE_XPUS, program, **{"cores": 1, "seeds": 2, **options})


def pairs_in(result):
    return [sorted([race.first.line, race.second.line]) for race in result.races]


@pytest.mark.parametrize(
    "bug", ["hasty", *(pytest.param(bug, marks=pytest.mark.slow) for bug in ("unfinished", "overwrite"))]
)
def test_a_race_is_reported_once_and_gives_a_wrong_result(bug):
    result = races(algo=MAILBOX, collective="allreduce", iters=3, params={"bug": bug}, seeds=4, seed=5)
    assert not result.ok and result.runs == 4
    assert pairs_in(result).count([line_of("# the write"), line_of("# the read")]) == 1
    assert result.races[0].seed == 5
    assert {failure.type for failure in result.failures} == {"WrongResult"}


def test_a_file_is_tried_on_every_collective_that_it_defines():
    result = races(algo=MAILBOX, size=64, op="max", iters=2, seeds=1)
    assert result.ok and result.accesses and result.runs == 2
    assert [work.partition(" on ")[0] for work in result.work] == [
        "mailbox.py allreduce (max) of 64 B fp32",
        "mailbox.py barrier",
    ]


@pytest.mark.slow
def test_a_changed_source_warns_and_leaves_it_ok():
    with pytest.warns(UserWarning, match=f"mailbox.py:{line_of('letter[:] = 0')}"):
        result = races(algo=MAILBOX, collective="allreduce", iters=1, params={"bug": "source"})
    assert result.ok and len(result.warnings) == 1


@pytest.mark.slow
def test_a_seed_that_fails_without_a_race_is_reported_as_such():
    async def main(xpu):
        if xpu.rank:
            await xpu.compute(f"{xpu.rank}us")
            await xpu.send(0, np.zeros(1))
        else:
            assert (await xpu.recv_any())[0] == 1, "rank 2 came first"

    assert races(main, schedule="natural").ok
    result = races(main, seeds=10)
    assert not result.ok and not result.races
    failure = result.failures[0]
    assert (failure.type, failure.message[:25]) == ("AssertionError", "rank 0: rank 2 came first")
    assert "no remote access was made" in str(result)


def test_it_is_not_ok_if_it_checked_nothing():
    async def idle(xpu):
        pass

    for result in (races(idle), races(algo="ring", collective="allreduce", ranks=1)):
        assert not result.ok and "nothing was checked in 2 of 2 runs" in str(result)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "nothing to check; give program"),
        ({"program": RACE, "seeds": 0}, "seeds: "),
        ({"program": RACE, "seed": 2**64 - 1}, "seeds: "),
        ({"algo": MAILBOX, "size": 0}, "size: with 0 bytes"),
        ({"algo": MAILBOX, "root": 1}, "has no root"),
        ({"algo": RACE}, "defines no collective"),
        ({"program": RACE, "junit": RACE}, "something else than a JUnit report"),
    ],
)
def test_bad_input_is_refused(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        races(**options)


@pytest.mark.slow
def test_a_stalled_rank_that_never_awaits_again_is_stopped():
    async def spins(xpu):
        await xpu.barrier()
        while True:
            pass

    assert races(spins, seeds=1, ranks=2, stall_limit="50ms").failures[0].type == "TimeLimit"


@pytest.mark.slow
def test_the_command_gives_json_junit_and_a_command_that_can_be_pasted(tmp_path):
    algo = write(tmp_path, "my <ring>.py", MAILBOX.read_text())
    flags = ["--param", "bug=hasty", "--set", "shape.xpus=3", "--fault", "drop=nic0->sw0,nth=2", "--iters", 3]
    done = cli(
        "races",
        "plain",
        "--algo",
        algo,
        *flags,
        "--seeds",
        3,
        "--cores",
        2,
        "--json",
        "--junit",
        "r.xml",
        cwd=tmp_path,
    )
    document = json.loads(done.stdout)
    assert done.returncode == 1 and document["ok"] is False
    race = document["races"][0]
    assert {"rank", "access", "file", "line"} <= race["first"].keys() & race["second"].keys()
    assert "--races --schedule hostile" in race["command"]

    def pasted(command):
        return json.loads(cli(*shlex.split(command)[1:], "--json", cwd=tmp_path).stdout)

    assert race in pasted(race["command"])["races"]
    failure = document["failures"][0]
    errors = [rank["error"]["message"] for rank in pasted(failure["command"])["ranks"] if rank["error"]]
    assert failure["message"].partition(": ")[2] in errors
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("6", "6")
    assert suite.find("testcase").get("name").startswith("my <ring>.py allreduce")
    assert cli("races", "plain", "--program", RACE, "--param", "mended=true", "--seeds", 2).returncode == 0


@pytest.mark.fabric(races=True, seeds=2)
def test_the_marker_turns_both_on(fabric):
    result = fabric.run(THREE_XPUS, RACE, params={"mended": True})
    assert (result.schedule, result.races, result.seed) == ("hostile", [], fabric.seed)
    with pytest.raises(fabriclab.DataRace):
        fabric.run(THREE_XPUS, RACE)


@pytest.mark.fabric(races=True, seeds=1, schedule="natural")
def test_in_a_test_a_changed_source_is_a_warning(fabric):
    with pytest.warns(UserWarning, match="mailbox.py"):
        result = fabric.run(THREE_XPUS, algo=MAILBOX, size=64, params={"bug": "source"})
    assert result.schedule == "natural"


@pytest.mark.slow
def test_a_campaign_keeps_both_in_the_drill_that_it_shrinks(tmp_path):
    result = fabriclab.chaos(
        "plain", runs=1, program=RACE, ranks=2, races=True, schedule="hostile", cores=1, out=tmp_path
    )
    (failure,) = result.failures
    assert failure.type == "DataRace" and (result.races, result.schedule) == (True, "hostile")
    job = read_yaml(Path(failure.drill)).data["job"]
    assert (job["races"], job["schedule"]) == (True, "hostile")
    (verdict,) = fabriclab.drill(failure.drill, workers=0).drills
    assert not verdict.ok and verdict.result.races
