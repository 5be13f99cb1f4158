"""The phases of a whole call of a built-in algorithm, and how many flows they will have."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import NamedTuple

from fabriclab.model.addresses import NetworkId
from fabriclab.model.nccl import NcclAlgorithm
from fabriclab.nodes.collectives import forwarded, pipelined
from fabriclab.nodes.collectives.choice import ALGORITHMS, IN_SWITCH
from fabriclab.nodes.collectives.collective import Buffer, Collective
from fabriclab.nodes.collectives.kinds import ALLTOALL, COLLECTIVES, COMBINE
from fabriclab.nodes.collectives.nccl.algorithms import NCCL_ALGORITHMS
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.collectives.phases import forwarded as forwarded_phases
from fabriclab.nodes.collectives.phases import halving_doubling
from fabriclab.nodes.collectives.phases import pipelined as pipelined_phases
from fabriclab.nodes.collectives.phases.algorithms import DESCRIPTIONS, NCCL_DESCRIPTIONS
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.phase import Phase, Together


def phases_of(call: FabricCall, collective: Collective, algo: str) -> Iterator[Phase]:
    """With the barrier that runs alongside a rooted collective. That of the engines is part of their own."""
    phases = _description(call, collective, algo)(call)
    if collective.is_rooted and algo != IN_SWITCH:
        yield Together([list(phases), list(halving_doubling.barrier(call))])
    else:
        yield from phases


def _description(call: FabricCall, collective: Collective, algo: str) -> Callable[..., Iterator[Phase]]:
    if choice := CHOICES.get(algo):
        return partial(getattr(NCCL_DESCRIPTIONS[choice.algorithm], collective.name), choice=choice)
    module = DESCRIPTIONS[algo]
    if algo == "hierarchical" and call.fabric.has_two_networks and call.network is NetworkId.SCALE_OUT:
        module = forwarded_phases if collective.is_personalised else pipelined_phases
    description: Callable[..., Iterator[Phase]] = getattr(module, collective.name)
    return description


class GroupShape(NamedTuple):
    ranks: int
    domains: int
    largest_domain: int
    trees: int
    # The engines of one tree that members are cabled to.
    leaves: int
    has_two_networks: bool


def flow_count(collective: Collective, algo: str, group: GroupShape) -> int:
    """About how many flows one call has on a healthy fabric. It is cheap, however many they are."""
    ranks = group.ranks
    doublings = (ranks - 1).bit_length()
    if algo == IN_SWITCH:
        hops = 2 + 2 * group.leaves if collective is COMBINE else 4
        return hops * ranks * group.trees
    agreement = ranks * doublings if collective.is_rooted else 0
    if choice := CHOICES.get(algo):
        return agreement + ranks * _flows_of_a_rank_in_nccl(choice.algorithm, group)
    if algo == "hierarchical":
        return agreement + ranks * _flows_of_a_rank_in_tiers(collective, group)
    if algo == "halving-doubling":
        return agreement + 2 * ranks * doublings
    has_all_pairs = collective is ALLTOALL or (algo == "direct" and not collective.is_rooted)
    if has_all_pairs:
        return ranks * (ranks - 1)
    if algo in ("ring", "tree", "direct"):
        return agreement + 2 * ranks
    raise TypeError(f"say in flow_count how many flows '{algo}' has")


def _flows_of_a_rank_in_tiers(collective: Collective, group: GroupShape) -> int:
    inside = 2 * group.largest_domain
    if collective.buffer is Buffer.TOKENS:
        # It has fewer flows, but the tokens are first counted for each pair of ranks.
        return group.ranks
    if collective.is_personalised:
        return inside + 2 * group.domains
    if collective.is_chunked and not group.has_two_networks:
        return inside + group.domains
    return inside + 2 * (group.domains - 1).bit_length()


def _flows_of_a_rank_in_nccl(algorithm: NcclAlgorithm, group: GroupShape) -> int:
    lanes = group.largest_domain if group.domains > 1 else 1
    if algorithm is NcclAlgorithm.PXN:
        return 2 * (lanes + group.domains) if lanes > 1 else group.ranks
    if algorithm.uses_engines:
        return 4 * group.trees + (4 if group.domains > 1 else 0)
    return lanes if algorithm is NcclAlgorithm.RING else 4 * lanes


def require_description(algorithm: ModuleType, description: ModuleType | None) -> None:
    missing = [name for name in COLLECTIVES if hasattr(algorithm, name) and not hasattr(description, name)]
    if missing:
        file = algorithm.__name__.rpartition(".")[2]
        raise TypeError(
            f"describe {', '.join(missing)} in nodes/collectives/phases/{file}.py, "
            "and list that in phases/algorithms.py"
        )


def _require_all_descriptions() -> None:
    one_rank = GroupShape(ranks=1, domains=1, largest_domain=1, trees=1, leaves=1, has_two_networks=False)
    for name, algorithm in ALGORITHMS.items():
        require_description(algorithm, DESCRIPTIONS.get(name))
        flow_count(COMBINE, name, one_rank)
    for nccl_algorithm in NcclAlgorithm:
        require_description(NCCL_ALGORITHMS[nccl_algorithm], NCCL_DESCRIPTIONS[nccl_algorithm])
    require_description(forwarded, forwarded_phases)
    require_description(pipelined, pipelined_phases)


_require_all_descriptions()
