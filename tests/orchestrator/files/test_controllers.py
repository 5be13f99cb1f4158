"""A topology only ever names a controller's file, and whatever records the topology carries that file."""

import json
import shutil

import pytest

import fabriclab
from fabriclab.orchestrator.cluster.compose import write_project
from fabriclab.orchestrator.files.controllers import read_controller
from fabriclab.orchestrator.records.jobs import write_topology
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import cli, cli_json, run, write

HEAD = "import fabriclab\nclass Mine(fabriclab.CongestionController):\n"
SLOW = f"{HEAD}    def on_ack(self, ack):\n        self.window = 1\n"
RAISING = f"{HEAD}    def on_ack(self, ack):\n        raise KeyError('from the text')\n"
JOB = {"size": "64KiB", "algo": "ring", "ranks": 2}


def holding_text(text):
    return {"transport": {"congestion": "x.py", "congestion_source": text}}


def test_text_in_a_topology_is_never_run(tmp_path):
    topology = write(tmp_path, "t.yaml", json.dumps(holding_text(RAISING)))
    with pytest.raises(fabriclab.ConfigError, match=r"t.yaml:1: .*there is no file .*x.py.* --controller"):
        load_topology(topology)
    write(tmp_path, "x.py", SLOW)
    loaded = load_topology(topology)
    assert loaded.controller.source == SLOW and "differs from" in loaded.notes[0]
    assert "congestion_source" not in loaded.written["transport"]


def test_the_text_of_an_old_topology_can_be_made_into_its_file(tmp_path):
    topology = write(tmp_path, "t.yaml", json.dumps(holding_text(SLOW)))
    write(tmp_path, "x.py", cli("show", topology, "--controller").stdout)
    loaded = load_topology(topology)
    assert (loaded.controller.source, loaded.notes) == (SLOW, [])


def test_a_run_folder_keeps_the_file_and_runs_it_as_it_is_now(tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
    controller = write(tmp_path / "ours", "x.py", SLOW)
    program = write(tmp_path / "theirs", "x.py", "async def main(xpu):\n    await xpu.barrier('tree')")
    folder = tmp_path / "run"
    run(program, xpus=2, set={"transport.congestion": str(controller)}, out=folder)
    shutil.rmtree(tmp_path / "ours")
    kept = folder / json.loads((folder / "run.json").read_text())["controller"]
    assert kept.parent == folder / "code" and kept.read_text() == SLOW
    assert "class Mine" not in (folder / "topology.yaml").read_text()
    assert cli_json("replay", folder, cwd="/")["matches"]
    kept.write_text(RAISING)
    with pytest.raises(fabriclab.ProgramError, match="from the text"):
        fabriclab.run(folder / "topology.yaml", **JOB)


def test_a_written_topology_and_a_compose_project_carry_the_file(tmp_path):
    controller = write(tmp_path, "x.py", SLOW)
    topology = load_topology({"transport": {"congestion": str(controller)}})
    controller.unlink()
    write_topology(tmp_path / "out/fitted.yaml", "", topology.recorded())
    write_project(tmp_path / "out/project", topology, 1)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    for name in ("fitted.yaml", "project/topology.yaml"):
        assert load_topology(moved / name).controller.source == SLOW
    assert "./code:/etc/fabriclab/code:ro" in (moved / "project/compose.yaml").read_text()


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("def on_acks(self, ack): ...", "on_acks: is no hook.*did you mean 'on_ack'"),
        ("def onTimeout(self, now): ...", "did you mean 'on_timeout'"),
        ("def on_ecn(self, ack): ...", "the hooks are on_ack, on_loss, on_timeout"),
        ("def __int__(self, path): ...", "did you mean '__init__'"),
        ("on_los = print", "did you mean 'on_loss'"),
        ("async def on_ack(self, ack): ...", "is never awaited"),
    ],
)
def test_a_hook_that_would_never_be_called_is_refused(tmp_path, member, message):
    with pytest.raises(fabriclab.ConfigError, match=f"x.py:3: .*{message}"):
        read_controller(write(tmp_path, "x.py", f"{HEAD}    {member}\n"))


def test_a_helper_may_have_any_name_and_a_mixin_is_checked_too(tmp_path):
    helped = f"{HEAD}    def on_ack(self, ack): self.on_mark()\n"
    helped += "    def on_mark(self): ...\n    def cut(self): ...\n"
    assert read_controller(write(tmp_path, "x.py", helped)).source == helped
    mixed = "class Rule:\n    def on_acks(self, ack): ...\nclass Mine(Rule, CongestionController): ...\n"
    with pytest.raises(fabriclab.ConfigError, match=r"x\.py:2: on_acks"):
        read_controller(write(tmp_path, "x.py", mixed))
