"""Which algorithm runs when none is asked for.

Rules like a collective library's name the usual one, from the size and the number of ranks. They assume
that all paths are alike. Where a group's are not, each algorithm's time is estimated from its real paths, and
one that is clearly faster takes over. Every rank works this out alone, from the same figures.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.model.path_map import PathMap
from fabriclab.model.settings import EngineMap, FabricPlan, Tuning
from fabriclab.model.trees import trees_for
from fabriclab.nodes.collectives.choice import ALGORITHMS, ROOTED
from fabriclab.nodes.collectives.estimate import time_in_engines, time_of
from fabriclab.nodes.collectives.phases import PHASES

# A step's bytes outweigh its latency from this many on, and if they last this many times as long.
_LARGE_PIECE = 32 * 2**10
_STEPS_IN_A_PIECE = 3
_FEW_RANKS = 16
# How much faster than a ring priced engines must stream, to pay for their longer start.
_WORTH_AN_OFFLOAD = 1.1
# An estimate knows nothing of collisions or congestion control, so a small gain on paper is none.
_CLEARLY_FASTER = 1.3
# Sizes that share this many leading bits share an estimate, so a program needs only so many.
_SIZE_BITS = 4


class FabricFacts(NamedTuple):
    paths: PathMap
    engines: EngineMap
    domain_of: Sequence[int]
    has_scale_up: bool
    tuning: Tuning


class Chooser:
    """For one group."""

    def __init__(self, fabric: FabricFacts, members: tuple[int, ...]) -> None:
        self._tuning = fabric.tuning
        self._paths = fabric.paths
        self._members = members
        self._trees = trees_for(fabric.engines, members)
        self._domains = [fabric.domain_of[member] for member in members]
        self._has_tiers = fabric.has_scale_up and 1 < len(set(self._domains)) < len(members)
        self._are_paths_alike = len({fabric.paths.place_of[member] for member in members}) == 1
        self._estimates: dict[tuple[str, int], dict[str, float]] = {}
        self._bytes_in_a_step = self._bytes_sent_in_a_step()

    def choose(self, collective: str, size: int) -> str:
        """`size` is the whole buffer in bytes, and must be the same on every rank."""
        usual = self._by_rule(collective, size)
        if self._are_paths_alike or collective not in PHASES:
            return usual
        # An engine takes a small message whole, so shares of a slow plane say little about its time.
        if usual == "switch" and size < _LARGE_PIECE * len(self._members):
            return usual
        times = self.estimates(collective, size)
        # A thin link costs a message nothing while its time is mostly latency.
        if times[usual] < 2 * self.estimates(collective, 0)[usual]:
            return usual
        fastest = min(times, key=times.__getitem__)
        return fastest if times[usual] > _CLEARLY_FASTER * times[fastest] else usual

    def estimates(self, collective: str, size: int) -> dict[str, float]:
        """In picoseconds, for each algorithm that is worth considering."""
        dropped_bits = max(0, size.bit_length() - _SIZE_BITS)
        key = (collective, size >> dropped_bits << dropped_bits)
        if key not in self._estimates:
            self._estimates[key] = self._estimate(*key)
        return self._estimates[key]

    def _estimate(self, collective: str, size: int) -> dict[str, float]:
        xpus = np.array(self._members)
        domains = np.array(self._domains)
        host_latency = self._tuning.host_latency
        times = {
            algo: time_of(describe(xpus, domains, size), self._paths, host_latency)
            for algo, describe in PHASES[collective].items()
            # Among many ranks, a connection between every pair costs more than any estimate shows.
            if algo != "direct" or len(xpus) <= _FEW_RANKS
        }
        if self._are_engines_worth_it(collective):
            times["switch"] = time_in_engines(self._trees, size, self._paths, host_latency)
        return times

    def _by_rule(self, collective: str, size: int) -> str:
        ranks = len(self._members)
        if self._has_tiers and hasattr(ALGORITHMS["hierarchical"], collective):
            return "hierarchical"
        if self._are_engines_worth_it(collective):
            return "switch"
        if collective in ("alltoall", "gather", "scatter", "dispatch", "combine"):
            return "direct"
        is_chain = collective in ROOTED
        # A chain streams through its steps, and a ring waits for each.
        large_piece = (
            _LARGE_PIECE if is_chain else max(_LARGE_PIECE, _STEPS_IN_A_PIECE * self._bytes_in_a_step)
        )
        if size >= large_piece * ranks:
            return "ring"
        if ranks <= _FEW_RANKS and collective != "barrier" and (size < _LARGE_PIECE or not is_chain):
            return "direct"
        return "tree" if is_chain and size < _LARGE_PIECE else "halving-doubling"

    def _are_engines_worth_it(self, collective: str) -> bool:
        # A barrier stays on the hosts, where it needs no particular switch to be reachable.
        if not self._trees or not hasattr(ALGORITHMS["switch"], collective) or collective == "barrier":
            return False
        efficiency = self._tuning.engine_efficiency
        if efficiency is None:
            return True
        # Priced engines are worth it only where they save bytes enough to make up for their rate.
        ranks = len(self._members)
        return collective == "allreduce" and 2 * (ranks - 1) / ranks * efficiency > _WORTH_AN_OFFLOAD

    def _bytes_sent_in_a_step(self) -> int:
        """What the first rank's NIC can send while an empty message takes the longest path of a ring."""
        if self._tuning.has_step_cost:
            # That cost is fitted to a library's own choices, which take to the ring early.
            return 0
        neighbours = zip(self._members, self._members[1:] + self._members[:1], strict=True)
        latency = max(self._paths.between(*pair).rtt_ps for pair in neighbours) // 2
        rate = sum(hop.rate for hop in self._paths.hops_from(self._members[0]).values())
        return (self._tuning.host_latency + latency) * rate // (8 * SECOND)


def chooser_for(fabric: FabricPlan, members: Sequence[int]) -> Chooser:
    """The ranks of a group that are in one process share it."""
    key = (Chooser, tuple(members))
    if key not in fabric.worked_out:
        facts = FabricFacts(
            fabric.path_map, fabric.engines, fabric.domain_of, fabric.has_scale_up, fabric.tuning
        )
        fabric.worked_out[key] = Chooser(facts, tuple(members))
    chooser: Chooser = fabric.worked_out[key]
    return chooser
