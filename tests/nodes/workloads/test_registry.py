"""What makes one file enough for a workload."""

import subprocess
import sys

import msgspec
import pytest

from fabriclab.nodes import workloads
from fabriclab.nodes.job import WORKLOADS, JobSet
from fabriclab.nodes.job_kinds.base import require_complete
from fabriclab.nodes.job_kinds.workload import PutWorkload
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import write


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_made_again_from_its_options_and_from_its_bytes(name):
    topology = load_topology("plain")
    job_set = build_job_set({"workload": name}, topology, str)
    assert build_job_set(job_set.lone_program.options(), topology, str) == job_set
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(job_set), type=JobSet) == job_set


def test_a_half_written_workload_is_refused():
    class Half(PutWorkload):
        def describe(self):
            return "half"

    with pytest.raises(TypeError, match="Half must define destinations, memory, payload_per_rank, read_fig"):
        require_complete([Half])


def test_a_file_without_a_workload_is_refused(tmp_path, monkeypatch):
    write(tmp_path, "empty.py", "")
    monkeypatch.setattr(workloads, "__path__", [str(tmp_path)])
    with pytest.raises(TypeError, match="empty must define one subclass of Workload, and has 0"):
        workloads.load_workloads()


def test_help_names_every_workload_and_imports_none():
    command = [sys.executable, "-X", "importtime", "-m", "fabriclab", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in WORKLOADS)
    assert not [each for each in ("numpy", "msgspec", "fabriclab.orchestrator") if each in done.stderr]
