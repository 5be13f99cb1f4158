"""What several test files share."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fabriclab
from tests.warm import run_command

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "fabriclab"]
EVERY_DEVICE = 10**6
HOSTILE = {"links.loss": 0.1, "links.corrupt": 0.03, "links.duplicate": 0.05, "links.reorder": 0.1}
PLANES = {"shape.planes": 2}
LEAF_SPINE = {"shape.kind": "leaf-spine", "shape.xpus_per_leaf": 3, "shape.spines": 2}


def run(program=None, xpus=8, *, set=(), **options):
    return fabriclab.run("plain", program, set={"shape.xpus": xpus, **dict(set)}, **options)


def servers(xpus=6, per_server=3, *, outer="plain", inner="plain", spines=1, planes=2):
    """A small topology with two networks."""
    return {
        "profile": outer,
        "shape": {"kind": "rail", "xpus": xpus, "xpus_per_host": per_server, "spines": spines},
        "scale_up": {"profile": inner, "planes": planes},
    }


def returned(result):
    return [rank.result for rank in result.ranks]


def errors(result):
    return [rank.error and rank.error.type for rank in result.ranks]


def fingerprint(result):
    return result["digest"], result["time_us"], result["steps_us"], result["counters"]


def cli(*arguments, **options):
    """Python starts anew for a variable that it reads at its start, or any option but `cwd` and `env`."""
    read_at_start = {"PYTHONHASHSEED", "PYTHONOPTIMIZE"}
    if set(options) <= {"cwd", "env"} and read_at_start.isdisjoint(options.get("env", ())):
        return run_command([*map(str, arguments)], **options)
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def cli_json(*arguments, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(cli(*arguments, "--json", **options).stdout, parse_constant=refuse)


def write(folder, name, text):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def events(result, kind):
    return [event for event in result.timeline if event.event == kind]


def counted(few, many):
    """Runs a test with a small count by default, and with a large one in the soak."""
    return pytest.mark.parametrize(
        "count", [few, pytest.param(many, marks=[pytest.mark.soak, pytest.mark.timeout(3000)])]
    )
