"""Refuses a trace whose ranks do not match, or that could never end, before anything runs.

Sends do not wait for their receives, and computing always ends. So whether a trace ends does not depend on
its times, and one walk through its graphs tells.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import MAX_TIME, format_time
from fabriclab.core.wording import count
from fabriclab.model.trace import Op, OpKind, Trace, followers_of, waits_of
from fabriclab.nodes.collectives.collective import Buffer
from fabriclab.nodes.collectives.kinds import ALLTOALL, COLLECTIVES
from fabriclab.orchestrator.traces.reading import MAX_OPS, MAX_SIZE

# A rank, and the index of one of its operations.
_At = tuple[int, int]
# How an error names a rank's file.
FileOf = Callable[[int], str]

_MAX_BUFFER = 2**50


def calls_by_communicator(graphs: Sequence[Sequence[Op]]) -> dict[int, dict[int, list[int]]]:
    """For each communicator and each graph that uses it, the indexes of its calls in their order."""
    calls: dict[int, dict[int, list[int]]] = {}
    for rank, graph in enumerate(graphs):
        for index, op in enumerate(graph):
            if op.kind is OpKind.COLLECTIVE:
                calls.setdefault(op.communicator, {}).setdefault(rank, []).append(index)
    return calls


def require_well_formed(trace: Trace, source: str) -> None:
    """For a trace that no reader has just made: that of a run folder, or one that was sent to a cluster."""
    if not all(_rules_kept(trace)):
        raise ConfigError(f"{source}: the trace is damaged; make it again from its own files")


def _rules_kept(trace: Trace) -> Iterator[bool]:
    """Each may be asked only if all before it hold."""
    yield trace.ranks > 0 and len(trace.graphs) in (1, trace.ranks)
    yield sum(map(len, trace.graphs)) <= MAX_OPS
    texts = [trace.name, trace.format, *trace.changes, *trace.notes, *trace.warnings]
    yield all(text.isprintable() for text in texts)
    for communicator in trace.communicators:
        members = [rank for group in communicator.groups for rank in group]
        yield communicator.name.isprintable() and bool(members)
        yield len({len(group) for group in communicator.groups}) == 1
        yield len(set(members)) == len(members) and min(members) >= 0 and max(members) < trace.ranks
        yield len(members) == trace.ranks if trace.is_shared else len(communicator.groups) == 1
    for graph in trace.graphs:
        for index, op in enumerate(graph):
            yield op.place.isprintable() and all(0 <= earlier < index for earlier in op.after)
            yield op.duration >= 0 and 0 <= op.size <= MAX_SIZE and op.buffer >= 0
            yield 0 <= op.share <= trace.ranks
            if op.kind in (OpKind.SEND, OpKind.RECV):
                yield not trace.is_shared and op.buffer == op.size and 0 <= op.message < MAX_OPS
            elif op.kind is OpKind.SHIFT:
                yield trace.is_shared and op.buffer == op.size and 0 <= op.message < MAX_OPS
                yield op.direction in (1, -1) and 0 <= op.communicator < len(trace.communicators)
                yield trace.communicators[op.communicator].size > 1
            elif op.kind is OpKind.BUBBLE:
                yield op.measured in op.after
            elif op.kind is OpKind.COLLECTIVE:
                yield op.collective in COLLECTIVES and 0 <= op.communicator < len(trace.communicators)
                collective = COLLECTIVES[op.collective]
                ranks = trace.communicators[op.communicator].size
                yield collective.buffer is not Buffer.TOKENS
                yield collective.usable_size(op.buffer, "uint8", ranks) == op.buffer


def require_sound(trace: Trace, file_of: FileOf) -> None:
    for rank, graph in enumerate(trace.graphs):
        stretch = math.prod(1 + op.share for op in graph)
        if stretch * sum(op.duration for op in graph) > MAX_TIME:
            limit = format_time(MAX_TIME)
            raise ConfigError(f"{file_of(rank)}: its times add up to more than {limit}; check their unit")
        if huge := [op for op in graph if op.buffer > _MAX_BUFFER]:
            raise ConfigError(f"{file_of(rank)}: {huge[0].place}: its buffer is over 1 PiB; scale the sizes")
    if not trace.is_shared:
        _Matching(trace, file_of).require_an_end()


class _Matching:
    def __init__(self, trace: Trace, file_of: FileOf) -> None:
        self._trace = trace
        self._file_of = file_of
        # For each collective and receive, the operations that must have started before it can end.
        self._partners: dict[_At, list[_At]] = {}
        self._match_collectives()
        self._match_messages()

    def _op(self, at: _At) -> Op:
        return self._trace.graphs[at[0]][at[1]]

    def _error(self, at: _At, problem: str) -> ConfigError:
        return ConfigError(f"{self._file_of(at[0])}: {self._op(at).place}: {problem}")

    def _match_collectives(self) -> None:
        for number, by_rank in calls_by_communicator(self._trace.graphs).items():
            communicator = self._trace.communicators[number]
            members = communicator.groups[0]
            most = max(by_rank, key=lambda rank: len(by_rank[rank]))
            if strangers := sorted(by_rank.keys() - members):
                at = (strangers[0], by_rank[strangers[0]][0])
                raise self._error(at, f"its rank is not in {communicator.name}; mend the groups")
            for turn, index in enumerate(by_rank[most]):
                if absent := [rank for rank in members if len(by_rank.get(rank, ())) <= turn]:
                    problem = f"rank {absent[0]} makes only {count(turn, 'call')} on {communicator.name}"
                    raise self._error((most, index), f"{problem}, and never this; use the files of one run")
                call = [(rank, by_rank[rank][turn]) for rank in members]
                for at in call:
                    self._require_same_call(at, call[0])
                    self._partners[at] = call

    def _require_same_call(self, at: _At, first: _At) -> None:
        own = self._op(at)
        other = self._op(first)
        is_same_size = own.size == other.size or own.collective == ALLTOALL.name
        if own.collective != other.collective or own.buffer != other.buffer or not is_same_size:
            raise self._error(
                at,
                f"its {own.collective} of {own.size:,} bytes meets rank {first[0]}'s {other.collective} of "
                f"{other.size:,}, at {other.place}; a group's ranks must make the same calls in one order",
            )

    def _match_messages(self) -> None:
        ends: dict[tuple[OpKind, int], _At] = {}
        for rank, graph in enumerate(self._trace.graphs):
            for index, op in enumerate(graph):
                is_message = op.kind in (OpKind.SEND, OpKind.RECV)
                if is_message and ends.setdefault((op.kind, op.message), (rank, index)) != (rank, index):
                    raise self._error((rank, index), "another message has its number; read the trace again")
        for (kind, message), at in ends.items():
            op = self._op(at)
            is_send = kind is OpKind.SEND
            key, wanted = ("comm_dst", "receive") if is_send else ("comm_src", "send")
            if op.peer == at[0]:
                raise self._error(at, f"{key}: it is the node's own rank; name another")
            if not 0 <= op.peer < self._trace.ranks:
                raise self._error(at, f"{key}: rank {op.peer} has no file; bring the files of all ranks")
            other = ends.get((OpKind.RECV if is_send else OpKind.SEND, message))
            if other is None or other[0] != op.peer:
                problem = f"rank {op.peer} has no {wanted} for it with the same comm_tag"
                raise self._error(at, f"{problem}; add that, or use the files of one run")
            if self._op(other).size != op.size:
                theirs = f"rank {op.peer}'s {self._op(other).place} has {self._op(other).size:,}"
                raise self._error(at, f"comm_size: it has {op.size:,} bytes, and {theirs}; make them equal")
            if not is_send:
                self._partners[at] = [other, at]

    def require_an_end(self) -> None:
        waits = [waits_of(graph) for graph in self._trace.graphs]
        followers = [followers_of(own) for own in waits]
        unmet = {
            (rank, index): len(own) for rank, graph in enumerate(waits) for index, own in enumerate(graph)
        }
        # Partners share one list, under whose first entry they are counted as they start.
        meetings = {at: partners for partners in self._partners.values() for at in partners[:1]}
        started_of: dict[_At, int] = dict.fromkeys(meetings, 0)
        starting = [at for at, number in unmet.items() if not number]
        while starting:
            at = starting.pop()
            ended = [] if at in self._partners else [at]
            if partners := self._partners.get(at) or meetings.get(at):
                started_of[partners[0]] += 1
                if started_of[partners[0]] == len(partners):
                    ended += [each for each in partners if each in self._partners]
            for rank, index in ended:
                for follower in followers[rank][index]:
                    unmet[rank, follower] -= 1
                    if not unmet[rank, follower]:
                        starting.append((rank, follower))
        for at, partners in sorted(self._partners.items()):
            if not unmet[at] and started_of[partners[0]] < len(partners):
                late = next(each for each in partners if unmet[each])
                raise self._error(
                    at,
                    f"it waits for rank {late[0]}'s {self._op(late).place}, which can never start, since "
                    "ranks wait for each other in a circle; mend the order of their calls",
                )
