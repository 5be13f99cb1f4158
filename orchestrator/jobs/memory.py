"""An estimate of the memory that a run's jobs take together."""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.model.fidelity import Fidelity
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.job_kinds.memory import BYTES_PER_CONNECTION, COPIES_OF_TENSORS, MemoryNeeds
from fabriclab.orchestrator.jobs.algorithms import Algorithms
from fabriclab.orchestrator.topology.loading.load import Topology


class MemoryDemand(NamedTuple):
    """The first three are in bytes."""

    # Scripts run in processes of their own.
    scripts: int
    tensors: int
    # Connections, and the messages that are in flight.
    traffic: int
    # The xPUs whose workers hold the tensors and the traffic.
    xpus: frozenset[int]


def _needs_of(job: Job, topology: Topology) -> MemoryNeeds:
    program = job.program
    needs = program.memory(job.ranks, Algorithms(topology, job.members))
    if msccl := program.msccl:
        # The file has buffers of its own, and its scratch may be many times the size of the call.
        buffers = needs.tensors / COPIES_OF_TENSORS * msccl.buffers_per_rank
        return needs._replace(tensors=needs.tensors + round(buffers))
    return needs


def demand_of(job_set: JobSet, topology: Topology, fidelity: Fidelity) -> MemoryDemand:
    needs = [_needs_of(job, topology) for job in job_set.jobs]
    traffic = sum(each.traffic for each in needs)
    # Each further queue pair takes as much as the first, and there is at most one first for each two ranks.
    first_queue_pairs = min(traffic, sum(job.ranks**2 for job in job_set.jobs) * BYTES_PER_CONNECTION)
    connections = max(keys.transport.connections for keys in topology.keys.networks)
    return MemoryDemand(
        scripts=sum(each.processes for each in needs),
        tensors=sum(each.tensors if fidelity is Fidelity.FULL else each.routes for each in needs),
        traffic=traffic + (connections - 1) * first_queue_pairs,
        xpus=frozenset(xpu for job in job_set.jobs for xpu in job.members),
    )
