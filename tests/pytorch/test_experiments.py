"""`races`, `chaos` and `compare` with a script."""

import json
import shlex
from pathlib import Path

import pytest

import fabriclab
from fabriclab.nodes.script import calls
from tests.support import cli

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

SCRIPT = Path(__file__).parent / "scripts/two_steps.py"
JOB = {"script": SCRIPT, "ranks": 2}


def test_races_finds_a_scripts_race():
    words = "--script", SCRIPT, "--args", "'reuses its buffer'", "--ranks=2", "--seeds=1", "--json"
    done = cli("races", "upn512", *words)
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    (race,) = result["races"]
    assert (race["first"]["access"], race["second"]["access"], race["second"]["rank"]) == ("send", "write", 0)
    assert SCRIPT.read_text().splitlines()[race["second"]["line"] - 1].strip() == "x.zero_()"
    assert shlex.split(race["command"])[-2:] == [str(SCRIPT), "reuses its buffer"]
    assert result["accesses"] and not result["failures"]


def test_compare_gives_a_step_time_only_where_computing_is_charged():
    charged, free = fabriclab.compare(["dgx-h100", "rocev2"], **JOB).records()
    assert free["computing_is_free"] and not charged["computing_is_free"]
    assert charged["median_step_us"] > 0 and charged["step_us"] > 0
    assert free["median_step_us"] is free["step_us"] is free["p99_us"] is free["joules_per_step"] is None
    assert charged["steps"] == free["steps"] == 2
    assert charged["calls_bytes"] == free["calls_bytes"] > 3 * 33 * 32 * 4
    assert 0 < charged["calls_us"] < free["calls_us"]


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:.*crossed the fabric")
def test_a_script_that_calls_nobody_passes_nothing(tmp_path):
    job = JOB | {"args": ["alone"]}
    searched = fabriclab.races("upn512", **job)
    assert searched.seeds == 3
    assert {each.type for each in searched.failures} == {"NothingChecked"}
    (failure,) = fabriclab.chaos("upn512", runs=1, out=tmp_path, **job).failures
    assert (failure.type, failure.drill) == ("NothingChecked", None)
    assert fabriclab.compare("upn512", **job).rows[0].error.type == "NothingChecked"


@pytest.mark.soak
def test_chaos_passes_a_sound_script(tmp_path):
    result = fabriclab.chaos("upn512", runs=4, same_results=True, out=tmp_path, **JOB)
    assert result.ok, result.failures
    assert result.runs_compared + result.typed_errors == 4
    assert result.calls_compared > 0


@pytest.mark.soak
def test_chaos_finds_a_result_that_a_fault_changes_and_its_drill_repeats_that(tmp_path, monkeypatch):
    perform = calls.Calls._perform

    async def wrong_when_late(self, group, call):
        done = await perform(self, group, call)
        if call.name == "allreduce" and self._clock.now > 500 * 10**6:
            done.parts = [bytes(len(done.parts[0]))]
        return done

    monkeypatch.setattr(calls.Calls, "_perform", wrong_when_late)
    pause = {"pause": "xpu1", "step": 1, "duration": "600us"}
    options = {"faults": [pause], "set": {"transport.give_up": "10ms"}, "cores": 1, "out": tmp_path}
    (failure,) = fabriclab.chaos("upn512", runs=1, **options, **JOB).failures
    assert failure.type == "WrongResult"
    assert len(failure.faults) == 1
    assert (Path(failure.drill).parent / "code" / SCRIPT.name).exists()
    assert not fabriclab.drill(failure.drill, workers=0).ok
    monkeypatch.undo()
    assert fabriclab.drill(failure.drill, workers=0).ok
