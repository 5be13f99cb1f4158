"""An estimate of the memory that a run's jobs take.

The constants are peaks that were measured in one process, rounded up. A user's program or algorithm keeps its
traffic to itself, so nothing is counted for it.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from fabriclab.model.job import (
    CollectiveProgram,
    FlowsProgram,
    Incast,
    Job,
    Moe,
    PairProgram,
    Permutation,
    Tenant,
    Training,
    WorkloadProgram,
)
from fabriclab.nodes.collectives.choice import ROOTED
from fabriclab.nodes.workloads.cases import MOE_CHOICES, MOE_HIDDEN
from fabriclab.nodes.workloads.point_to_point import OUTSTANDING
from fabriclab.numerics.arithmetic import addend_type
from fabriclab.numerics.dtypes import dtype_named, item_size
from fabriclab.orchestrator.jobs.build import algorithm_for
from fabriclab.orchestrator.topology.loading.load import Topology

_BYTES_PER_SCRIPT = 200 * 2**20
# In one direction: a sender and a receiver. Replies and acknowledgements make it go both ways.
_BYTES_PER_CONNECTION = 11 * 2**10
# While it is under way, beside its payload.
_BYTES_PER_MESSAGE = 4 * 2**10
_BYTES_PER_MULTICAST_COPY = 2 * 2**10
# The task that waits for its start, and its record in the result.
_BYTES_PER_FLOW = 5 * 2**10
# For each of a token's experts, whatever the token's size.
_BYTES_PER_ROUTE = 2**10
_COPIES_OF_TENSORS = 4

_ROUTING = ("dispatch", "combine")


class _Needs(NamedTuple):
    """In bytes."""

    tensors: int = 0
    traffic: int = 0


class MemoryDemand(NamedTuple):
    """In bytes."""

    # In processes of their own.
    scripts: int
    tensors: int
    # Connections, and the messages that are under way.
    traffic: int
    # The xPUs whose processes hold the last two.
    xpus: frozenset[int]


def demand_of(job: Job, topology: Topology) -> MemoryDemand:
    needs = [_needs_of(tenant, topology) for tenant in job.tenants]
    return MemoryDemand(
        scripts=_BYTES_PER_SCRIPT * sum(each.job.ranks for each in job.tenants if each.job.runs_scripts),
        tensors=sum(each.tensors for each in needs),
        traffic=sum(each.traffic for each in needs),
        xpus=frozenset(xpu for tenant in job.tenants for xpu in tenant.members),
    )


def _needs_of(tenant: Tenant, topology: Topology) -> _Needs:
    program = tenant.job.program
    if isinstance(program, CollectiveProgram):
        return _of_collective(program, tenant.job.ranks)
    if isinstance(program, WorkloadProgram):
        return _of_workload(program, tenant, topology)
    if isinstance(program, FlowsProgram):
        return _of_flows(program)
    if isinstance(program, PairProgram):
        return _Needs(tensors=_COPIES_OF_TENSORS * program.size * min(program.iters, OUTSTANDING))
    return _Needs()


def _of_collective(program: CollectiveProgram, ranks: int) -> _Needs:
    traffic = _traffic_of(program.collective, program.algo, ranks)
    elements = program.size // item_size(program.dtype)
    if program.collective in _ROUTING:
        hidden = max(1, min(elements, MOE_HIDDEN))
        return _Needs(_token_bytes(ranks * (elements // hidden), hidden, MOE_CHOICES, program.dtype), traffic)
    width = item_size(program.dtype)
    if program.op == "avg" and program.algo != "switch":
        # Hosts add up a mean in a wider type, and send it so. Engines widen one frame at a time.
        width = addend_type(dtype_named(program.dtype)).itemsize
    return _Needs(_COPIES_OF_TENSORS * ranks * elements * width, traffic)


def _of_workload(program: WorkloadProgram, tenant: Tenant, topology: Topology) -> _Needs:
    work = program.work
    ranks = tenant.job.ranks
    if isinstance(work, Incast):
        traffic = work.senders * (2 * _BYTES_PER_CONNECTION + _BYTES_PER_MESSAGE)
        return _Needs(_COPIES_OF_TENSORS * work.senders * work.size, traffic)
    if isinstance(work, Permutation):
        # Each step joins a rank to two others at random. An endless job is counted for its first.
        others = max(1, ranks - 1)
        peers = math.ceil(others * -math.expm1(-2 * max(1, program.iters) / others))
        traffic = ranks * (peers * _BYTES_PER_CONNECTION + _BYTES_PER_MESSAGE)
        return _Needs(_COPIES_OF_TENSORS * ranks * work.size, traffic)
    collective = "dispatch" if isinstance(work, Moe) else "allreduce"
    algo = program.algo or algorithm_for(collective, None, work.max_bytes(ranks), tenant.members, topology)
    if isinstance(work, Moe):
        tensors = _token_bytes(ranks * work.tokens, work.hidden, work.top_k, work.dtype)
        return _Needs(tensors, _traffic_of(collective, algo, ranks))
    calls = work.buckets if isinstance(work, Training) else 1
    return _Needs(_COPIES_OF_TENSORS * ranks * work.size, _traffic_of(collective, algo, ranks, calls))


def _of_flows(program: FlowsProgram) -> _Needs:
    flows = program.flows
    pairs = {frozenset((flow.src, flow.dst)) for flow in flows}
    at_once = max(Counter(flow.start for flow in flows).values(), default=0)
    traffic = 2 * len(pairs) * _BYTES_PER_CONNECTION + len(flows) * _BYTES_PER_FLOW
    return _Needs(
        _COPIES_OF_TENSORS * sum(flow.size for flow in flows), traffic + at_once * _BYTES_PER_MESSAGE
    )


def _traffic_of(collective: str, algo: str, ranks: int, calls: int = 1) -> int:
    """Of `calls` calls at a time."""
    pairs = ranks * (ranks - 1)
    if algo == "switch":
        return pairs * _BYTES_PER_MULTICAST_COPY if collective in ("allgather", *_ROUTING) else 0
    if collective in ("alltoall", *_ROUTING) or (algo == "direct" and collective not in ROOTED):
        return pairs * (_BYTES_PER_CONNECTION + calls * _BYTES_PER_MESSAGE)
    # A ring has two neighbours. The other algorithms, and every barrier, double the distance each step.
    peers = 2 if algo == "ring" and collective not in (*ROOTED, "barrier") else 2 * ranks.bit_length()
    return min(pairs, ranks * peers) * _BYTES_PER_CONNECTION + ranks * calls * _BYTES_PER_MESSAGE


def _token_bytes(tokens: int, hidden: int, top_k: int, dtype: str) -> int:
    # A token and its copy for each expert are held three times in their own type, and checked in fp32.
    per_copy = hidden * (3 * item_size(dtype) + 4)
    return tokens * ((top_k + 1) * per_copy + top_k * _BYTES_PER_ROUTE)
