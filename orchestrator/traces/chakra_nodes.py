"""One rank's Chakra nodes as operations, in an order in which each comes after all that it depends on."""

from __future__ import annotations

import enum
import heapq
import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import US, parse_tflops
from fabriclab.model.trace import Op, OpKind, followers_of
from fabriclab.nodes.collectives import kinds
from fabriclab.orchestrator.traces.chakra_file import Node, read_nodes
from fabriclab.orchestrator.traces.chakra_groups import GroupName, ProcessGroups
from fabriclab.orchestrator.traces.reading import MAX_OPS, Reading, quoted

# By `comm_type`. The ninth is REDUCE_SCATTER_BLOCK, whose blocks are equal as they always are here.
_COLLECTIVES = (
    kinds.ALLREDUCE,
    kinds.REDUCE,
    kinds.ALLGATHER,
    kinds.GATHER,
    kinds.SCATTER,
    kinds.BROADCAST,
    kinds.ALLTOALL,
    kinds.REDUCE_SCATTER,
    kinds.REDUCE_SCATTER,
    kinds.BARRIER,
)
_READ = {"comm_type", "comm_size", "comm_src", "comm_dst", "comm_tag", "pg_name", "involved_dim", "is_cpu_op"}
# These say where PyTorch recorded a node, and nothing of how it runs.
_BOOKKEEPING = {"rf_id", "fw_parent", "seq_id", "scope", "tid", "fw_tid", "op_schema", "stream"}
# The id of PyTorch's record of a call, which only a capture has.
_PYTORCH_MARK = "rf_id"
_OF_COMPUTING = {"num_ops", "tensor_size"}
# Chakra's text converter names its nodes so.
_CONVERTED_LAYER = re.compile(r"COMP_NODE_.+_(FWD|BWD_IG|BWD_WG)")
_MAX_EDGES = 10 * MAX_OPS


class _Type(enum.IntEnum):
    METADATA = 1
    LOAD = 2
    STORE = 3
    COMPUTE = 4
    SEND = 5
    RECV = 6
    COLLECTIVE = 7


@dataclass
class RankGraph:
    """As yet, an operation's `communicator` is an index into `groups`, and its `message` is its tag."""

    path: Path
    ops: list[Op] = field(default_factory=list)
    # In the order of their first use.
    groups: list[GroupName] = field(default_factory=list)


