"""What Ctrl-C, a full disk or a folder that cannot be written to leaves behind."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import click
import pytest

from fabriclab import ConfigError, FabricError
from fabriclab.cli import main
from fabriclab.orchestrator.files.writing import write_file
from fabriclab.orchestrator.run.launch import Run
from tests.support import COMMAND, run, write

NO_SPACE = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def interrupt_the_second_run(monkeypatch):
    """Gives a function that runs a command."""
    runs = [Run.execute]

    def execute(*arguments, **options):
        if not runs:
            raise KeyboardInterrupt
        return runs.pop()(*arguments, **options)

    def command(*arguments):
        with pytest.raises(click.Abort):
            main.fabriclab(list(map(str, arguments)), standalone_mode=False)

    monkeypatch.setattr(Run, "execute", execute)
    return command


def test_the_drills_that_had_ended_are_kept(interrupt_the_second_run, tmp_path, capfd):
    drills = [write(tmp_path, f"{name}.yaml", "topology: plain\njob: {size: 64}") for name in "abc"]
    interrupt_the_second_run("drill", *drills, "--workers=0", "--json", "--junit", tmp_path / "j.xml")
    document = json.loads(capfd.readouterr().out)
    assert (document["ok"], document["cut_short"]) == (False, True)
    assert [(each["name"], each["ok"]) for each in document["drills"]] == [("a", True)]
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["3", "0", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "error", "skipped"]


def test_the_rows_that_had_ended_are_kept(interrupt_the_second_run, tmp_path, capfd):
    interrupt_the_second_run("compare", "plain", "--sweep=size=64,128", "--cores=1", "--out", tmp_path / "c")
    document = json.loads((tmp_path / "c/compare.json").read_text())
    assert (document["ok"], document["cut_short"]) == (False, True)
    assert [row["sweep"] for row in document["rows"]] == [{"size": "64"}]
    assert "cut short after 1 of 2 rows" in capfd.readouterr().err


def test_a_capture_that_does_not_fit_leaves_no_file(tmp_path, monkeypatch):
    def fail(*_):
        raise NO_SPACE

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(FabricError, match="capture could not be written: No space"):
        run(size=64, capture="nic0-sw0")
    assert list(tmp_path.iterdir()) == []


def test_a_junit_report_that_does_not_fit_leaves_no_file(tmp_path, monkeypatch):
    def fail(path, *_, **__):
        path.touch()
        raise NO_SPACE

    drill = write(tmp_path, "d.yaml", "topology: plain\njob: {size: 64}")
    monkeypatch.setattr(Path, "write_text", fail)
    with pytest.raises(FabricError, match=r"j\.xml: could not be written"):
        main.fabriclab(
            ["drill", str(drill), "--workers=0", f"--junit={tmp_path}/j.xml"], standalone_mode=False
        )
    assert list(tmp_path.iterdir()) == [drill]


def test_a_file_is_written_through_a_link_and_into_a_pipe(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_file(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_file(tmp_path / "pipe", "text")
        assert reader.read() == "text"


def test_a_capture_with_nowhere_to_go_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Permissions do not bind root, so the answer is given in their place.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    monkeypatch.setattr(Run, "execute", None)
    with pytest.raises(ConfigError, match=r"capture: .* current folder, which cannot be written to"):
        run(size=64, capture="nic0-sw0")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", ["--help", pytest.param("run plain --size=64 --workers=0 --json", marks=pytest.mark.soak)]
)
def test_a_full_stdout_is_one_line(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, *arguments.split()], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "error: the output could not be written: No space left on device\n"
