"""Run folders are whole, are never overwritten, and replay anywhere."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fabriclab
from tests.support import PLANES, ROOT, cli, cli_json, run, write

FILES = [
    "counters.json",
    "faults.json",
    "log.jsonl",
    "observed.json",
    "result.json",
    "run.json",
    "topology.yaml",
]


def test_a_folder_holds_the_run_and_replays_in_another_placement(tmp_path):
    flags = [
        "--size=64KiB",
        "--iters=30",
        "--ranks=3",
        "--seed=5",
        "--set=shape.planes=2",
        "--set=links.loss=1%",
    ]
    result = cli_json(
        "run", "plain", *flags, "--fault=kill=sw0,step=1", "--workers=2", "--out", tmp_path / "a/b"
    )
    folder = tmp_path / "a/b"
    assert sorted(path.name for path in folder.iterdir()) == FILES
    assert json.loads((folder / "result.json").read_text()) == result
    devices = json.loads((folder / "counters.json").read_text())["devices"]
    assert sum(device["lost"] for device in devices) == result["counters"]["lost"] and len(devices) == 18
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert {line["device"] for line in lines if line["event"] == "link down"} == {f"nic{n}" for n in range(8)}
    again = cli_json("replay", folder)
    assert again["matches"] and (again["digest"], again["steps_us"]) == (result["digest"], result["steps_us"])


def test_a_changed_run_does_not_match(tmp_path):
    run(size=8, out=tmp_path)
    topology = tmp_path / "topology.yaml"
    topology.write_text(topology.read_text().replace("100ns", "101ns"))
    done = cli("replay", tmp_path)
    assert done.returncode == 1 and "DIFFERENT" in done.stdout


@pytest.mark.parametrize("kind", ["program", "function", "flows", "algo", "failing"])
def test_every_kind_of_job_replays_without_its_sources(tmp_path, kind):
    async def main(xpu):
        return await xpu.allreduce(xpu.params["x"])

    sources = shutil.copytree(ROOT / "examples", tmp_path / "sources")
    write(sources, "helper.py", "FACTOR = 3")
    write(sources, "p.py", "import helper\nasync def main(xpu):\n    return xpu.params['N'] * helper.FACTOR")
    job = {
        "program": {"program": sources / "p.py", "params": {"N": 2}},
        "function": {"program": main, "params": {"x": np.arange(3, dtype=np.int8)}},
        "flows": {"flows": sources / "incast.csv"},
        "algo": {"algo": sources / "one_shot.py", "size": 64},
        "failing": {"faults": ["kill=xpu1"], "size": 64, "time_limit": "15us"},
    }[kind]
    assert run(set=PLANES, out=tmp_path / "run", check=False, **job).ok == (kind != "failing")
    shutil.rmtree(sources)
    done = cli("replay", (tmp_path / "run").rename(tmp_path / "moved"), cwd="/")
    assert done.returncode == 0 and "the digest matches" in done.stdout


def test_an_earlier_run_is_never_overwritten(tmp_path):
    run(size=8, out=tmp_path)
    before = (tmp_path / "run.json").read_bytes()
    for out in (tmp_path, tmp_path / "run.json", tmp_path / "run.json/below"):
        done = cli("run", "plain", "--seed=1", "--out", out)
        assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("error: --out: ")
    assert (tmp_path / "run.json").read_bytes() == before


@pytest.mark.parametrize("name", [".", "new"])
def test_an_interruption_while_writing_leaves_nothing(tmp_path, monkeypatch, name):
    real = Path.write_text

    def interrupted(path, *arguments, **options):
        if path.name == "log.jsonl":
            raise KeyboardInterrupt
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fabriclab.run("plain", size=8, out=tmp_path / name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", None, "is not a run folder"),
        ("run.json", '{"version": 2}', "reads 1, not 2"),
        ("run.json", '{"version": 1, "se', "is damaged"),
        ("topology.yaml", None, "topology.yaml: cannot be read"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, text, message):
    run(size=8, out=tmp_path)
    (tmp_path / name).write_text(text) if text else (tmp_path / name).unlink()
    done = cli("replay", tmp_path)
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1