class NodeReader:
    def __init__(self, reading: Reading, process_groups: ProcessGroups) -> None:
        self._reading = reading
        self._process_groups = process_groups
        self._nodes_read = 0
        self._edges_read = 0

    def read(self, path: Path) -> RankGraph:
        nodes = self._nodes_of(path)
        places = [f"node {node.id} ({quoted(node.name)})" for node in nodes]
        waits = self._waits_of(nodes, path)
        order = _in_order(waits)
        if len(order) < len(nodes):
            place = places[_on_a_cycle(waits, set(order))]
            raise ConfigError(
                f"{path}: {place}: it depends on itself; break that cycle in data_deps or ctrl_deps"
            )
        position = {index: turn for turn, index in enumerate(order)}
        graph = RankGraph(path)
        group_indexes: dict[GroupName, int] = {}
        for index in order:
            place = places[index]
            try:
                op = self._op_of(nodes[index], place, f"{path.name}, {place}", group_indexes)
            except ConfigError as error:
                raise ConfigError(f"{path}: {place}: {error}") from None
            graph.ops.append(replace(op, after=tuple(sorted(position[each] for each in waits[index]))))
        graph.groups = list(group_indexes)
        return graph

    def _nodes_of(self, path: Path) -> list[Node]:
        """In the order of their ids, which is that of the program."""
        nodes: dict[int, Node] = {}
        for node in read_nodes(path):
            if node.id in nodes:
                raise ConfigError(f"{path}: two nodes have the id {node.id}; give each its own")
            self._nodes_read += 1
            self._edges_read += len(node.data_edges) + len(node.control_edges)
            if self._nodes_read > MAX_OPS or self._edges_read > _MAX_EDGES:
                limits = f"{MAX_OPS:,} nodes or {_MAX_EDGES:,} edges"
                raise ConfigError(f"{path}: with it the ranks have over {limits}; trace fewer steps")
            nodes[node.id] = node
        if not nodes:
            raise ConfigError(f"{path}: has no node, so there is nothing to replay; write the trace again")
        return [nodes[id] for id in sorted(nodes)]

    def _waits_of(self, nodes: list[Node], path: Path) -> list[set[int]]:
        """As in ASTRA-sim, both kinds of edge order the nodes, except in a capture of PyTorch's.

        There a control edge names the call that a node was made inside, which does not end before it.
        """
        is_capture = any(_PYTORCH_MARK in node.attributes for node in nodes)
        tally = self._reading.tally
        index_of = {node.id: index for index, node in enumerate(nodes)}
        waits = []
        for node in nodes:
            where = f"{path.name}, node {node.id}"
            for id in node.control_edges:
                if id not in index_of:
                    tally("control edges to absent nodes, which are left out", where)
                elif is_capture and id not in node.data_edges:
                    tally("control edges of PyTorch, which name a node's caller and are not followed", where)
            for id in node.data_edges:
                if id not in index_of:
                    tally("data edges to absent nodes, which are left out", where)
            edges = node.data_edges if is_capture else node.data_edges + node.control_edges
            waits.append({index_of[id] for id in edges if id in index_of})
        return waits

    def _op_of(self, node: Node, place: str, where: str, group_indexes: dict[GroupName, int]) -> Op:
        tally = self._reading.tally
        for name in sorted(node.attributes.keys() - _READ - _BOOKKEEPING - _OF_COMPUTING):
            tally(f"nodes with the attribute {quoted(name)}, which is not read", where)
        nothing = Op(kind=OpKind.DELAY, place=place)
        if node.type == _Type.METADATA or "process_group:init" in node.name:
            self._process_groups.learn_from(node.inputs, where)
            return nothing
        match node.type:
            case _Type.COMPUTE:
                return self._computing(node, place, where)
            case _Type.LOAD | _Type.STORE:
                tally("loads and stores, which only take their recorded time", where)
                return replace(nothing, duration=self._reading.duration(node.microseconds * US))
            case _Type.COLLECTIVE:
                op = self._collective(node, place, where, group_indexes)
            case _Type.SEND | _Type.RECV:
                op = self._message(node, place, where)
            case _:
                tally(f"nodes of the unknown type {node.type}, which take no time", where)
                return nothing
        # PyTorch also records the host's call that launches a collective, and that has no size.
        return op or (self._computing(node, place, where) if _is_on_host(node) else nothing)

    def _computing(self, node: Node, place: str, where: str) -> Op:
        picoseconds = Fraction(node.microseconds * US)
        if not picoseconds and (operations := _number(node, "num_ops")):
            if self._tflops:
                picoseconds = operations / Fraction(self._tflops)
            else:
                remedy = self._reading.as_params(tflops=500)
                self._reading.tally(
                    f"nodes with num_ops and no duration, which are free without {remedy}", where
                )
        if _CONVERTED_LAYER.fullmatch(node.name) and not self._reading.given.has_param("compute_scale"):
            remedy = self._reading.as_params(compute_scale=0.001)
            what = f"layers of Chakra's text converter, whose cycles count as microseconds without {remedy}"
            self._reading.tally(what, where)
        kind = OpKind.HOST if _is_on_host(node) else OpKind.COMPUTE
        return Op(kind=kind, place=place, duration=self._reading.duration(picoseconds))

    @cached_property
    def _tflops(self) -> float | None:
        given = self._reading.given
        tflops = given.param("tflops", parse_tflops, None) if given.has_param("tflops") else given.xpu.tflops
        if tflops:
            self._reading.notes.append(f"nodes without a duration compute their num_ops at {tflops:g} TFLOPS")
        return tflops

    def _collective(
        self, node: Node, place: str, where: str, group_indexes: dict[GroupName, int]
    ) -> Op | None:
        number = _number(node, "comm_type")
        size = _number(node, "comm_size")
        if number is not None and not 0 <= number < len(_COLLECTIVES):
            self._reading.tally(f"collectives of the unknown comm_type {number}, which are left out", where)
            return None
        if number is None or (size is None and _COLLECTIVES[number].moves_data):
            self._reading.tally("collectives without comm_type or comm_size, which move nothing", where)
            return None
        return Op(
            kind=OpKind.COLLECTIVE,
            place=place,
            size=self._reading.size(size or 0),
            collective=_COLLECTIVES[number].name,
            communicator=group_indexes.setdefault(_group_of(node), len(group_indexes)),
        )

    def _message(self, node: Node, place: str, where: str) -> Op | None:
        written = _number(node, "comm_size")
        if written is None:
            self._reading.tally("sends and receives without comm_size, which move nothing", where)
            return None
        is_send = node.type == _Type.SEND
        key = "comm_dst" if is_send else "comm_src"
        peer = _number(node, key)
        if peer is None:
            raise ConfigError(f"{key}: is missing, so its peer is unknown; write the trace with it")
        size = self._reading.size(written)
        return Op(
            kind=OpKind.SEND if is_send else OpKind.RECV,
            place=place,
            size=size,
            buffer=size,
            peer=peer,
            message=_number(node, "comm_tag") or 0,
        )


def _is_on_host(node: Node) -> bool:
    return bool(_number(node, "is_cpu_op"))


def _number(node: Node, key: str) -> int | None:
    if key not in node.attributes:
        return None
    value = node.attributes[key]
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return round(value)
    raise ConfigError(f"{key}: expected a number, not {value!r:.40}; write it as int64_val")


def _group_of(node: Node) -> GroupName:
    name = node.attributes.get("pg_name")
    if name not in (None, ""):
        return str(name)
    involved = node.attributes.get("involved_dim")
    if "involved_dim" in node.attributes and not isinstance(involved, tuple):
        raise ConfigError(f"involved_dim: expected a list, not {involved!r:.40}; write it as bool_list")
    return involved if involved and not all(involved) else ()


def _in_order(waits: list[set[int]]) -> list[int]:
    """The lowest node that may come next always does. Those on or behind a cycle are left out."""
    followers = followers_of(waits)
    unmet = [len(own) for own in waits]
    ready = [index for index, number in enumerate(unmet) if not number]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for follower in followers[order[-1]]:
            unmet[follower] -= 1
            if not unmet[follower]:
                heapq.heappush(ready, follower)
    return order


def _on_a_cycle(waits: list[set[int]], ordered: set[int]) -> int:
    index = min(set(range(len(waits))) - ordered)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(waits[index] - ordered)
    return index
