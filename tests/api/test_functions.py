"""What the functions do beyond their commands: Python values, typed errors, tables and warnings."""

import concurrent.futures
import csv
import io
from pathlib import Path

import numpy as np
import pytest

import fabriclab
from tests.support import ROOT, write

PAIR = {"shape": {"kind": "single-tier", "xpus": 2}}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fabriclab.check(3), "topology: expected a name, a path or a dict"),
        (lambda: fabriclab.check("plain", set=3), "set: expected a dict"),
        (lambda: fabriclab.check("plain", faults=[3]), r"faults\[0\]"),
        (lambda: fabriclab.check("plain", fault=[], faults=[]), "two names"),
        (lambda: fabriclab.bench("allreduce", "plain", maxbyte=8), "did you mean 'maxbytes'"),
        (lambda: fabriclab.bench("allreduce", "plain", iters=0), "^iters: expected a whole number from 1"),
        (lambda: fabriclab.bench("allreduce", "plain", ranks=99), "^ranks: expected"),
        (lambda: fabriclab.bench("allreduce", "plain", ngpus=1), "^ngpus 1: one rank"),
        (lambda: fabriclab.bench("allreduce", "plain", op="nand"), "^op: 'nand'"),
        (lambda: fabriclab.bench("put", "plain", minbytes=16, maxbytes=8), "^minbytes: .* than maxbytes 8"),
        (lambda: fabriclab.compare([PAIR, "plain"]), "add ranks 2"),
        (lambda: fabriclab.chaos("plain", runs=2, shard=(1, 4)), "or more runs"),
        (lambda: fabriclab.up("plain", workers=-1), "^workers: expected"),
        (lambda: fabriclab.connect().fault("kill=sw0", wall="0s"), "^wall: must be longer"),
        (lambda: fabriclab.connect(address="127.0.0.1:1").cancel(), "^address: needs key"),
        (lambda: fabriclab.import_file(ROOT / "examples/sizes.txt", out="flows.csv", count=0), "^count: "),
        (lambda: fabriclab.bench("allreduce"), "topology: is missing"),
        (lambda: fabriclab.bench("allreduce", "plain", dtype=3), "dtype: expected a name"),
        (lambda: fabriclab.bench("allreduce", "plain", out=3), "out: expected a name or a path"),
        (lambda: fabriclab.chaos("plain", collective=3), "'3' is not"),
        (lambda: fabriclab.compare([]), "topologies: is empty"),
        (
            lambda: fabriclab.compare("plain", size=8, sweep={"size": [16]}),
            "sweep size and size set the same",
        ),
        (lambda: fabriclab.compare("plain", sweep={"size": []}), "^sweep size=: write it as"),
        (lambda: fabriclab.drill([]), "drill: is empty"),
        (lambda: fabriclab.drill({"topology": "plain", "expect": {"slowdown": {"max": 2}}}), "there is none"),
        (lambda: fabriclab.chaos("plain", runs=0), "runs: expected a whole number"),
        (lambda: fabriclab.chaos("plain", program=print), "program: expected a name or a path"),
        (lambda: fabriclab.diagnose(3), "folder: expected a name or a path"),
        (lambda: fabriclab.replay("nowhere"), "nowhere"),
        (lambda: fabriclab.report("nowhere", cluster="lab"), "^cluster is for a cluster"),
        (lambda: fabriclab.import_file("ring.txt"), "out: is missing"),
        (lambda: fabriclab.up(PAIR), "topology: expected a name or a path"),
        (lambda: fabriclab.connect().cancel(0), "job: expected a whole number"),
        (lambda: fabriclab.connect().fault(), "give either"),
        (lambda: fabriclab.bundled().records("drill"), "did you mean 'drills'"),
    ],
)
def test_bad_input_is_a_typed_error(call, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FABRICLAB_HOME", str(tmp_path))
    with pytest.raises(fabriclab.ConfigError, match=words):
        call()


def test_a_comparison_takes_dicts_functions_and_arrays_and_its_records_are_its_csv():
    async def main(xpu):
        await xpu.allreduce(np.ones(xpu.params["n"], np.float32))

    sweep = {"param.n": np.array([1, 4096])}
    result = fabriclab.compare([PAIR, "plain"], program=main, ranks=2, sweep=sweep, cores=1)
    records = result.records()
    assert [(each["topology"], each["param.n"]) for each in records] == [
        (topology, size) for topology in ("topology0", "plain") for size in ("1", "4096")
    ]
    assert records[0]["time_us"] == fabriclab.run(PAIR, main, params={"n": 1}).time_us < records[1]["time_us"]
    assert [list(each) for each in csv.DictReader(io.StringIO(result.to_csv()))] == list(map(list, records))


def test_a_sweep_takes_a_numpy_type():
    row = fabriclab.bench("allreduce", PAIR, maxbytes=8, iters=1, dtype=np.float16).rows[0]
    assert (row.dtype, row.count) == ("fp16", 4)


def test_a_sweep_that_fails_is_a_result_with_its_errors():
    result = fabriclab.bench("allreduce", PAIR, maxbytes=8, fault="kill=sw0,at=0us")
    assert (result.ok, result.rows) == (False, [])
    assert "PeerUnreachable" in result.errors[0]


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="fired at no size") as caught:
        fabriclab.bench("allreduce", PAIR, maxbytes=8, iters=1, fault="kill=sw0,at=1s")
    assert caught[0].filename == __file__


def test_a_campaign_that_fails_gives_a_drill_that_fails_also_on_a_thread(tmp_path):
    program = write(tmp_path, "p.py", "async def main(xpu):\n    assert xpu.rank == 0")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(fabriclab.chaos, PAIR, runs=1, program=program, out=tmp_path / "found").result()
    assert not result.ok and "AssertionError" in result.failures[0].message + result.failures[0].type
    again = fabriclab.drill(Path(result.records()[0]["drill"]), workers=0)
    assert [(each["name"], each["ok"]) for each in again.records("checks")] == [("invariants", False)]


def test_a_report_names_what_it_wrote(tmp_path):
    fabriclab.run(PAIR, size=64, out=tmp_path / "run")
    written = fabriclab.report(tmp_path / "run")
    assert written.page == tmp_path / "run/report.html" and written.page.exists() and written.trace.exists()
    fabriclab.bench("allreduce", PAIR, maxbytes=8, iters=1, out=tmp_path / "bench")
    assert fabriclab.report(tmp_path / "bench", out=tmp_path).trace is None


@pytest.mark.slow
def test_a_cluster_from_its_start_to_its_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    late = {"flap": "nic0-sw0", "at": "1us", "duration": "1us"}
    started = fabriclab.up("plain", cluster=Path("lab"), workers=0, set={"shape.planes": 2}, faults=[late])
    cluster = fabriclab.connect(started.folder)
    try:
        assert started.folder == str(tmp_path / "lab")
        assert cluster.status().faults_of_every_job == [late]
        job = cluster.submit(iters=0, size=1024, ranks=2, detach=True).job
        cluster.fault({"kill": "sw1"})
        assert [each.name for each in cluster.status().devices if each.state == "dead"] == ["sw1"]
        assert cluster.cancel(job).job == job
        cluster.fault(clear=True)
        result = cluster.submit(size=1024)
    finally:
        cluster.down()
    assert cluster.status().state == "down"
    cluster.export(out="again.yaml")
    assert fabriclab.drill("again.yaml", workers=0).drills[0].result.digest == result.digest
