"""The ranks of a Chakra trace together: their groups, their messages, and what they share."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError, name_ranks
from fabriclab.core.parsing import option
from fabriclab.model.trace import Communicator, Op, OpKind, Trace
from fabriclab.nodes.collectives.kinds import ALLTOALL, COLLECTIVES
from fabriclab.orchestrator.traces.chakra_groups import GroupName, ProcessGroups, label_of
from fabriclab.orchestrator.traces.chakra_nodes import NodeReader, RankGraph
from fabriclab.orchestrator.traces.finding import RankFiles
from fabriclab.orchestrator.traces.groups import groups_along
from fabriclab.orchestrator.traces.reading import Format, Reading
from fabriclab.orchestrator.traces.soundness import calls_by_communicator

_FEW_FILES = 16
_MESSAGES = (OpKind.SEND, OpKind.RECV)
_Graphs = tuple[list[list[Op]], list[Communicator]]


def read_chakra(files: RankFiles, group_map: Path | None, reading: Reading) -> Trace:
    reading.read_scales()
    if len(files.by_rank) > _FEW_FILES and not reading.given.has_option("ranks"):
        # Many files are slow to read, so a fabric that is too small for them is refused first.
        reading.ranks_for(len(files.by_rank), files.shown, can_scale=False)
    process_groups = ProcessGroups(reading)
    if group_map := group_map or _map_beside(files, reading):
        process_groups.read_map(group_map)
    reader = NodeReader(reading, process_groups)
    by_rank = {rank: reader.read(path) for rank, path in files.by_rank.items()}
    if len(by_rank) == 1 or _are_alike_and_on_all_ranks(list(by_rank.values())):
        ranks, (graphs, comms) = _from_one_rank(files, by_rank, process_groups, reading)
    else:
        ranks = reading.ranks_for(len(by_rank), files.shown, can_scale=False)
        graphs, comms = _from_every_rank(list(by_rank.values()), process_groups)
    paths = list(files.by_rank.values())
    graphs = [_with_buffers(graph, path, comms, reading) for graph, path in zip(graphs, paths, strict=False)]
    _even_out_alltoalls(graphs, comms, reading)
    if any(COLLECTIVES[op.collective].is_rooted for graph in graphs for op in graph if op.collective):
        reading.notes.append("a root is not recorded, and is taken to be its group's first rank")
    return reading.finish(files.name, Format.CHAKRA, ranks=ranks, graphs=graphs, comms=comms)


def _map_beside(files: RankFiles, reading: Reading) -> Path | None:
    path = files.folder / f"{files.prefix}.groups.json"
    if not path.is_file():
        return None
    reading.notes.append(f"the groups are those of {path.name}")
    return path


def _shape_of(graph: RankGraph) -> list[Op]:
    """The graph without the ids and names, which may differ between ranks that do the same."""
    return [replace(op, place="") for op in graph.ops]


def _are_alike(graphs: list[RankGraph]) -> bool:
    shape = _shape_of(graphs[0])
    return not any(op.kind in _MESSAGES for op in shape) and all(_shape_of(each) == shape for each in graphs)


def _are_alike_and_on_all_ranks(graphs: list[RankGraph]) -> bool:
    return all(name == () for graph in graphs for name in graph.groups) and _are_alike(graphs)


# One rank's graph for all.


def _from_one_rank(
    files: RankFiles, by_rank: dict[int, RankGraph], process_groups: ProcessGroups, reading: Reading
) -> tuple[int, _Graphs]:
    rank, graph = next(iter(by_rank.items()))
    if messages := [op for op in graph.ops if op.kind in _MESSAGES]:
        peers = name_ranks(op.peer for op in messages[:1000])
        raise ConfigError(
            f"{graph.path}: {messages[0].place}: it exchanges messages with {peers}, and no file beside it "
            "says what they do; bring the files of all ranks"
        )
    written = max(len(by_rank), process_groups.least_ranks)
    ranks = reading.given.ranks
    if written > 1:
        can_scale = all(name == () for name in graph.groups)
        ranks = reading.ranks_for(written, files.shown, can_scale=can_scale)
    if len(by_rank) == 1:
        reading.changes.append(f"rank {rank}'s file on every rank")
    comms = []
    for index, name in enumerate(graph.groups):
        with option(_first_use(graph, index)):
            members = process_groups.members_of(name, rank=rank % ranks, ranks=ranks)
            comms.append(Communicator(label_of(name), _groups_like(members, name, ranks)))
    return ranks, ([graph.ops], comms)


def _groups_like(members: list[int], name: GroupName, ranks: int) -> list[list[int]]:
    """The other ranks are taken to be in groups of the same size and stride."""
    stride = abs(members[1] - members[0]) if len(members) > 1 else 1
    blocks, rest = divmod(ranks, stride * len(members))
    groups = [] if rest else groups_along([stride, len(members), blocks], [1])
    if sorted(members) not in groups:
        raise ConfigError(
            f"pg_name: {label_of(name)} is not evenly spaced among {ranks} ranks, so the groups of the "
            "others do not follow from it; bring the files of all ranks"
        )
    return groups


def _first_use(graph: RankGraph, group: int) -> str:
    uses = (op for op in graph.ops if op.kind is OpKind.COLLECTIVE and op.communicator == group)
    return f"{graph.path}: {next(uses).place}"


# A graph for each rank.


def _from_every_rank(graphs: list[RankGraph], process_groups: ProcessGroups) -> _Graphs:
    comms: list[Communicator] = []
    indexes: dict[tuple[GroupName, int], int] = {}
    # By rank, the communicator of each of its groups.
    comms_of: list[list[int]] = []
    for rank, graph in enumerate(graphs):
        comms_of.append([])
        for index, name in enumerate(graph.groups):
            with option(_first_use(graph, index)):
                members = process_groups.members_of(name, rank=rank, ranks=len(graphs))
            # One `involved_dim` means several groups, which their first ranks tell apart.
            comms_of[rank].append(indexes.setdefault((name, members[0]), len(comms)))
            if len(indexes) > len(comms):
                comms.append(Communicator(label_of(name), [members]))
    if _are_alike(graphs) and (merged := _side_by_side(comms_of, comms)):
        return [graphs[0].ops], merged
    numbers = _MessageNumbers()
    joined = [
        [numbers.joined(op, rank, comms_of[rank]) for op in graph.ops] for rank, graph in enumerate(graphs)
    ]
    return joined, comms


def _side_by_side(comms_of: list[list[int]], comms: list[Communicator]) -> list[Communicator] | None:
    """Ranks that do the same, each in groups of its own, can share a graph, which costs far less at flow."""
    merged = []
    for by_rank in zip(*comms_of, strict=True):
        own = [comms[index] for index in dict.fromkeys(by_rank)]
        groups = [each.groups[0] for each in own]
        members = sorted(itertools.chain.from_iterable(groups))
        if members != list(range(len(comms_of))) or len({each.size for each in own}) > 1:
            return None
        merged.append(Communicator(own[0].name, groups))
    return merged


class _MessageNumbers:
    """The nth send from one rank to another with a tag is for the nth such receive."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[OpKind, int, int, int]] = Counter()
        self._numbers: dict[tuple[int, int, int, int], int] = {}

    def joined(self, op: Op, rank: int, comms: list[int]) -> Op:
        """The operation with the numbers that all ranks share."""
        if op.kind is OpKind.COLLECTIVE:
            return replace(op, communicator=comms[op.communicator])
        if op.kind not in _MESSAGES:
            return op
        sender, receiver = (rank, op.peer) if op.kind is OpKind.SEND else (op.peer, rank)
        self._seen[op.kind, sender, receiver, op.message] += 1
        key = (sender, receiver, op.message, self._seen[op.kind, sender, receiver, op.message])
        return replace(op, message=self._numbers.setdefault(key, len(self._numbers)))


