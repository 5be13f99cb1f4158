"""What tells a job's ranks apart, as far as the time of a step goes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fabriclab.nodes.collectives.collective import Buffer
from fabriclab.nodes.job import Job
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.llm.layout import Peers
from fabriclab.nodes.workloads.llm import Llm
from fabriclab.nodes.workloads.training import Training
from fabriclab.numerics.dtypes import Array
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.shapes.entries import SHAPE_KINDS

# In these, what a rank sends depends on its number.
_UNEVEN_ALGORITHMS = ("tree", "halving-doubling")


class Roles(NamedTuple):
    # By rank. Ranks with the same number do the same work.
    of_rank: Array
    # For each kind of group in which ranks exchange data, the ranks by group.
    groups: list[Array]


def roles_of(topology: Topology, job: Job) -> Roles:
    ranks = np.arange(job.ranks)
    roles = Roles(np.zeros_like(ranks), groups=[ranks[None]])
    if isinstance(job.program, Llm):
        layout = job.program.layout
        stages = range(layout.pp)
        in_use = {start.peers for start in job.program.schedule.calls}
        groups = [
            np.vstack([layout.groups(stage, peers) for stage in stages]) for peers in Peers if peers in in_use
        ]
        pipelines = [ranks.reshape(layout.pp, -1).T] if layout.pp > 1 else []
        roles = Roles(ranks // layout.stage_ranks, groups + pipelines)
    return roles._replace(of_rank=ranks) if _does_order_matter(topology, job) else roles


def _does_order_matter(topology: Topology, job: Job) -> bool:
    """Whether two ranks of one group may load the fabric differently, though they are cabled alike."""
    program = job.program
    # In a torus, a mesh or perhaps a custom shape, the ranks' order decides which cables are used at all.
    shapes = [keys.shape.kind for keys in topology.keys.networks if keys.shape]
    if any(SHAPE_KINDS[kind].has_cycles or kind == "custom" for kind in shapes):
        return True
    if not isinstance(program, Llm | Training | CollectiveProgram) or program.algo in _UNEVEN_ALGORITHMS:
        return True
    if isinstance(program, CollectiveProgram):
        return program.kind.is_rooted or program.kind.buffer is Buffer.TOKENS
    return False
