"""How devices are packed, and when that is chosen."""

import itertools
import resource
import subprocess
import sys

import pytest

import fabriclab
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.workers import placement
from fabriclab.orchestrator.workers.placement import place
from tests.support import COMMAND, HOSTILE, cli, cli_json, fingerprint, run


def wiring_of(**shape):
    return load_topology({"shape": shape}).wiring


def cables_cut(wiring, workers):
    worker_of = {device: n for n, group in enumerate(place(wiring, workers)) for device in group}
    ends = (map(wiring.device_number, wiring.ends(cable)) for cable in range(wiring.cables))
    return sum(worker_of[a] != worker_of[b] for a, b in ends)


@pytest.mark.parametrize("name", ["plain", "rocev2", "torus", "hpn"])
def test_every_device_has_one_worker_and_an_xpu_stays_with_its_nic(name):
    wiring = load_topology(name).wiring
    for workers in range(1, wiring.devices + 1):
        groups = place(wiring, workers)
        assert len(groups) == workers and all(groups)
        assert sorted(itertools.chain(*groups)) == list(range(wiring.devices))
        if workers <= len(wiring.names):
            assert all(wiring.device_number(x) in group for group in groups for x in group if x < wiring.xpus)


def test_two_workers_cut_a_torus_along_its_bisection():
    assert cables_cut(wiring_of(kind="torus", xpus=64), 2) == 2 * 8


def test_a_large_switch_has_a_worker_nearly_to_itself():
    wiring = wiring_of(kind="single-tier", xpus=512)
    assert len(place(wiring, 2)[1]) < wiring.devices / 8


def test_only_a_large_built_in_job_gets_workers_by_itself(monkeypatch):
    async def main(xpu):
        pass

    monkeypatch.setattr(placement, "_LEAST_XPUS", 4)
    monkeypatch.setattr(placement, "_LEAST_FRAMES", 64)
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    large = run(size="64KiB", set=HOSTILE)
    assert (large.processes, run(size="4KiB").processes, run(main).processes) == (2, 0, 0)
    monkeypatch.setattr(placement, "usable_cores", lambda: 1)
    alone = run(size="64KiB", set=HOSTILE)
    assert alone.processes == 0 and fingerprint(alone) == fingerprint(large)


def test_help_loads_nothing_heavy():
    probe = "import sys, fabriclab.cli.main; print({'numpy', 'pydantic', 'zmq'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout == "set()\n"


def test_a_job_that_cannot_fit_is_refused_with_the_estimate():
    refused = cli("run", "upn512-512", "--size=1GiB", "--workers=0")
    assert refused.returncode == 2 and "about 2" in refused.stderr and "smaller size" in refused.stderr


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_over_a_thousand_processes_from_a_low_limit_on_open_files():
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    result = cli_json("run", "upn512-512", "--size=64KiB", "--algo=switch", preexec_fn=lower)
    assert (result["ok"], result["processes"]) == (True, 1025)
    assert result["digest"] == fabriclab.run("upn512-512", size="64KiB", algo="switch", workers=0).digest


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "words",
    [
        "upn512-512 --workload=moe --param=top_k=8",
        "upn512-512 --set=shape.xpus=1024 --size=256KiB",
        "hpn-15360 --set=shape.xpus=1024 --size=256KiB",
    ],
)
def test_the_largest_jobs_verify(words):
    assert subprocess.run([*COMMAND, "run", *words.split(), "--workers=auto"]).returncode == 0
