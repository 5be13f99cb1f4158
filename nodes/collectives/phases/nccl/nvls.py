"""The phases of NVLS and the NVLS tree. Nodes that are alike make each stage's call side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.nodes.collectives.in_domain import SEGMENTS_IN_ENGINES
from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.plan import plan_of_nvls_tree, segments_in_flight, staging_time
from fabriclab.nodes.collectives.phases import switch
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.nccl.lanes import forest_of, library_of, work
from fabriclab.nodes.collectives.phases.nccl.tree import up_and_down
from fabriclab.nodes.collectives.phases.phase import Phase, Pipeline, Stage


def _staged(call: FabricCall, in_switches: Pipeline) -> Iterator[Phase]:
    nccl, layout = library_of(call)
    staging = staging_time(nccl, layout.spread, call.size)
    yield work(call, nccl.costs.nvls_start + staging)
    yield in_switches
    yield work(call, staging)


def _in_one_pass(call: FabricCall, description: Callable[[FabricCall], Iterator[Phase]]) -> Pipeline:
    """As a pipeline of one segment, it is done again by the xPUs if the engines fail it."""

    def stages(abandoned: NetworkId | None) -> list[Stage]:
        return [Stage(list(description(replace(call, abandoned=abandoned))))]

    return Pipeline(stages, segments=1)


def allreduce(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    _, layout = library_of(call)
    is_in_one_node = layout.spread.nodes == 1
    return _staged(call, _in_one_pass(call, switch.allreduce) if is_in_one_node else _nvls_tree(call))


def reduce_scatter(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    return _staged(call, _in_one_pass(call, switch.reduce_scatter))


def allgather(call: FabricCall, choice: Choice) -> Iterator[Phase]:
    return _staged(call, _in_one_pass(call, switch.allgather))


def _nvls_tree(call: FabricCall) -> Pipeline:
    nccl, layout = library_of(call)
    plan = plan_of_nvls_tree(nccl, layout.spread, call.size)
    rails = layout.rails
    # By the number of their ranks and the places of their heads, the ranks of the nodes.
    alike: dict[tuple[int, tuple[int, ...]], list[list[int]]] = {}
    for ranks, heads in zip(rails.domains, rails.heads, strict=True):
        alike.setdefault((len(ranks), tuple(map(ranks.index, heads))), []).append(ranks)
    trees = [
        up_and_down(layout.tree_of_heads(rail, is_second))
        for rail in range(rails.count)
        for is_second in (False, True)
    ]
    along_rails = Stage([forest_of(call, plan, trees, slices=1)])

    def stages(abandoned: NetworkId | None) -> list[Stage]:
        to_heads: list[Phase] = []
        from_heads: list[Phase] = []
        for (size, heads), nodes in alike.items():
            xpus = call.xpus[:, nodes].reshape(-1, size)
            inside = replace(call, xpus=xpus, size=call.size / plan.parts, abandoned=abandoned)
            edges = np.linspace(0, inside.size, len(heads) + 1)
            starts = np.zeros(size)
            ends = np.zeros(size)
            starts[list(heads)] = edges[:-1]
            ends[list(heads)] = edges[1:]
            to_heads += switch.reduce_parts(inside, starts, ends)
            from_heads += switch.parts_of_all(inside, ends - starts, first_trees=np.arange(size))
        return [Stage(to_heads, window=SEGMENTS_IN_ENGINES), along_rails, Stage(from_heads)]

    return Pipeline(stages, plan.parts, window=segments_in_flight(nccl, layout.spread, plan))
