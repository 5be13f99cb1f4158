"""What a release's manual shows, and what its users stored, works with today's code.

Each release has a folder here, made with that release and never edited afterwards. `files/` has programs,
topologies, drills and job files, `runs/` has run folders, and `surface.yaml` lists what the manual shows.
"""

import functools
import inspect
import json
import runpy
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import fabriclab
from fabriclab.api.running import Options
from fabriclab.cli import main
from fabriclab.orchestrator.experiments.drill.schema import DrillFile
from fabriclab.orchestrator.jobs.schema import JobFile
from fabriclab.orchestrator.results import result
from fabriclab.orchestrator.topology.keys.sections import LinkKeys
from fabriclab.orchestrator.topology.schema import TopologyFile
from tests.compatibility.commands import answer_to, fields_of, typed

RELEASE = Path(__file__).with_name("0.1.0")
SURFACE = YAML(typ="safe").load(RELEASE / "surface.yaml")
FORMATS = {"topology": TopologyFile, "drill": DrillFile, "job file": JobFile}
RUNS = [
    pytest.param(path.parent.name, marks=[pytest.mark.torch] if path.parent.name == "script" else [])
    for path in sorted(RELEASE.glob("runs/*/run.json"))
]


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Commands write files, so they work in a copy of the release's folder."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "files")
    return tmp_path


def lost_flags():
    lost = set()
    for name, flags in SURFACE["flags"].items():
        known = {flag for option in main.fabriclab.commands[name].params for flag in option.opts}
        lost |= {f"{name} {flag}" for flag in flags if flag not in known}
    return lost


def section_at(model, path):
    """In a path, `faults[]` stands for an entry of that list, and `any` for an entry of a mapping."""
    for step in filter(None, path.split(".")):
        if step != "any":
            model = model.model_fields[step.removesuffix("[]")].annotation
        if step == "any" or step.endswith("[]"):
            model = typing.get_args(model)[-1]
    return model


def lost_keys():
    return {
        f"{name}: {path}.{key}"
        for name, sections in SURFACE["keys"].items()
        for path, keys in sections.items()
        for key in keys
        if key not in section_at(FORMATS[name], path).model_fields
    }


def lost_fields(command, document):
    return set(command.get("fields", ())) - fields_of(document)


def test_every_flag_is_still_there():
    assert lost_flags() == set()


def test_every_key_is_still_there():
    assert lost_keys() == set()


def test_every_bundled_name_is_still_there():
    _, bundled = answer_to("list")
    for kind, names in SURFACE["bundled"].items():
        assert set(names) <= {entry["name"] for entry in bundled[kind]}


def test_every_python_name_and_parameter_is_still_there():
    def named(name):
        return functools.reduce(getattr, name.split("."), fabriclab)

    python = SURFACE["python"]
    assert all(named(name) is not None for name in python["names"])
    assert set(python["keywords of run"]) <= set(Options.__annotations__)
    for name, parameters in python["parameters"].items():
        today = [each for each in inspect.signature(named(name)).parameters if each != "self"]
        assert today[: len(parameters)] == parameters, name


@pytest.mark.slow
@pytest.mark.parametrize("command", SURFACE["commands"], ids=lambda command: command["line"])
def test_a_command_ends_as_it_did_and_prints_every_field(command, copy):
    status, document = answer_to(command["line"])
    assert status == command["status"]
    assert lost_fields(command, document) == set()
    if "returned" in command:
        assert [rank["result"] for rank in document["ranks"]] == command["returned"]


@pytest.mark.slow
def test_the_manuals_python_runs(copy):
    assert runpy.run_path("from_python.py")["result"].ok


@pytest.mark.slow
def test_a_test_file_with_the_fixture_passes(copy):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "pytest_example.py"], capture_output=True, text=True
    )
    assert "8 passed" in done.stdout


@pytest.mark.parametrize("name", RUNS)
def test_a_run_folder_replays_with_the_same_verdict_errors_and_results(name, copy, monkeypatch):
    folder = copy / "runs" / name
    # A folder must need nothing that was beside it when it was made.
    shutil.rmtree(copy / "files")
    monkeypatch.chdir(copy)
    python = json.loads((folder / "run.json").read_text())["python"]
    if any(folder.rglob("*.pickle")) and python != "{}.{}".format(*sys.version_info):
        with pytest.raises(fabriclab.ConfigError, match=f"a function of Python {python}"):
            typed(f"replay {folder}")
        return

    def verdict(document):
        ranks = [(rank["error"] and rank["error"]["type"], rank["result"]) for rank in document["ranks"]]
        return document["ok"], ranks

    status, document = answer_to(f"replay {folder}")
    assert status == 0
    assert verdict(document) == verdict(json.loads((folder / "result.json").read_text()))


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASE.glob("runs/*")))
def test_a_folder_is_drawn(name, copy):
    assert typed(f"report ../runs/{name}")[0] == 0
    assert "<svg" in (copy / "runs" / name / "report.html").read_text()


def test_a_flag_that_is_taken_away_is_missed(monkeypatch):
    run = main.fabriclab.commands["run"]
    monkeypatch.setattr(run, "params", [option for option in run.params if "--spares" not in option.opts])
    assert lost_flags() == {"run --spares"}


def test_a_key_that_is_taken_away_is_missed(monkeypatch):
    monkeypatch.delitem(LinkKeys.model_fields, "jitter")
    with pytest.raises(fabriclab.ConfigError, match="unknown key"):
        fabriclab.run("plain", set={"links.jitter": "1ns"})
    assert "topology: links.jitter" in lost_keys()


def test_a_field_that_is_taken_away_is_missed(monkeypatch, copy):
    def without_steps(value):
        return {key: each for key, each in as_json(value).items() if key != "steps_us"}

    command, as_json = SURFACE["commands"][0], result.as_json
    monkeypatch.setattr(result.Result, "to_json", without_steps)
    assert lost_fields(command, answer_to(command["line"])[1]) == {"steps_us"}