# Sizes.


def _with_buffers(graph: list[Op], path: Path, comms: list[Communicator], reading: Reading) -> list[Op]:
    def buffer_of(op: Op) -> int:
        return reading.buffer(
            COLLECTIVES[op.collective],
            op.size,
            ranks=comms[op.communicator].size,
            format=Format.CHAKRA,
            place=f"{path.name}, {op.place}",
        )

    return [replace(op, buffer=buffer_of(op)) if op.kind is OpKind.COLLECTIVE else op for op in graph]


def _even_out_alltoalls(graphs: list[list[Op]], comms: list[Communicator], reading: Reading) -> None:
    """Each rank records only its total, so where those differ, who sent how much to whom is unknown."""
    for communicator, by_rank in calls_by_communicator(graphs).items():
        ranks = comms[communicator].size
        for indexes in zip(*by_rank.values(), strict=False):
            call = {rank: graphs[rank][index] for rank, index in zip(by_rank, indexes, strict=True)}
            buffers = [op.buffer for op in call.values() if op.collective == ALLTOALL.name]
            if len(buffers) < ranks or len(set(buffers)) == 1:
                continue
            rank, first = next(iter(call.items()))
            what = "alltoalls whose ranks differ in size, which run evenly at the mean"
            reading.tally(what, f"rank {rank}'s {first.place}")
            mean = max(1, round(statistics.fmean(buffers) / ranks)) * ranks
            for (rank, op), index in zip(call.items(), indexes, strict=True):
                graphs[rank][index] = replace(op, buffer=mean)
