"""The phases of `hierarchical` across the domains of two networks, for the collectives of whole tensors.

Domains that are alike make each stage's call side by side, and so do rails. A thousand equal servers
therefore take no more phases than two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.in_domain import SEGMENTS_IN_ENGINES
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, BROADCAST, REDUCE, REDUCE_SCATTER
from fabriclab.nodes.collectives.phases import switch
from fabriclab.nodes.collectives.phases.algorithms import description_of
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, Phase, Pipeline, Setup, Stage, between
from fabriclab.nodes.collectives.pipelined import (
    SEGMENTS_IN_FLIGHT,
    algorithm_of_stage,
    segments_of,
)
from fabriclab.nodes.collectives.rails import Rails, rails_for


class _Shape(NamedTuple):
    """All that the stages of a domain or a rail depend on."""

    algorithm: str
    # By rank, numbered from 0.
    inner_domains: tuple[int, ...]
    # The ranks that head the rails, and the root's rank if the root is one of them.
    heads: tuple[int, ...] = ()
    root: int | None = None


class _Segment:
    """The stages that one segment may go through."""

    def __init__(self, call: FabricCall, collective: Collective) -> None:
        rails = rails_for(call.fabric, call.members)
        self.count = segments_of(rails, int(call.size))
        self.size = call.size / self.count
        self.abandoned = call.abandoned
        self._call = call
        self._collective = collective
        self._rail_count = rails.count
        self._largest_domain = max(map(len, rails.domains))
        # An allgather and a reduce_scatter pad every domain to the largest.
        self.padded_size = self.size * len(rails.domains) * self._largest_domain / call.ranks
        # The xPUs of the domains of each shape, and of the rails.
        self._domains: dict[_Shape, list[list[int]]] = {}
        self._rails: dict[_Shape, list[list[int]]] = {}
        for members in call.xpus.tolist():
            self._add_group(members, rails)

    def _add_group(self, members: list[int], rails: Rails) -> None:
        """All groups of a call lie on their domains and rails as the first does."""
        call = self._call
        segment_bytes = int(call.size) // self.count
        for ranks, heads in zip(rails.domains, rails.heads, strict=True):
            xpus = [members[rank] for rank in ranks]
            has_root = self._collective.is_rooted and call.root in ranks
            shape = self._shape_of(xpus, NetworkId.SCALE_UP, segment_bytes)._replace(
                heads=tuple(map(ranks.index, heads)), root=ranks.index(call.root) if has_root else None
            )
            self._domains.setdefault(shape, []).append(xpus)
        for rail in range(rails.count):
            xpus = [members[rank] for rank in rails.on_rail(rail)]
            shape = self._shape_of(xpus, NetworkId.SCALE_OUT, segment_bytes // rails.count)
            self._rails.setdefault(shape._replace(root=rails.domain_of[call.root]), []).append(xpus)

    def _shape_of(self, xpus: list[int], network: NetworkId, size: int) -> _Shape:
        fabric = self._call.fabric
        domain_of = fabric.domains_in(network)
        numbers: dict[int, int] = {}
        domains = tuple(numbers.setdefault(domain_of[xpu], len(numbers)) for xpu in xpus)
        return _Shape(algorithm_of_stage(fabric, xpus, self._collective, size), domains)

    def _calls(
        self, groups: dict[_Shape, list[list[int]]], size: float
    ) -> Iterator[tuple[_Shape, FabricCall]]:
        for shape, xpus in groups.items():
            call = replace(
                self._call,
                xpus=np.array(xpus),
                size=size,
                root=shape.root or 0,
                domains=np.array(shape.inner_domains),
                abandoned=self.abandoned,
            )
            yield shape, call

    def setup(self) -> Setup:
        """A rank that uses the engines of both networks pays the dearer of their offload costs."""
        fabric = self._call.fabric
        size = int(self._call.size)
        costs = np.zeros(fabric.xpus)
        for network, groups, own_size in (
            (NetworkId.SCALE_UP, self._domains, size),
            (NetworkId.SCALE_OUT, self._rails, size // self._rail_count),
        ):
            software = fabric.networks[network].software
            for shape, xpus in groups.items():
                if shape.algorithm == IN_SWITCH:
                    np.maximum.at(costs, np.array(xpus), software.of(software.offload, own_size))
        all_xpus = self._call.xpus.ravel()
        return Setup(all_xpus, costs[all_xpus])

    def to_heads(self, size: float) -> Stage:
        phases: list[Phase] = []
        share = size / self._rail_count
        window = None
        for shape, call in self._calls(self._domains, size):
            if shape.root is not None:
                continue
            if shape.algorithm == IN_SWITCH:
                starts = np.zeros(call.ranks)
                ends = np.zeros(call.ranks)
                starts[list(shape.heads)] = share * np.arange(self._rail_count)
                ends[list(shape.heads)] = share * np.arange(1, self._rail_count + 1)
                phases += switch.reduce_parts(call, starts, ends)
                window = SEGMENTS_IN_ENGINES
            else:
                phases.append(Exchange(_from_heads(call, shape.heads).backwards()))
        return Stage(phases, window)

    def from_heads(self, size: float) -> Stage:
        phases: list[Phase] = []
        for shape, call in self._calls(self._domains, size):
            if shape.root is not None:
                continue
            if shape.algorithm == IN_SWITCH:
                sizes = np.zeros(call.ranks)
                sizes[list(shape.heads)] = size / self._rail_count
                phases += switch.parts_of_all(call, sizes, first_trees=np.arange(call.ranks))
            else:
                phases.append(Exchange(_from_heads(call, shape.heads)))
        return Stage(phases)

    def on_rails(self, size: float) -> Stage:
        """`size` is that of all rails together."""
        return self._own_collective(self._calls(self._rails, size / self._rail_count))

    def in_root_domain(self) -> Stage:
        calls = self._calls(self._domains, self.size)
        return self._own_collective((shape, call) for shape, call in calls if shape.root is not None)

    def _own_collective(self, calls: Iterable[tuple[_Shape, FabricCall]]) -> Stage:
        phases: list[Phase] = []
        for shape, call in calls:
            phases += description_of(self._collective, shape.algorithm)(call)
        return Stage(phases)

    def rows_to_heads(self) -> list[Flows]:
        """A domain's rows lie end to end, those of its heads first, and each head takes an equal span."""
        moves = []
        rails = self._rail_count
        # In this unit the edges of both the rows and the spans are whole numbers.
        unit = self.size / self._call.ranks / rails
        span_edges = np.arange(rails + 1) * self._largest_domain
        for shape, call in self._calls(self._domains, self.size):
            owners = [*shape.heads, *(rank for rank in range(call.ranks) if rank not in shape.heads)]
            row_edges = np.arange(call.ranks + 1)[:, None] * rails
            overlaps = np.minimum(row_edges[1:], span_edges[1:]) - np.maximum(row_edges[:-1], span_edges[:-1])
            heads = call.xpus[:, None, list(shape.heads)]
            moves.append(between(call.xpus[:, owners, None], heads, unit * overlaps, counts=overlaps > 0))
        return moves


