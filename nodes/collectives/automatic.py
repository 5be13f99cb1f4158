"""Which algorithm runs when none is asked for.

Rules like a collective library's name the usual one, from the size and the number of ranks. They assume
that all paths are alike. Where a group's are not, each algorithm's time is estimated from its real paths, and
one that is clearly faster takes over. Every rank works this out alone, from the same figures.

A topology's `library` chooses first, for the collectives that it has.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import SECOND
from fabriclab.model.addresses import NetworkId
from fabriclab.model.nccl import NcclSettings
from fabriclab.model.path_map import PathMap
from fabriclab.model.settings import EngineMap, FabricPlan, Tuning
from fabriclab.model.trees import trees_for
from fabriclab.nodes.collectives.choice import IN_SWITCH, algorithms_of, named_algorithm, normal_spelling
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.estimate import CANDIDATES, Estimator, time_in_engines
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, REDUCE_SCATTER
from fabriclab.nodes.collectives.nccl.choice import NcclChooser, is_of_nccl
from fabriclab.nodes.collectives.nccl.layout import spread_of
from fabriclab.nodes.collectives.phases.call import Call

# A ring pays off once each rank's chunk has this many bytes, and lasts this many times a step's latency.
_LARGE_CHUNK = 32 * 2**10
_LATENCIES_IN_A_CHUNK = 3
# Above this, a connection between every pair of ranks costs more than any estimate shows.
_FEW_RANKS = 16
# Engines with a calibrated efficiency must stream this much faster than a ring, to pay for their start.
_WORTH_AN_OFFLOAD = 1.1
# An estimate knows nothing of collisions or congestion control, so a small gain on paper is none.
_CLEARLY_FASTER = 1.3
# `hierarchical` sends each rank's chunk to every domain. So many messages would take minutes to estimate.
_MOST_MESSAGES = 2**22
# Sizes that share this many leading bits share an estimate, so a program needs only so many.
_SIZE_BITS = 4


class FabricFacts(NamedTuple):
    """All that the choice depends on. Ranks and the orchestrator both have it, and so choose alike."""

    paths: PathMap
    engines: EngineMap
    has_scale_up: bool
    has_relays: bool
    # The network that serves the group, which the rest are of. Domains and NICs' addresses are by xPU.
    network: NetworkId
    domain_of: Sequence[int]
    nics: range
    tuning: Tuning
    nccl: NcclSettings | None


class Chooser:
    """Chooses for the calls of one group."""

    def __init__(self, fabric: FabricFacts, members: tuple[int, ...]) -> None:
        self._tuning = fabric.tuning
        self._paths = fabric.paths
        self._nics = tuple(fabric.nics[member] for member in members)
        self._trees = trees_for(fabric.engines, self._nics)
        self._domains = [fabric.domain_of[member] for member in members]
        # A group inside a scale-up domain chooses as if that domain were the whole fabric.
        spans_domains = fabric.network is NetworkId.SCALE_OUT and len(set(self._domains)) > 1
        has_neighbours = len(set(self._domains)) < len(members)
        self._has_tiers = (fabric.has_scale_up or fabric.has_relays) and spans_domains and has_neighbours
        are_paths_alike = len({fabric.paths.place_of[nic] for nic in self._nics}) == 1
        # An estimate follows paths within one network, and knows nothing of a second one or of relays.
        self._follows_the_rules = are_paths_alike or (fabric.has_relays and spans_domains)
        self._estimates: dict[tuple[str, int], dict[str, float]] = {}
        self.library: NcclChooser | None = None
        if fabric.nccl:
            # The domains of the scale-up network are those inside one node.
            domains = self._domains if fabric.network is NetworkId.SCALE_OUT else [0] * len(members)
            self.library = NcclChooser(fabric.nccl, spread_of(fabric.nccl.nodes, domains))

    def choose(self, collective: Collective, size: int, wanted: str | None = None) -> str:
        """`size` is the whole buffer in bytes, and must be the same on every rank.

        `wanted` is a checked name. One of the library's may leave the protocol to be chosen.
        """
        if wanted and not is_of_nccl(wanted):
            return wanted
        chosen = self.library.choose(collective, size, wanted) if self.library else None
        return chosen or self.choose_own(collective, size)

    def checked_name(self, collective: Collective, wanted: object) -> str:
        """The algorithm that a user asked for, if it can run the collective on this group."""
        name = normal_spelling(wanted)
        if not is_of_nccl(name):
            return named_algorithm(collective, wanted, has_engine=bool(self._trees))
        if not self.library:
            raise ConfigError(f"'{wanted}' needs the library; give the topology library: nccl")
        self.library.allowed_by(collective, name)
        return name

    def choose_own(self, collective: Collective, size: int) -> str:
        """Among the algorithms that need no library."""
        usual = self._by_rule(collective, size)
        if self._follows_the_rules or collective not in CANDIDATES:
            return usual
        if collective.is_chunked and len(self._nics) * len(set(self._domains)) > _MOST_MESSAGES:
            return usual
        # An engine takes a small message whole, so shares of a slow plane say little about its time.
        if usual == IN_SWITCH and size < _LARGE_CHUNK * len(self._nics):
            return usual
        times = self.estimates(collective, size)
        # A thin link costs a message nothing while its time is mostly latency.
        if times[usual] < 2 * self.estimates(collective, 0)[usual]:
            return usual
        fastest = min(times, key=times.__getitem__)
        return fastest if times[usual] > _CLEARLY_FASTER * times[fastest] else usual

    def estimates(self, collective: Collective, size: int) -> dict[str, float]:
        """The time in picoseconds of each algorithm that is worth considering."""
        dropped_bits = max(0, size.bit_length() - _SIZE_BITS)
        rounded = size >> dropped_bits << dropped_bits
        key = (collective.name, rounded)
        if key not in self._estimates:
            self._estimates[key] = self._estimate(collective, rounded)
        return self._estimates[key]

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._paths, self._nics, self._tuning.host_latency)

    def _estimate(self, collective: Collective, size: int) -> dict[str, float]:
        # A map of paths is the same both ways, so these two take the same time on the xPUs.
        if collective is REDUCE_SCATTER:
            times = self.estimates(ALLGATHER, size).copy()
            times.pop(IN_SWITCH, None)
        else:
            call = Call(xpus=np.array([self._nics]), size=size, domains=np.array(self._domains))
            times = {
                algo: self._estimator.time_of(call, collective, algo)
                for algo in CANDIDATES[collective]
                if algo != "direct" or call.ranks <= _FEW_RANKS
            }
        if self._are_engines_worth_it(collective):
            times[IN_SWITCH] = time_in_engines(self._trees, size, self._paths, self._tuning.host_latency)
        return times

    def _by_rule(self, collective: Collective, size: int) -> str:
        if self._has_tiers and "hierarchical" in algorithms_of(collective):
            return "hierarchical"
        if self._are_engines_worth_it(collective):
            return IN_SWITCH
        if collective.is_personalised:
            return "direct"
        ranks = len(self._nics)
        has_few_ranks = ranks <= _FEW_RANKS
        if collective.is_rooted:
            # The ring of a rooted collective is a pipelined chain, which does not wait for each step.
            if size >= _LARGE_CHUNK * ranks:
                return "ring"
            if size >= _LARGE_CHUNK:
                return "halving-doubling"
            return "direct" if has_few_ranks else "tree"
        chunk = size // ranks
        if chunk >= _LARGE_CHUNK and chunk >= _LATENCIES_IN_A_CHUNK * self._bdp_of_a_ring_step:
            return "ring"
        return "direct" if has_few_ranks and collective.moves_data else "halving-doubling"

    def _are_engines_worth_it(self, collective: Collective) -> bool:
        if not self._trees or IN_SWITCH not in algorithms_of(collective):
            return False
        # A barrier stays on the xPUs, where it needs no particular switch to be reachable.
        if not collective.moves_data:
            return False
        efficiency = self._tuning.engine_efficiency
        if efficiency is None:
            return True
        # Engines that are slower than the links pay off only where they save bytes: against a ring's
        # allreduce, which sends the tensor almost twice.
        if collective is not ALLREDUCE:
            return False
        return ALLREDUCE.bus_factor(len(self._nics)) * efficiency > _WORTH_AN_OFFLOAD

    @cached_property
    def _bdp_of_a_ring_step(self) -> int:
        """The bytes that the first rank's NIC can send while an empty message takes a ring's longest hop."""
        if self._tuning.has_step_cost:
            # That cost is fitted to a library's own choices, which take to the ring early.
            return 0
        neighbours = zip(self._nics, self._nics[1:] + self._nics[:1], strict=True)
        latency = max(self._paths.between(*pair).rtt_ps for pair in neighbours) // 2
        rate = sum(hop.rate for hop in self._paths.hops_from(self._nics[0]).values())
        return (self._tuning.host_latency + latency) * rate // (8 * SECOND)


def chooser_for(fabric: FabricPlan, members: Sequence[int]) -> Chooser:
    """The ranks of a group that are in one process share one chooser, and so its estimates."""
    key = (Chooser, tuple(members))
    if key not in fabric.worked_out:
        network = fabric.networks[fabric.network_among(members)]
        facts = FabricFacts(
            paths=fabric.path_map,
            engines=fabric.engines,
            network=network.id,
            domain_of=fabric.domains_in(network.id),
            has_scale_up=fabric.has_scale_up,
            has_relays=network.connectivity is not None,
            nics=fabric.nics_in(network.id),
            tuning=network.tuning,
            nccl=fabric.nccl,
        )
        fabric.worked_out[key] = Chooser(facts, tuple(members))
    chooser: Chooser = fabric.worked_out[key]
    return chooser
