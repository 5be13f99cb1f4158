"""Refuses a run that this host cannot hold, before anything is launched."""

from __future__ import annotations

import os
import resource
from pathlib import Path

import psutil

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.model.routes import require_small_tables
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.jobs.memory import MemoryDemand
from fabriclab.orchestrator.workers.placement import place

# Measured by benchmarks/scale.py, and rounded up.
_BYTES_PER_WORKER = 7 * 2**20
# An xPU has a NIC, and what goes with one, on each network.
_BYTES_PER_NIC = 64 * 2**10
_BYTES_PER_CABLE = 16 * 2**10
# Address space that is held back, and never touched, so that there is room to clean up and to say why.
RESERVE_BYTES = 16 * 2**20
_THREADS_PER_WORKER = 3
# What a worker's sockets and threads add to the address space that it starts with.
_ADDRESS_SPACE_PER_WORKER = 48 * 2**20
_SPARE_FILES = 64
# At fidelity flow: a flow with its route and its place in the solver, and a cable with its devices' share.
_BYTES_PER_FLOW = 1000
_BYTES_PER_CABLE_OF_FLOWS = 8 * 2**10


class TooLarge(ConfigError):
    """The run needs more memory than there is."""


def require_room(wiring: Wiring, demand: MemoryDemand | None, processes: int, workers_option: str) -> None:
    """Also raises this process's soft limit on open files, where the run needs that."""
    remedy = f"pack the devices into fewer processes with {workers_option} 2"
    require_small_tables(wiring)
    demand = demand or MemoryDemand(tensors=0, traffic=0, scripts=0, xpus=frozenset())
    _require_memory(wiring, demand, processes, remedy)
    if processes:
        _require_files(processes, remedy)
        _require_threads(processes, remedy)


def require_room_for_flows(wiring: Wiring, flows: int) -> None:
    needs = {
        "use fewer xPUs": wiring.cables * _BYTES_PER_CABLE_OF_FLOWS,
        f"a step has about {flows:,} flows, so use fewer ranks, or another algorithm": flows
        * _BYTES_PER_FLOW,
    }
    _require_bytes(needs, available_memory(), where="")


def available_memory() -> int:
    # A container has its limit under cgroup v2 or v1.
    limits = _cgroup_limits("memory.max", "memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *limits])


def _require_memory(wiring: Wiring, demand: MemoryDemand, processes: int, use_fewer_processes: str) -> None:
    of_devices = {
        "use fewer xPUs": wiring.nic_count * _BYTES_PER_NIC + wiring.cables * _BYTES_PER_CABLE,
        "use a smaller size or fewer ranks": demand.tensors,
        "most is for connections and their messages, so use fewer ranks or flows": demand.traffic,
    }
    needs = of_devices | {
        use_fewer_processes: processes * _BYTES_PER_WORKER,
        "each rank of a script loads PyTorch, so use fewer with --ranks": demand.scripts,
    }
    _require_bytes(needs, available_memory(), where="")
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        share = _largest_share(wiring, demand.xpus, processes)
        set_aside = _ADDRESS_SPACE_PER_WORKER if processes else RESERVE_BYTES
        left = address_space - psutil.Process().memory_info().vms - set_aside
        in_one_process = {remedy: round(share * size) for remedy, size in of_devices.items()}
        _require_bytes(in_one_process, max(0, left), where=" in one process")


def _require_bytes(needs: dict[str, int], available: int, where: str) -> None:
    """`needs` has the bytes that each remedy could save. The error names the remedy that saves most."""
    if (needed := sum(needs.values())) > available:
        raise TooLarge(
            f"this run needs about {format_size(needed)} of memory{where}, and {format_size(available)} is "
            f"available; {max(needs, key=needs.__getitem__)}"
        )


def _largest_share(wiring: Wiring, xpus: frozenset[int], processes: int) -> float:
    """The largest share of the ranks that any one process has.

    Workers are balanced by their ports and not by their ranks, so one may have most of them.
    """
    if not processes:
        return 1
    if not xpus:
        return 1 / processes
    return max(len(xpus.intersection(devices)) for devices in place(wiring, processes)) / len(xpus)


def _require_files(processes: int, remedy: str) -> None:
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
            f"raise it with 'ulimit -n', or {remedy}"
        ) from None


def _require_threads(processes: int, remedy: str) -> None:
    limits = _cgroup_limits("pids.max", "pids/pids.max")
    per_user = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if per_user != resource.RLIM_INFINITY and os.geteuid():
        limits.append(per_user)
    needed = (processes + 2) * _THREADS_PER_WORKER
    if needed > min(limits, default=needed):
        raise ConfigError(
            f"{processes} processes need {needed} threads, and the limit is {min(limits)}; {remedy}"
        )


def _cgroup_limits(*names: str) -> list[int]:
    paths = [Path("/sys/fs/cgroup", name) for name in names]
    texts = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(text) for text in texts if text.isdecimal()]
