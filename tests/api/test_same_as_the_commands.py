"""Every command that prints `--json` has a function that takes its flags and returns the same."""

import dataclasses
import json
import pickle
import pkgutil
import re
import shlex
from collections.abc import Callable
from pathlib import Path

import click
import pytest

import fabriclab
from fabriclab.cli import main
from tests.orchestrator.cluster.driving import LocalCluster
from tests.orchestrator.experiments.logs import OLD
from tests.support import ROOT, cli, write

COMMANDS = {
    name: command
    for name, command in main.fabriclab.commands.items()
    if any("--json" in parameter.opts for parameter in command.params)
}
# The names that Python cannot have, or that would hide a builtin.
RENAMED = {"list": "bundled", "import": "import_file"}
PRESENTATION = {"json", "csv", "watch", "follow"}
# A cluster's methods get these from `connect`.
CONNECTION = {"cluster", "key", "address"}
# Two runs, or two clusters, differ in these.
VOLATILE = {"wall_s", "pid", "address"}
# These give the `Result` of a run, which prints as one line.
WITHOUT_TEXT = {"run", "torchrun", "submit"}

DRILL = {
    "topology": "plain",
    "job": {"size": 4096, "ranks": 2},
    "faults": ["drop=nic0->sw0,nth=1"],
    "expect": {"ok": False, "slowdown": {"min": 1}},
}
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
"""


@dataclasses.dataclass
class Case:
    line: str
    call: Callable
    marks: tuple = ()

    @property
    def command(self):
        return self.line.split()[0]


SLOW = (pytest.mark.slow,)
CASES = [
    Case("list", lambda: fabriclab.bundled()),
    Case(
        "run plain --size 1KiB --ranks 2 --workers 0 --seed 3",
        lambda: fabriclab.run("plain", size=1024, ranks=2, workers=0, seed=3),
    ),
    Case(
        "check upn512 --set shape.xpus=4 --fault kill=sw0,at=1us",
        lambda: fabriclab.check("upn512", set={"shape.xpus": 4}, fault={"kill": "sw0", "at": "1us"}),
    ),
    Case(
        "bench allreduce plain -b 1K -e 4K -f 4 -g 2 -n 2 -w 0 -c 0",
        lambda: fabriclab.bench(
            "allreduce",
            "plain",
            minbytes=1024,
            maxbytes="4KiB",
            stepfactor=4,
            ngpus=2,
            iters=2,
            warmup_iters=0,
            check=False,
        ),
    ),
    Case("bench put plain -e 8 -n 2", lambda: fabriclab.bench("put", "plain", maxbytes=8, iters=2)),
    Case(
        "bench allreduce plain --against old.log -e 4K",
        lambda: fabriclab.bench("allreduce", "plain", against=Path("old.log"), maxbytes=4096),
    ),
    Case(
        "compare plain --ranks 2 --sweep size=64,1KiB --sweep links.retry=true --seeds 2 --cores 1",
        lambda: fabriclab.compare(
            ["plain"], ranks=2, sweep={"size": [64, "1KiB"], "links.retry": [True]}, seeds=2, cores=1
        ),
    ),
    Case(
        "compare plain --size 64 --ranks 2 --fault kill=sw0,at=0us --cores 1",
        lambda: fabriclab.compare("plain", size=64, ranks=2, faults=["kill=sw0,at=0us"], cores=1),
    ),
    Case(
        "availability plain --set shape.xpus=4 --size 1KiB --spares 1 --days 1000 --seeds 2 --incidents",
        lambda: fabriclab.availability(
            "plain", set={"shape.xpus": 4}, size=1024, spares=1, days=1000, seeds=2, incidents=True
        ),
    ),
    Case("drill drill.yaml --workers 0", lambda: fabriclab.drill(DRILL, workers=0)),
    Case(
        "chaos plain --runs 2 --shard 1/2 --ranks 2 --collective barrier --cores 1",
        lambda: fabriclab.chaos("plain", runs=2, shard=(1, 2), ranks=2, collective="barrier", cores=1),
    ),
    Case(
        f"races plain --program {ROOT}/examples/race.py --ranks 2 --seeds 2 --cores 1",
        lambda: fabriclab.races("plain", ROOT / "examples/race.py", ranks=2, seeds=2, cores=1),
    ),
    Case("diagnose ../failed", lambda: fabriclab.diagnose(Path("../failed"))),
    Case("paths ../watched --flow xpu0-xpu1", lambda: fabriclab.paths("../watched", flow="xpu0-xpu1")),
    Case("replay ../failed", lambda: fabriclab.replay("../failed")),
    Case(
        f"import {ROOT}/examples/ring.txt --out ring.yaml",
        lambda: fabriclab.import_file(ROOT / "examples/ring.txt", out="ring.yaml"),
    ),
    Case(
        f"import {ROOT}/examples/sizes.txt --out flows.csv --count 5 --load 50%",
        lambda: fabriclab.import_file(ROOT / "examples/sizes.txt", out=Path("flows.csv"), count=5, load=0.5),
    ),
    Case("status --cluster ../nobody", lambda: fabriclab.connect("../nobody").status()),
    Case(
        f"calibrate {ROOT}/examples/allreduce.log plain --set switch.reduce_slots=0",
        lambda: fabriclab.calibrate(ROOT / "examples/allreduce.log", "plain", set={"switch.reduce_slots": 0}),
        SLOW,
    ),
    Case(
        "torchrun plain --nproc-per-node 2 script.py",
        lambda: fabriclab.torchrun("plain", "script.py", nproc_per_node=2),
        (pytest.mark.torch, pytest.mark.timeout(400)),
    ),
    Case("status --cluster ../cluster", lambda: fabriclab.connect("../cluster").status(), SLOW),
    Case("logs --cluster ../cluster", lambda: fabriclab.connect("../cluster").logs(), SLOW),
    Case("diagnose --cluster ../cluster", lambda: fabriclab.connect("../cluster").diagnose(), SLOW),
    Case(
        "submit --cluster ../cluster --size 64", lambda: fabriclab.connect("../cluster").submit(size=64), SLOW
    ),
    Case(
        "submit --cluster ../cluster drill.yaml", lambda: fabriclab.connect("../cluster").submit(DRILL), SLOW
    ),
    Case(
        "up plain --cluster ../started --detach --workers 0 --set shape.xpus=2",
        lambda: fabriclab.up("plain", cluster="../started", workers=0, set={"shape.xpus": 2}),
        SLOW,
    ),
]


def function_of(name):
    if name in RENAMED or name in fabriclab.__all__:
        return getattr(fabriclab, RENAMED.get(name, name))
    return getattr(fabriclab.connect(), name)


def steady(value):
    if isinstance(value, dict):
        return {key: None if key in VOLATILE else steady(each) for key, each in value.items()}
    return [steady(each) for each in value] if isinstance(value, list) else value


def steady_text(text):
    return re.sub(r"[\d.]+ (s wall|runs a second)|127.0.0.1:\d+", "", text).strip()


def assert_attributes(value, document):
    """Only mappings whose keys are data, such as a sweep's or a fault's, are plain dicts."""
    if isinstance(document, list):
        for item, expected in zip(value, document, strict=True):
            assert_attributes(item, expected)
    elif isinstance(document, dict):
        for key, expected in document.items():
            if key not in ("sweep", "figures", "paths", "algorithms", "faults"):
                assert_attributes(getattr(value, key), expected)
    else:
        assert value == document


@pytest.fixture
def fresh_folder(case, tmp_path, monkeypatch):
    """Gives a function that enters a new folder with the files that the cases name."""

    def enter(name):
        if "../started" in case.line:
            fabriclab.connect(tmp_path / "started").down(purge=True)
        folder = tmp_path / name
        folder.mkdir()
        write(folder, "old.log", OLD)
        write(folder, "drill.yaml", json.dumps(DRILL))
        write(folder, "script.py", SCRIPT)
        monkeypatch.chdir(folder)

    if "../failed" in case.line:
        fabriclab.run(
            "plain", size=64, ranks=2, fault="kill=sw0,at=0us", check=False, out=tmp_path / "failed"
        )
    if "../watched" in case.line:
        keys = {"telemetry.flows": "*"}
        fabriclab.run("plain", size=64, ranks=2, algo="ring", set=keys, out=tmp_path / "watched")
    if "../cluster" in case.line:
        with LocalCluster(tmp_path / "cluster").up("--workers=0") as cluster:
            cluster.do("submit", "--size=64")
            yield enter
    else:
        yield enter
    if "../started" in case.line:
        fabriclab.connect(tmp_path / "started").down()


def test_every_command_has_a_case():
    assert {case.command for case in CASES} == set(COMMANDS)


@pytest.mark.parametrize("case", [pytest.param(case, marks=case.marks, id=case.command) for case in CASES])
def test_the_function_returns_what_the_command_prints(case, fresh_folder, capfd):
    words = shlex.split(case.line)
    fresh_folder("json")
    # The flag comes first, since whatever follows the script of `torchrun` is the script's.
    printed = json.loads(cli(case.command, "--json", *words[1:]).stdout)
    fresh_folder("python")
    capfd.readouterr()
    result = case.call()
    assert capfd.readouterr() == ("", "")

    document = result.to_json()
    assert json.dumps(steady(document)) == json.dumps(steady(printed))
    assert_attributes(result, document)
    assert len(repr(result)) < 400
    assert all(type(record) is dict for record in result.records())
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.to_json(), str(copy)) == (document, str(result))
    if case.command not in WITHOUT_TEXT:
        fresh_folder("text")
        assert steady_text(str(result)) == steady_text(cli(*words).stdout)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_long_flag_is_a_keyword(name):
    function = function_of(name)
    flags = {
        flag.removeprefix("--").replace("-", "_")
        for parameter in COMMANDS[name].params
        if isinstance(parameter, click.Option) and not parameter.hidden
        for flag in parameter.opts
        if flag.startswith("--")
    }
    keywords = flags - PRESENTATION
    if hasattr(function, "__self__"):
        assert fabriclab.connect(**dict.fromkeys(CONNECTION))
        keywords -= CONNECTION
    # Keywords are checked in their order and before any work, so only the last can be the one refused.
    with pytest.raises(fabriclab.ConfigError, match=r"^no_such_flag: unknown option"):
        function(*(["plain"] if name == "run" else []), **dict.fromkeys(keywords), no_such_flag=1)


def test_no_module_would_replace_a_function():
    assert {module.name for module in pkgutil.iter_modules(fabriclab.__path__)}.isdisjoint(fabriclab.__all__)
