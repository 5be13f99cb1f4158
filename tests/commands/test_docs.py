"""The manual's commands and examples run, and it leaves out no key, flag or counter."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fabriclab.cli.main import fabriclab as commands
from fabriclab.core.counters import Counters
from fabriclab.orchestrator.topology.schema import json_schema
from tests.support import ROOT, cli, cli_json, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()))
    ]


@pytest.mark.parametrize("block", blocks("console"))
def test_commands(block, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "\n".join(line[2:] for line in block.splitlines() if line.startswith("$ "))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("block", blocks("python"))
def test_python(block, tmp_path):
    assert subprocess.run([sys.executable, write(tmp_path, "example.py", block)]).returncode == 0


@pytest.mark.parametrize("block", blocks("yaml"))
def test_topologies(block, tmp_path):
    assert cli("run", write(tmp_path, "example.yaml", block), "--workers=0").returncode == 0


def test_the_counter_example():
    result = cli_json(
        "run", "upn512", "--program", ROOT / "examples/counter.py", "--workers=0", "--set=links.loss=0.1"
    )
    assert result["ranks"][0]["result"] == {"counter": 160, "each ticket drawn once": True}


def test_every_key_flag_and_counter_is_in_the_manual():
    schema = json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    flags = {
        flag for command in commands.commands.values() for option in command.params for flag in option.opts
    }
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", MANUAL))
    words = {*keys, *flags, *commands.commands, *Counters.__struct_fields__}
    assert {word for word in words if not re.search(rf"(?<!\w){word}\b", code)} == set()


def test_every_path_and_link_in_the_manual_exists():
    for path in re.findall(r"`((?:fabriclab|nodes|switchd|orchestrator|tests|examples)/[\w/.]*)`", MANUAL):
        assert (ROOT / path).exists(), path
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
