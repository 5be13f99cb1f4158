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


@pytest.mark.slow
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


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.fixture
def of_another_version(tmp_path):
    """Rank 1 fails. Another model is stood in for by a longer cable, which changes every time."""
    program = "async def main(xpu):\n    await xpu.barrier()\n    return 6 // (1 - xpu.rank)"
    folder = tmp_path / "run"
    run(write(tmp_path, "p.py", program), xpus=3, out=folder, check=False)
    edit_json(folder / "run.json", lambda manifest: manifest.update(fabriclab="0.0.9"))
    topology = folder / "topology.yaml"
    topology.write_text(topology.read_text().replace("100ns", "130ns"))
    return folder


def test_a_folder_of_another_version_is_compared_without_its_times(of_another_version):
    done = cli("replay", of_another_version)
    assert done.returncode == 0
    assert "another version of fabriclab (0.0.9) recorded this run, so times were not compared" in done.stdout
    again = cli_json("replay", of_another_version)
    assert (again["matches"], again["recorded_by"], again["times_compared"]) == (True, "0.0.9", False)
    assert again["digest"] != again["recorded_digest"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: result.update(ok=True), "the job fails, and it succeeded then"),
        (lambda result: result["ranks"][0].update(result=7), "rank 0: another result"),
        (lambda result: result["ranks"][1]["error"].update(type="KeyError"), "ZeroDivisionError in place of"),
        (lambda result: result["ranks"][1]["error"].update(type="TimeLimit"), "and were TimeLimit"),
    ],
)
def test_its_verdict_errors_and_results_must_still_match(of_another_version, change, message):
    edit_json(of_another_version / "result.json", change)
    done = cli("replay", of_another_version)
    assert done.returncode == 1 and message in done.stdout


def test_an_export_of_another_version_keeps_its_deaths_and_lasts_until_its_time_limit(tmp_path):
    death = {"round": 10**6, "time": 2_000_000, "how": "killed", "devices": [4], "silent_since": 1_500_000}
    drill = {
        "topology": {"shape": {"xpus": 2, "planes": 2}},
        "time_limit": "80us",
        "job": {"collective": "allgather", "size": 64, "op": "max", "root": 1, "iters": 2},
        "deaths": [death | {"cuts": {}}],
        "expect": {"error": "TimeLimit"},
    }
    path = write(tmp_path, "old.yaml", "# Job 1 of a standing cluster.\n" + json.dumps(drill))
    (report,) = cli_json("drill", path, "--workers=0")["drills"]
    assert report["ok"] and report["result"]["faults"][0]["fired_us"] == 1.5