def _from_heads(call: FabricCall, heads: Sequence[int]) -> Flows:
    return between(call.xpus[:, list(heads), None], call.xpus[:, None, :], call.size / len(heads))


def _pipeline(
    call: FabricCall, collective: Collective, stages_of: Callable[[_Segment], list[Stage]]
) -> Iterator[Phase]:
    segment = _Segment(call, collective)

    def stages(abandoned: NetworkId | None) -> list[Stage]:
        segment.abandoned = abandoned
        return stages_of(segment)

    yield segment.setup()
    yield Pipeline(stages, segment.count, window=SEGMENTS_IN_FLIGHT)


def allreduce(call: FabricCall) -> Iterator[Phase]:
    def stages_of(segment: _Segment) -> list[Stage]:
        size = segment.size
        return [segment.to_heads(size), segment.on_rails(size), segment.from_heads(size)]

    return _pipeline(call, ALLREDUCE, stages_of)


def barrier(call: FabricCall) -> Iterator[Phase]:
    return allreduce(call.with_size(0))


def reduce(call: FabricCall) -> Iterator[Phase]:
    def stages_of(segment: _Segment) -> list[Stage]:
        return [segment.to_heads(segment.size), segment.on_rails(segment.size), segment.in_root_domain()]

    return _pipeline(call, REDUCE, stages_of)


def broadcast(call: FabricCall) -> Iterator[Phase]:
    def stages_of(segment: _Segment) -> list[Stage]:
        return [segment.in_root_domain(), segment.on_rails(segment.size), segment.from_heads(segment.size)]

    return _pipeline(call, BROADCAST, stages_of)


def allgather(call: FabricCall) -> Iterator[Phase]:
    def stages_of(segment: _Segment) -> list[Stage]:
        recut = Stage([Exchange(flows) for flows in segment.rows_to_heads()])
        return [recut, segment.on_rails(segment.padded_size), segment.from_heads(segment.padded_size)]

    return _pipeline(call, ALLGATHER, stages_of)


def reduce_scatter(call: FabricCall) -> Iterator[Phase]:
    def stages_of(segment: _Segment) -> list[Stage]:
        recut = Stage([Exchange(flows.backwards()) for flows in segment.rows_to_heads()])
        return [segment.to_heads(segment.padded_size), segment.on_rails(segment.padded_size), recut]

    return _pipeline(call, REDUCE_SCATTER, stages_of)
