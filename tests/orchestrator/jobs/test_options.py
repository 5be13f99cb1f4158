"""An option that cannot take effect is refused, and so is a job that the memory cannot hold."""

import resource
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from fabriclab import ConfigError
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import COMMAND, run, write

USELESS = [
    ({"collective": "allgather", "op": "max"}, "op: allgather does not reduce"),
    ({"collective": "combine", "op": "avg"}, "op: combine does not reduce"),
    ({"root": 3}, "root: allreduce has no root"),
    ({"collective": "barrier", "size": "1GiB"}, "size: a barrier moves no data"),
    ({"collective": "barrier", "dtype": "int8"}, "dtype: a barrier moves no data"),
    ({"collective": "alltoall", "size": 16}, "size: 16 bytes round to nothing.* use 32 or more"),
    ({"collective": "gather", "size": 7, "dtype": "int8"}, "size: 7 bytes round to nothing.* use 8 or more"),
]


@pytest.mark.parametrize(("options", "words"), USELESS)
def test_an_option_that_would_do_nothing_is_refused_but_dropped_from_a_record(options, words):
    with pytest.raises(ConfigError, match=words):
        run(**options)
    with pytest.raises(ConfigError, match=words):
        run(job={"jobs": [{"name": "a", **options}]})
    program = build_job_set(options, load_topology("plain"), str, is_recorded=True).lone_program
    assert (program.op, program.root) == ("sum", 0) and program.size in (0, 2**20)


def test_default_values_may_be_given_to_any_collective():
    assert run(collective="barrier", size=0, dtype="fp32", op="sum", root=0).ok


def made_ready(xpus, workers=0, **options):
    topology = load_topology("plain", [("shape.xpus", Document.of(xpus, "xpus"))])
    return Run(topology, build_job_set(options, topology, str), RunOptions(workers=workers), str)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=180 * 2**20))


@pytest.mark.parametrize(
    ("xpus", "too_much", "fits", "words"),
    [
        (128, {"collective": "alltoall", "size": 512}, {"collective": "allgather"}, "connections"),
        (128, {"algo": "direct", "size": 512}, {"algo": "halving-doubling"}, "connections"),
        (128, {"workload": "moe", "algo": "direct", "params": {"hidden": 4}}, {"algo": None}, "connections"),
        (128, {"workload": "inference", "algo": "direct"}, {"algo": "ring"}, "connections"),
        (256, {"workload": "permutation", "size": 4, "iters": 500}, {"iters": 2}, "connections"),
        (8, {"size": "2MiB", "dtype": "int8", "op": "avg", "algo": "direct"}, {"op": "sum"}, "smaller size"),
        (
            8,
            {"size": "4MiB", "dtype": "fp16", "op": "avg", "algo": "tree"},
            {"algo": "switch"},
            "smaller size",
        ),
    ],
)
def test_the_estimate_counts_connections_and_widening(little_memory, xpus, too_much, fits, words):
    with pytest.raises(ConfigError, match=f"of memory.*{words}"):
        made_ready(xpus, **too_much)
    made_ready(xpus, **too_much | fits)


@pytest.mark.slow
def test_the_estimate_counts_the_pairs_of_a_flow_file(little_memory, tmp_path):
    def flows(distances):
        rows = (f"{src},{(src + each) % 128},4\n" for src in range(128) for each in distances)
        return write(tmp_path, "flows.csv", "src,dst,size\n" + "".join(rows))

    with pytest.raises(ConfigError, match="connections"):
        made_ready(128, flows=flows(range(1, 65)))
    made_ready(128, flows=flows([1] * 64))


def test_a_limit_on_the_address_space_holds_for_the_fullest_worker(monkeypatch):
    limit = psutil.Process().memory_info().vms + 200 * 2**20
    real = resource.getrlimit
    monkeypatch.setattr(
        resource, "getrlimit", lambda of: (limit, limit) if of == resource.RLIMIT_AS else real(of)
    )
    # The switch weighs so much that the other worker gets most of the ranks.
    with pytest.raises(ConfigError, match="in one process"):
        made_ready(128, workers=2, collective="alltoall", size=512)
    made_ready(128, workers=8, collective="alltoall", size=512)


def test_a_moe_step_has_a_limit_on_its_routes():
    with pytest.raises(ConfigError, match="is 16,000,000, and may be 4,194,304"):
        made_ready(8, workload="moe", params={"tokens": 10**6, "hidden": 1})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.soak)])
def test_a_run_that_uses_up_its_memory_ends_in_one_line(tmp_path, workers):
    source = "import numpy\nasync def main(xpu):\n    held = [numpy.empty(10**6) for _ in range(1000)]"
    command = [*COMMAND, "run", "plain", f"--workers={workers}", "--program", write(tmp_path, "p.py", source)]
    done = subprocess.run(
        ["sh", "-c", 'ulimit -v 700000; exec "$@"', "sh", *command], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: the run ran out of memory") and done.stderr.count("\n") == 1
