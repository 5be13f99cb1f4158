"""Says why ranks are stuck, when nothing is due and they still wait, or when it is already certain."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

from fabriclab.core.errors import CollectiveMismatch, PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.model.management import RankState, Verdict, WaitState
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.ranks import RankTable

# Per rank, the error for each of its waits.
Verdicts = dict[int, dict[int, Verdict]]
_Rule = Callable[[int, WaitState], Verdict | None]

_SHOWN = 4
_CALLS_REMEMBERED = 16_384


class HangAnalyzer:
    """A rank goes by its xPU's number here, until a message is written."""

    def __init__(self, wiring: Wiring, rank_table: RankTable, broken_parts: Callable[[], list[str]]) -> None:
        self._broken_parts = broken_parts
        self._wiring = wiring
        self._rank_table = rank_table
        # Who could reach whom, at each moment when somebody gave up or was stuck.
        self._reaches: dict[frozenset[int], Reach] = {}
        # By group and call number: the ranks that gave each signature.
        self._callers: dict[tuple[int, int], dict[str, set[int]]] = {}
        self._given_up: set[frozenset[int]] = set()
        # The ranks that have been dealt a PeerUnreachable, and whom it named.
        self._blamed_by: dict[int, set[int]] = {}

    def reach(self, dead_channels: frozenset[int]) -> Reach:
        return self._reaches.get(dead_channels) or Reach(self._wiring, dead_channels)

    def note_dead_links(self, channels: frozenset[int]) -> None:
        if channels:
            self._reaches[channels] = self.reach(channels)

    def note_states(self, states: list[RankState]) -> None:
        for state in states:
            for call in (*state.new_calls, *(wait.call for wait in state.waits if wait.call)):
                signatures = self._callers.setdefault((call.group, call.number), {})
                signatures.setdefault(call.signature, set()).add(self._rank_table.rank_of[state.address])
            if state.blames:
                self._blamed_by.setdefault(state.address, set()).update(state.blames)
        for place in list(itertools.islice(self._callers, max(0, len(self._callers) - _CALLS_REMEMBERED))):
            del self._callers[place]

    def mismatches(self, states: list[RankState]) -> Verdicts:
        def rule(_: int, wait: WaitState) -> Verdict | None:
            callers = self._callers.get((wait.call.group, wait.call.number), {}) if wait.call else {}
            return Verdict(_mismatch(wait.call.number, callers)) if wait.call and len(callers) > 1 else None

        return _apply(states, rule)

    def certain_verdicts(self, states: list[RankState], dead_channels: frozenset[int]) -> Verdicts:
        """What can be said while other things are due: calls differ, or a connection has been given up."""
        if (found := self.mismatches(states)) or not self._given_up:
            return found
        present = self.reach(dead_channels)

        def blame(rank: int, peers: Collection[int]) -> set[int]:
            pathless = {peer for peer in self._pathless(rank, peers) if not present.joins(rank, peer)}
            closed = [pair for pair in self._given_up if all(each == rank or each in peers for each in pair)]
            return pathless or set().union(*([pair for pair in closed if rank in pair] or closed))

        return _apply(states, self._unreachable_rule(blame, for_anyone=False))

    def note_give_up(self, address: int, peer: int) -> None:
        self._given_up.add(frozenset((address, peer)))
        self._blamed_by.setdefault(address, set()).add(peer)

    def verdicts(self, states: list[RankState]) -> Verdicts:
        """Errors for the waits nearest the cause only: a rank that catches one may yet unblock the rest."""
        if found := self.mismatches(states):
            return found
        for for_anyone in (False, True):
            for blame in (self._cut_off, self._cut_off_further_on):
                if found := _apply(states, self._unreachable_rule(blame, for_anyone)):
                    return found
        return _apply(states, self._left_behind)

    def _left_behind(self, xpu: int, wait: WaitState) -> Verdict | None:
        """A script expects an exception when a peer's process has gone, as its sockets would give."""
        rank_table = self._rank_table
        gone = [
            peer
            for peer in wait.peers or ()
            if peer in rank_table.ended or peer in rank_table.between_attempts
        ]
        if not gone or not rank_table.job_set.jobs[rank_table.job_of[xpu]].runs_script:
            return None
        message = f"{wait.what} depends on {name_ranks(rank_table.ranks(gone))}, whose script has ended"
        return Verdict(Failure.of(PeerUnreachable(message, rank_table.ranks(gone))))

    def _pathless(self, rank: int, peers: Collection[int]) -> set[int]:
        return {
            peer for peer in peers if not all(reach.joins(rank, peer) for reach in self._reaches.values())
        }

    def _unreachable_rule(self, blame: Callable[[int, Collection[int]], set[int]], for_anyone: bool) -> _Rule:
        def rule(rank: int, wait: WaitState) -> Verdict | None:
            if (wait.peers is None) != for_anyone:
                return None
            rank_table = self._rank_table
            peers = (
                set(rank_table.in_job(rank_table.job_of[rank], rank_table.rank_of))
                if wait.peers is None
                else wait.peers
            )
            xpus = blame(rank, peers) - {rank}
            # A wait for anyone does not depend on those that the others have gone on without.
            xpus -= rank_table.excused if wait.peers is None else rank_table.excused.difference(wait.peers)
            if not xpus:
                return None
            ranks = rank_table.ranks(xpus)
            message = f"{wait.what} depends on {name_ranks(ranks)}, which cannot be reached"
            message = "; ".join([message, *self._broken_parts()[:_SHOWN]])
            return Verdict(Failure.of(PeerUnreachable(message, ranks)), tuple(sorted(xpus)))

        return rule

    def _cut_off(self, rank: int, peers: Collection[int]) -> set[int]:
        # A restarted xPU has a path again, but its rank is gone.
        lost = self._pathless(rank, peers) | self._rank_table.died.intersection(peers)
        return lost or {peer for peer in peers if frozenset((rank, peer)) in self._given_up}

    def _cut_off_further_on(self, rank: int, peers: Collection[int]) -> set[int]:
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
    verdicts = {
        state.address: {wait.number: found for wait in state.waits if (found := rule(state.address, wait))}
        for state in states
    }
    return {rank: failures for rank, failures in verdicts.items() if failures}


def describe_waits(state: RankState, rank_table: RankTable, ended: Collection[int]) -> str:
    """'rank 0 waits in recv from rank 1 with tag 0 at job.py:4; rank 1 has ended'."""
    waits = list(dict.fromkeys(wait.what for wait in state.waits))
    doing = f"in {' and '.join(waits[:_SHOWN])}" if waits else "on its own tasks or timers"
    gone = {rank_table.rank_of[peer] for wait in state.waits for peer in wait.peers or () if peer in ended}
    tail = f"; {name_ranks(gone)} {'has' if len(gone) == 1 else 'have'} ended" if gone else ""
    return f"rank {rank_table.rank_of[state.address]} waits {doing}{state.where}{tail}"
