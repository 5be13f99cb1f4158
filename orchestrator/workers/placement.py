"""Which devices share a process."""

from __future__ import annotations

import bisect
import itertools
import os
from functools import partial

from fabriclab.model.addresses import NetworkId
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_in_force
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.runtime.protocol import Setup

# The work of emulating one port, and that of the rest of a node or a switch, in the same unit.
_PORT_WEIGHT = 4
_NODE_WEIGHT = 1
# Below these, starting workers and granting them time cost more than a second core saves.
_LEAST_XPUS = 512
_LEAST_FRAMES = 60_000


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fastest_workers(topology: Topology, job_set: JobSet) -> int:
    """The number of workers for `--workers auto`.

    0 stands for the caller's own process, which is also the only safe guess for a user's code.
    """
    transport = topology.keys.transport
    job = job_set.lone_job
    if job is None or job_set.runs_user_code:
        return 0
    if job.ranks < _LEAST_XPUS or burst_in_force(topology) != 1 or usable_cores() < 2:
        return 0
    payload = job.program.payload_per_rank(job.ranks) or 0
    frames = payload * job.ranks * job.program.step_count / transport.mtu
    return 2 if frames >= _LEAST_FRAMES else 0


def place(wiring: Wiring, workers: int) -> list[list[int]]:
    """The device numbers of each worker. An xPU stays with its NICs while there are few enough workers."""
    addresses = [*wiring.nics_in(NetworkId.SCALE_OUT), *wiring.switches]
    if workers < len(addresses):
        addresses.sort(key=partial(_place_in_line, wiring))
    units = [
        wiring.node_of(each) if wiring.is_nic(each) else [wiring.device_number(each)] for each in addresses
    ]
    weights = [_weight(wiring, unit) for unit in units]
    if workers > len(units):
        units = [[device] for unit in units for device in unit]
        weights = [1] * len(units)
    edges = _even_cuts(weights, max(1, min(workers, len(units))))
    return [
        [device for unit in units[start:end] for device in unit] for start, end in itertools.pairwise(edges)
    ]


def _weight(wiring: Wiring, devices: list[int]) -> int:
    ports = sum(len(wiring.channels_from(address)) for address in wiring.addresses_of(devices))
    return _PORT_WEIGHT * ports + _NODE_WEIGHT


def _place_in_line(wiring: Wiring, address: int) -> tuple[int, int]:
    """A switch follows the last of its NICs, so that a cut in the line cuts few cables."""
    if wiring.is_nic(address):
        return address, address
    nics = [wiring.xpu_of(far) for far in wiring.neighbours[address] if wiring.is_nic(far)]
    after_all_nics = wiring.xpus
    return max(nics, default=after_all_nics), address


def _even_cuts(weights: list[int], parts: int) -> list[int]:
    """The edges of that many stretches of about equal weight, none of them empty."""
    sums = [0, *itertools.accumulate(weights)]
    edges = [0]
    for parts_left in range(parts, 1, -1):
        start = edges[-1]
        aim = sums[start] + (sums[-1] - sums[start]) / parts_left
        edge = bisect.bisect_left(sums, aim)
        is_previous_nearer = aim - sums[edge - 1] < sums[edge] - aim
        if is_previous_nearer:
            edge -= 1
        edges.append(min(max(edge, start + 1), len(weights) - parts_left + 1))
    return [*edges, len(weights)]


def worker_names(wiring: Wiring, groups: list[list[int]]) -> list[str]:
    names = [[wiring.device_name(device) for device in group] for group in groups]
    return ["+".join(each) if len(each) <= 3 else f"{each[0]}..{each[-1]}" for each in names]


class Layout:
    """A placement's consequences: what each worker is told, and how soon it can affect another."""

    def __init__(
        self,
        groups: list[list[int]],
        blueprint: Blueprint,
        job_set: JobSet,
        *,
        verbosity: int,
        keep_logs: bool,
        standing: bool,
    ) -> None:
        self.plans = blueprint.devices
        self.worker_of = {device: worker for worker, group in enumerate(groups) for device in group}
        self.setups = [
            Setup(
                fabric=blueprint.fabric,
                job_set=job_set,
                devices=[blueprint.devices[device] for device in group],
                remote={},
                verbosity=verbosity,
                keep_logs=keep_logs,
                standing=standing,
            )
            for group in groups
        ]
        # For each worker, the least time in which it can affect each other worker that it sends to.
        self.lookaheads: list[dict[int, int]] = [{} for _ in groups]
        if len(groups) == 1:
            return
        uses_load_store = any(job.program.uses_load_store for job in job_set.jobs)
        for channel in blueprint.channel_lookaheads(with_loads=uses_load_store):
            near = self.worker_of[channel.sender]
            far = self.worker_of[channel.receiver]
            if near != far:
                self.setups[near].remote[channel.channel] = far
                least_so_far = self.lookaheads[near].get(far, channel.lookahead)
                self.lookaheads[near][far] = min(least_so_far, channel.lookahead)
