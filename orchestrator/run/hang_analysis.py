"""Finds out why ranks are stuck, and which error to raise in each wait that can never end.

There are three causes. The ranks of a group made different collective calls, which is a `CollectiveMismatch`.
A wait depends on a peer that is dead or cut off, directly or through another rank, which is a
`PeerUnreachable`. Or a script waits for a peer whose script has ended, which is one too.

The causes are tried in that order, and only the first that explains any wait is used, since a rank that
catches its error may yet unblock the others. If none explains any, the coordinator reports a deadlock.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

from fabriclab.core.errors import CollectiveMismatch, PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.model.management import RankState, Verdict, WaitState
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.ranks import RankTable

# The error for each wait, by xPU and by the number of the wait.
Verdicts = dict[int, dict[int, Verdict]]
_Rule = Callable[[int, WaitState], Verdict | None]
# Takes a waiting xPU and the peers that it waits for, and gives the xPUs to name as unreachable.
_Blame = Callable[[int, Collection[int]], set[int]]

# A message lists at most so many calls, waits or broken parts.
_SHOWN = 4
_CALLS_REMEMBERED = 16_384


class HangAnalyzer:
    """It works with the numbers of xPUs throughout, and turns them into ranks only in messages."""

    def __init__(self, wiring: Wiring, rank_table: RankTable, broken_parts: Callable[[], list[str]]) -> None:
        self._broken_parts = broken_parts
        self._wiring = wiring
        self._rank_table = rank_table
        # Which xPUs could reach which, by the channels that were dead when one gave up or was stuck.
        self._reaches: dict[frozenset[int], Reach] = {}
        # By group and call number: the ranks that gave each signature.
        self._callers: dict[tuple[int, int], dict[str, set[int]]] = {}
        # The pairs of xPUs whose connection has given up.
        self._given_up: set[frozenset[int]] = set()
        # For each xPU that has had a PeerUnreachable, the xPUs that the error named.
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
        excess = max(0, len(self._callers) - _CALLS_REMEMBERED)
        for oldest in list(itertools.islice(self._callers, excess)):
            del self._callers[oldest]

    def mismatches(self, states: list[RankState]) -> Verdicts:
        def rule(_: int, wait: WaitState) -> Verdict | None:
            if wait.call is None:
                return None
            callers = self._callers.get((wait.call.group, wait.call.number), {})
            return Verdict(_mismatch(wait.call.number, callers)) if len(callers) > 1 else None

        return _apply(states, rule)

    def certain_verdicts(self, states: list[RankState], dead_channels: frozenset[int]) -> Verdicts:
        """What is certain before the fabric has drained: calls differ, or a connection has given up."""
        mismatches = self.mismatches(states)
        if mismatches or not self._given_up:
            return mismatches
        present = self.reach(dead_channels)

        def blame(xpu: int, peers: Collection[int]) -> set[int]:
            if still_pathless := {
                peer for peer in self._pathless(xpu, peers) if not self._joins(present, xpu, peer)
            }:
                return still_pathless
            closed = [pair for pair in self._given_up if all(end == xpu or end in peers for end in pair)]
            own_closed = [pair for pair in closed if xpu in pair]
            return {end for pair in own_closed or closed for end in pair}

        return _apply(states, self._unreachable_rule(blame, for_any_peer=False))

    def note_give_up(self, address: int, peer: int) -> None:
        self._given_up.add(frozenset((address, peer)))
        self._blamed_by.setdefault(address, set()).add(peer)

    def verdicts(self, states: list[RankState]) -> Verdicts:
        """The errors for the waits that are nearest to the cause, once the fabric has drained."""
        if found := self.mismatches(states):
            return found
        for for_any_peer in (False, True):
            for blame in (self._cut_off, self._cut_off_indirectly):
                if found := _apply(states, self._unreachable_rule(blame, for_any_peer=for_any_peer)):
                    return found
        return _apply(states, self._peer_script_ended)

    def _peer_script_ended(self, xpu: int, wait: WaitState) -> Verdict | None:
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

    def _pathless(self, xpu: int, peers: Collection[int]) -> set[int]:
        """The peers to which the xPU had no path at some moment that was noted."""
        reaches = self._reaches.values()
        return {peer for peer in peers if not all(self._joins(reach, xpu, peer) for reach in reaches)}

    def _joins(self, reach: Reach, xpu: int, peer: int) -> bool:
        return reach.joins(xpu, peer, barred=self._rank_table.job_set.xpus_of_others(xpu))

    def _unreachable_rule(self, blame: _Blame, *, for_any_peer: bool) -> _Rule:
        """The rule applies either to the waits that name their peers, or to those that any peer can end."""

        def rule(xpu: int, wait: WaitState) -> Verdict | None:
            is_for_any_peer = wait.peers is None
            if is_for_any_peer != for_any_peer:
                return None
            rank_table = self._rank_table
            # A rank that a shrink has left out is blamed only by a wait that names it.
            if wait.peers is None:
                whole_job = set(rank_table.in_job(rank_table.job_of[xpu], rank_table.rank_of))
                blamed = blame(xpu, whole_job) - {xpu}
                blamed -= rank_table.excused
            else:
                blamed = blame(xpu, wait.peers) - {xpu}
                blamed -= rank_table.excused.difference(wait.peers)
            if not blamed:
                return None
            ranks = rank_table.ranks(blamed)
            message = f"{wait.what} depends on {name_ranks(ranks)}, which cannot be reached"
            message = "; ".join([message, *self._broken_parts()[:_SHOWN]])
            return Verdict(Failure.of(PeerUnreachable(message, ranks)), blames=tuple(sorted(blamed)))

        return rule

    def _cut_off(self, xpu: int, peers: Collection[int]) -> set[int]:
        # A restarted xPU has a path again, but its rank is gone.
        lost = self._pathless(xpu, peers) | self._rank_table.died.intersection(peers)
        return lost or {peer for peer in peers if frozenset((xpu, peer)) in self._given_up}

    def _cut_off_indirectly(self, xpu: int, peers: Collection[int]) -> set[int]:
        """The xPUs that the peers have found unreachable. One that blames only this xPU is named itself."""
        blamed: set[int] = set()
        for peer in peers:
            if peer != xpu and peer in self._blamed_by:
                others = self._blamed_by[peer] - {xpu}
                blamed.update(others or {peer})
        return blamed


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
    return {xpu: by_wait for xpu, by_wait in verdicts.items() if by_wait}


def describe_waits(state: RankState, rank_table: RankTable, ended: Collection[int]) -> str:
    """For example, 'rank 0 waits in recv from rank 1 with tag 0 at job.py:4; rank 1 has ended'."""
    waits = list(dict.fromkeys(wait.what for wait in state.waits))
    doing = f"in {' and '.join(waits[:_SHOWN])}" if waits else "on its own tasks or timers"
    gone = {rank_table.rank_of[peer] for wait in state.waits for peer in wait.peers or () if peer in ended}
    tail = f"; {name_ranks(gone)} {'has' if len(gone) == 1 else 'have'} ended" if gone else ""
    return f"rank {rank_table.rank_of[state.address]} waits {doing}{state.where}{tail}"
