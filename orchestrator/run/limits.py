"""Refuses a run that this host cannot hold, before anything is launched."""

from __future__ import annotations

import os
import resource
from pathlib import Path

import psutil

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.nodes.jobs.point_to_point import OUTSTANDING
from fabriclab.nodes.jobs.spec import CollectiveProgram, Inference, Job, PairProgram, WorkloadProgram
from fabriclab.orchestrator.run.payload import payload_per_rank
from fabriclab.orchestrator.topology.wiring import Wiring

# Measured by benchmarks/scale.py, and rounded up.
_BYTES_PER_WORKER = 7 * 2**20
_BYTES_PER_SCRIPT = 200 * 2**20
_BYTES_PER_XPU = 64 * 2**10
_BYTES_PER_CABLE = 16 * 2**10
_COPIES_OF_TENSORS = 4
_THREADS_PER_WORKER = 3
_SPARE_FILES = 64
_MAX_ROUTES = 10_000_000


def require_room(wiring: Wiring, job: Job | None, processes: int, workers_option: str) -> None:
    """Also raises this process's soft limit on open files, where the run needs that."""
    _require_small_tables(wiring)
    pack = f"pack the devices into fewer processes with {workers_option} 2"
    needs = {
        pack: processes * _BYTES_PER_WORKER,
        "each rank of a script loads PyTorch, so use fewer with --ranks": _BYTES_PER_SCRIPT
        * sum(each.job.ranks for each in (job.tenants if job else ()) if each.job.runs_scripts),
        "use fewer xPUs": wiring.xpus * _BYTES_PER_XPU + wiring.cables * _BYTES_PER_CABLE,
        "use a smaller size or fewer ranks": _COPIES_OF_TENSORS
        * sum(_tensor_bytes(each.job) for each in (job.tenants if job else ())),
    }
    needed, available = sum(needs.values()), _available_memory(max(processes, 1))
    if needed > available:
        raise ConfigError(
            f"this run needs about {format_size(needed)} of memory, and {format_size(available)} is "
            f"available; {max(needs, key=needs.__getitem__)}"
        )
    if processes:
        _require_files(processes, pack)
        _require_threads(processes, pack)


def _require_small_tables(wiring: Wiring) -> None:
    sites = len({tuple(near) for near in wiring.neighbours[: wiring.xpus]}) + len(wiring.switches)
    if (entries := sites * len(wiring.names)) > _MAX_ROUTES:
        raise ConfigError(
            f"this fabric needs {entries:,} routes, and a run can have {_MAX_ROUTES:,}; "
            "run a slice of it, as with --set shape.xpus=256"
        )


def _tensor_bytes(job: Job) -> int:
    program = job.program
    if isinstance(program, CollectiveProgram):
        # Each token goes to four experts.
        return program.size * job.ranks * (4 if program.collective in ("dispatch", "combine") else 1)
    if isinstance(program, PairProgram):
        return program.size * min(program.iters, OUTSTANDING)
    if isinstance(program, WorkloadProgram) and isinstance(program.work, Inference):
        return program.work.size * job.ranks
    return int((payload_per_rank(job) or 0) * job.ranks)


def _available_memory(processes: int) -> int:
    available = [psutil.virtual_memory().available]
    # A container's limit, under cgroup v2 or v1.
    available += _cgroup_limits("memory.max", "memory/memory.limit_in_bytes")
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        available.append(max(0, address_space - psutil.Process().memory_info().vms) * processes)
    return min(available)


def _require_files(processes: int, mend: str) -> None:
    # The orchestrator has a connection to and from every worker, and no worker has more.
    needed = 2 * processes + _SPARE_FILES + psutil.Process().num_fds()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise ConfigError(
            f"{processes} processes need {needed} open files, and the limit is {hard}; "
            f"raise it with 'ulimit -n', or {mend}"
        ) from None


def _require_threads(processes: int, mend: str) -> None:
    limits = _cgroup_limits("pids.max", "pids/pids.max")
    per_user = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if per_user != resource.RLIM_INFINITY and os.geteuid():
        limits.append(per_user)
    needed = (processes + 2) * _THREADS_PER_WORKER
    if needed > min(limits, default=needed):
        raise ConfigError(
            f"{processes} processes need {needed} threads, and the limit is {min(limits)}; {mend}"
        )


def _cgroup_limits(*names: str) -> list[int]:
    paths = [Path("/sys/fs/cgroup", name) for name in names]
    texts = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(text) for text in texts if text.isdecimal()]
