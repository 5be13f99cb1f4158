"""An estimate of the memory that a run's jobs take together."""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.nodes.job import JobSet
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


def demand_of(job_set: JobSet, topology: Topology) -> MemoryDemand:
    needs = [job.program.memory(job.ranks, Algorithms(topology, job.members)) for job in job_set.jobs]
    return MemoryDemand(
        scripts=sum(each.processes for each in needs),
        tensors=sum(each.tensors for each in needs),
        traffic=sum(each.traffic for each in needs),
        xpus=frozenset(xpu for job in job_set.jobs for xpu in job.members),
    )
