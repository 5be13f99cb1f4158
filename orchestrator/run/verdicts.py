"""Says why ranks are stuck, when nothing is due and they still wait, or when it is already certain."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

from fabriclab.core.errors import CollectiveMismatch, PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.core.management import RankState, WaitState
from fabriclab.orchestrator.topology.reach import Reach
from fabriclab.orchestrator.topology.wiring import Wiring

# Per rank, the error for each of its waits.
Verdicts = dict[int, dict[int, Failure]]
_Rule = Callable[[int, WaitState], Failure | None]

_SHOWN = 4
_CALLS_REMEMBERED = 16_384


class Judge:
    def __init__(self, wiring: Wiring, ranks: int) -> None:
        self._wiring = wiring
        self._ranks = range(ranks)
        # Who could reach whom, at each moment when somebody gave up or was stuck.
        self._reaches: dict[frozenset[int], Reach] = {}
        # By group and call number: the ranks that gave each signature.
        self._callers: dict[tuple[int, int], dict[str, set[int]]] = {}
        self._given_up: set[frozenset[int]] = set()
        self._without_engine: set[int] = set()
        # The ranks that have been dealt a PeerUnreachable, and whom it named.
        self._blamed_by: dict[int, set[int]] = {}

    def _reach(self, dead_channels: frozenset[int]) -> Reach:
        return self._reaches.get(dead_channels) or Reach(self._wiring, dead_channels)

    def note_dead_links(self, channels: frozenset[int]) -> None:
        if channels:
            self._reaches[channels] = self._reach(channels)

    def note_calls(self, states: list[RankState]) -> None:
        for state in states:
            for call in (*state.new_calls, *(wait.call for wait in state.waits if wait.call)):
                signatures = self._callers.setdefault((call.group, call.number), {})
                signatures.setdefault(call.signature, set()).add(state.rank)
        for place in list(itertools.islice(self._callers, max(0, len(self._callers) - _CALLS_REMEMBERED))):
            del self._callers[place]

    def mismatches(self, states: list[RankState]) -> Verdicts:
        def rule(_: int, wait: WaitState) -> Failure | None:
            callers = self._callers.get((wait.call.group, wait.call.number), {}) if wait.call else {}
            return _mismatch(wait.call.number, callers) if wait.call and len(callers) > 1 else None

        return _apply(states, rule)

    def certain_verdicts(self, states: list[RankState], dead_channels: frozenset[int]) -> Verdicts:
        """What can be said while other things are due: calls differ, or a silent peer is still cut off."""
        if (found := self.mismatches(states)) or not (self._reaches and dead_channels):
            return found
        present = self._reach(dead_channels)

        def blame(rank: int, peers: Collection[int], _: WaitState) -> set[int]:
            return {peer for peer in self._pathless(rank, peers) if not present.joins(rank, peer)}

        return self._remember(_apply(states, self._unreachable_rule(blame, for_anyone=False)))

    def note_give_up(self, address: int, peer: int) -> None:
        nic, other = sorted((address, peer))
        if other in self._wiring.switches:
            self._without_engine.add(nic)
            self._blamed_by.setdefault(nic, set()).add(nic)
        else:
            self._given_up.add(frozenset((address, peer)))
            self._blamed_by.setdefault(address, set()).add(peer)

    def verdicts(self, states: list[RankState]) -> Verdicts:
        """Errors for the waits nearest the cause only: a rank that catches one may yet unblock the rest."""
        if found := self.mismatches(states):
            return found
        for for_anyone in (False, True):
            for blame in (self._cut_off, self._cut_off_further_on):
                if found := _apply(states, self._unreachable_rule(blame, for_anyone)):
                    return self._remember(found)
        return {}

    def _remember(self, verdicts: Verdicts) -> Verdicts:
        for rank, failures in verdicts.items():
            self._blamed_by.setdefault(rank, set()).update(*(each.ranks for each in failures.values()))
        return verdicts

    def _pathless(self, rank: int, peers: Collection[int]) -> set[int]:
        return {
            peer for peer in peers if not all(reach.joins(rank, peer) for reach in self._reaches.values())
        }

    def _unreachable_rule(
        self, blame: Callable[[int, Collection[int], WaitState], set[int]], for_anyone: bool
    ) -> _Rule:
        def rule(rank: int, wait: WaitState) -> Failure | None:
            if (wait.peers is None) != for_anyone:
                return None
            ranks = blame(rank, wait.peers or self._ranks, wait) - {rank}
            message = f"{wait.what} depends on {name_ranks(ranks)}, which cannot be reached"
            return Failure.of(PeerUnreachable(message, ranks)) if ranks else None

        return rule

    def _cut_off(self, rank: int, peers: Collection[int], wait: WaitState) -> set[int]:
        pathless = self._pathless(rank, peers)
        silent = {peer for peer in peers if frozenset((rank, peer)) in self._given_up}
        if len(peers) > 1 and not pathless:
            silent |= set(peers) if rank in self._without_engine else self._without_engine & set(peers)
        return pathless or silent

    def _cut_off_further_on(self, rank: int, peers: Collection[int], _: WaitState) -> set[int]:
        troubled = [peer for peer in peers if peer != rank and peer in self._blamed_by]
        return {blamed for peer in troubled for blamed in self._blamed_by[peer] - {rank} or {peer}}


def _mismatch(number: int, callers: dict[str, set[int]]) -> Failure:
    versions = [
        f"{name_ranks(ranks)} called {signature}"
        for signature, ranks in sorted(callers.items(), key=lambda item: min(item[1]))
    ]
    more = "; ..." if len(versions) > _SHOWN else ""
    return Failure.of(
        CollectiveMismatch(f"collective call {number} differs: {'; '.join(versions[:_SHOWN])}{more}")
    )


def _apply(states: list[RankState], rule: _Rule) -> Verdicts:
    found = {
        state.rank: {wait.number: failure for wait in state.waits if (failure := rule(state.rank, wait))}
        for state in states
    }
    return {rank: failures for rank, failures in found.items() if failures}


def describe_waits(state: RankState, ended: Collection[int]) -> str:
    """'rank 0 waits in recv from rank 1 with tag 0 at job.py:4; rank 1 has ended'."""
    waits = list(dict.fromkeys(wait.what for wait in state.waits))
    doing = f"in {' and '.join(waits[:_SHOWN])}" if waits else "on its own tasks or timers"
    gone = {peer for wait in state.waits for peer in wait.peers or () if peer in ended}
    tail = f"; {name_ranks(gone)} {'has' if len(gone) == 1 else 'have'} ended" if gone else ""
    return f"rank {state.rank} waits {doing}{state.where}{tail}"
