"""The manual's commands and examples run, and it leaves out no key, flag or counter."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fabriclab
from fabriclab.cli import main
from fabriclab.model.counters import Counters
from fabriclab.nodes.workloads import workload_names
from fabriclab.orchestrator.experiments.drill.schema import DrillFile
from fabriclab.orchestrator.topology.schema import json_schema
from fabriclab.orchestrator.topology.shapes.entries import SHAPE_KINDS
from fabriclab.transport.congestion.choice import controller_names
from tests.support import ROOT, cli, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# It is no part of the manual, so a key that only it names still counts as missing.
CONTRIBUTING = ROOT / "CONTRIBUTING.md"


def marks_of(page, commands=""):
    if re.search(r"availability .*--sweep|compare \S+-pod", commands):
        return [pytest.mark.soak, pytest.mark.timeout(1800)]
    return [] if page.name == "README.md" else [pytest.mark.slow]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}", marks=marks_of(page))
        for page in PAGES
        for number, block in enumerate(re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()))
    ]


def sessions():
    """Each block of commands, with the output that is shown in it or right below it."""
    return [
        pytest.param(*found, id=f"{page.stem}-{number}", marks=marks_of(page, found[0]))
        for page in PAGES
        for number, found in enumerate(
            re.findall(r"```console\n([^`]*)```(?:\n\n```text\n([^`]*)```)?", page.read_text())
        )
    ]


def unprinted(shown, printed):
    def lines(text):
        return set(re.sub(r"[\d.]+ s wall", "", text).splitlines())

    return lines(shown) - lines(printed) - {"...", ""}


def missing(words):
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", MANUAL))
    return {word for word in words if not re.search(rf"(?<!\w){word}\b", code)}


def typed(line, **options):
    """Only what needs a shell gets one, since a warm command starts sooner."""
    if re.fullmatch(r"fabriclab [^|<>&;$*{]*", re.sub("'.*?'", "", line)):
        return cli(*shlex.split(line, comments=True)[1:], **options)
    return subprocess.run(["sh", "-ec", line], capture_output=True, text=True, **options)


@pytest.mark.parametrize(("block", "output"), sessions())
def test_commands(block, output, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    lines = [line[2:] for line in block.splitlines() if line.startswith("$ ")]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["FABRICLAB_HOME"] = str(tmp_path / "clusters")
    printed = ""
    for line in ["\n".join(lines)] if any(line.endswith("&") for line in lines) else lines:
        done = typed(line, cwd=tmp_path, env=environment)
        if done.returncode:
            cli("down", env=environment)
        complaints = re.sub(r"(?m)^still .*, after \d+ s\n", "", done.stderr)
        assert (done.returncode, complaints) == (0, ""), line
        printed += done.stdout
    assert unprinted(re.sub(r"(?m)^\$ .*", "", block) + output, printed) == set()


def test_no_block_of_commands_is_passed_over():
    assert len(sessions()) == MANUAL.count("```console")


def test_the_demo_prints_what_the_readme_shows():
    command = re.search(r"(?m)^demo:.*\n\t\S+fabriclab (.*)", (ROOT / "Makefile").read_text())[1]
    shown = re.search(r"(?s)```text\n(.*?)```", MANUAL)[1]
    assert unprinted(shown, cli(*command.split()).stdout) == set()


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["published", "htsim", "hardware"])
def test_the_tables_of_validation_are_what_their_scripts_print(name):
    printed = subprocess.check_output([sys.executable, ROOT / f"benchmarks/{name}.py"], text=True)
    rows = re.findall(r"(?m)^\|.*", printed)
    assert rows and unprinted("\n".join(rows), (ROOT / "docs/validation.md").read_text()) == set()


@pytest.mark.parametrize("block", blocks("python"))
def test_python(block, tmp_path):
    runner = []
    if "def test_" in block:
        runner = ["-m", "pytest"]
    elif "async def allreduce" in block:
        runner = ["-m", "fabriclab", "run", "upn512", "--size=1KiB", "--workers=0", "--algo"]
    command = [sys.executable, *runner, write(tmp_path, "example.py", block)]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("block", blocks("yaml"))
def test_topologies_and_drills(block, tmp_path):
    assert (
        cli(
            "drill" if "expect:" in block else "run", write(tmp_path, "example.yaml", block), "--workers=0"
        ).returncode
        == 0
    )


def test_every_key_flag_and_counter_is_in_the_manual():
    schemas = json_schema(), DrillFile.model_json_schema()
    keys = {
        key
        for each in schemas
        for section in (each, *each["$defs"].values())
        for key in section["properties"]
    }
    flags = {
        flag
        for command in main.fabriclab.commands.values()
        for option in command.params
        for flag in option.opts
        if flag.startswith("-") and not (option.hidden and flag.startswith("--"))
    }
    assert missing({*keys, *flags, *main.fabriclab.commands, *Counters.__struct_fields__}) == set()


def test_every_public_call_and_result_field_is_in_the_manual():
    classes = (fabriclab.Xpu, fabriclab.GroupWindow, fabriclab.Handle)
    names = {name for each in classes for name in dir(each) if not name.startswith("_")}
    assert missing({*names, *fabriclab.Result.__annotations__, *fabriclab.__all__}) == set()


def test_every_workload_shape_and_controller_is_in_the_manual():
    assert missing({*workload_names(), *SHAPE_KINDS, *controller_names()}) == set()


def test_every_example_is_in_the_manual():
    assert missing(f"examples/{path.name}" for path in (ROOT / "examples").glob("[a-z]*.*")) == set()


def test_every_make_target_is_in_the_guide_for_contributors():
    targets = re.search(r"(?m)^\.PHONY: demo (.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"`make ([\w-]+)`", CONTRIBUTING.read_text())) == set(targets)


def test_each_function_on_the_path_of_a_put_is_in_its_file():
    section = (ROOT / "docs/architecture.md").read_text().split("## The path of one put")[1].split("\n## ")[0]
    steps = re.findall(r"\| `([\w/]+\.py)` \| ([^|]+) \|", section)
    assert steps
    for path, functions in steps:
        for name in re.findall(r"\w+", functions):
            assert f"def {name}(" in (ROOT / path).read_text(), (path, name)


def test_every_path_and_link_in_the_manual_exists():
    folders = "fabriclab|nodes|switchd|orchestrator|tests|examples|drills|docker"
    for page in (*PAGES, CONTRIBUTING):
        for path in re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text()):
            assert (ROOT / path).exists(), path
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
            text = (page.parent / (target or page.name)).read_text(errors="replace")
            headings = re.findall(r"(?m)^#+ (.*)", text)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
