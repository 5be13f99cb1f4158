"""The process group. PyTorch fixes its methods' names, and has renamed some, which are here under both."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from fabriclab.nodes.script.messages import POINT_TO_POINT, Abort
from fabriclab.pytorch import tensors
from fabriclab.pytorch.blank import payloads
from fabriclab.pytorch.clocks.host import in_ps
from fabriclab.pytorch.clocks.monitored_barrier import MonitoredBarrier
from fabriclab.pytorch.overloads import call_timeout, with_overloads
from fabriclab.pytorch.streams.scheduler import Outgoing, Parts, scheduler
from fabriclab.pytorch.tensors import bytes_of, fill, layout_of, require_sizes
from fabriclab.pytorch.timeline import Task
from fabriclab.pytorch.work import AllOf, CallFailed, Work, untraced
from fabriclab.pytorch.xpu_connection import XpuConnection

BACKEND = "fabriclab"
# In these calls the ranks' inputs may differ, or be missing, so each receiver checks what arrives.
_CHECKED_ON_ARRIVAL = "send", "recv", "scatter", "alltoall"

Tensors = Sequence[Any]
Deliver = Callable[[list[bytes]], None]


def _only(given: Tensors) -> Any:
    """The one tensor of a list. A group's methods may also be given that tensor bare."""
    if isinstance(given, torch.Tensor):
        return given
    if len(given) != 1:
        raise NotImplementedError(f"fabriclab takes one tensor for each rank and call, not {len(given)}")
    return given[0]


def _into(outputs: Tensors, dtype: Any = None) -> Deliver:
    """Fills `outputs` with what has arrived. On a rank that is not the root, nothing may have."""
    # A side stream may go on, and give its tensors other data, before anything arrives.
    outputs = [tensor.detach() for tensor in outputs]
    return lambda parts: fill(outputs, parts[0], dtype) if parts else None


def _into_the_front(output: Any) -> Deliver:
    """As `_into`, but what arrives may be shorter than the output, whose other elements are then kept."""
    output = output.detach()

    def deliver(parts: list[bytes]) -> None:
        data = parts[0]
        if len(data) < output.nbytes:
            _note_a_short_message_once()
            data += bytes_of([output])[len(data) :]
        fill([output], data)

    return deliver


@functools.cache
def _note_a_short_message_once() -> None:
    sys.stderr.write(
        "note: a message has filled only the front of a recv's tensor; gloo allows that, and NCCL does not\n"
    )


def _common_type(name: str, inputs: Tensors, outputs: Tensors) -> Any:
    given = [*inputs, *outputs]
    for tensor in given:
        if tensor.dtype != given[0].dtype:
            raise TypeError(f"{name} takes tensors of one type, not {given[0].dtype} and {tensor.dtype}")
    return given[0].dtype if given else torch.uint8


@untraced
@with_overloads
class FabricGroup(dist.ProcessGroup):
    supports_coalescing = False
    supports_splitting = False
    _device_types = (torch.device("cpu"),)

    def __init__(self, xpu: XpuConnection, options: Any, ranks: tuple[int, ...], key: str) -> None:
        """`ranks` are those of the job. Calls meet only under the same `key`."""
        super().__init__(options.group_rank, options.group_size)
        self._xpu = xpu
        self._store = options.store
        self._name = options.group_id
        self._description = ""
        self._ranks = ranks
        self._key = key
        self._unended: list[Work] = []
        self._collectives = 0
        self._monitored_barrier = MonitoredBarrier(self)
        self.options = SimpleNamespace(
            backend=BACKEND,
            group_name=options.group_id,
            global_ranks_in_group=list(options.global_ranks_in_group),
            _timeout=options.timeout,
        )

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    _set_default_timeout = set_timeout

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timeout, wait_all_ranks)

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _get_backend(self, device: Any) -> FabricGroup:
        return self

    def shutdown(self) -> None:
        if self._xpu.is_ours:
            scheduler().close_group(self._key, CallFailed("the call's group was destroyed before it ended"))

    def abort(self) -> None:
        if self._xpu.is_ours:
            self._xpu.regroup(Abort(self._key))
        self.shutdown()

    def _start(
        self,
        name: str,
        parts: Sequence[Tensors],
        outputs: Tensors,
        deliver: Deliver,
        dtype: Any = None,
        *,
        detail: str = "",
        is_mixed: bool = False,
        factor: Any = None,
        **call: Any,
    ) -> Work:
        """Each of `parts` is sent as one. They are read now, or else when what still writes them has ended.

        They travel as `dtype` if that is given. `is_mixed` lets their types differ, and they go as bytes.
        A `factor` multiplies them as they are read.
        """
        self._xpu.catch_up()
        call["timeout_ps"] = in_ps(call_timeout.get() or self.options._timeout) or None
        inputs = [tensor for part in parts for tensor in part]
        own_type = torch.uint8 if is_mixed else _common_type(name, inputs, outputs)
        wire_type = dtype or own_type
        if name not in _CHECKED_ON_ARRIVAL and not tensors.is_native(own_type):
            wire_type = dtype or torch.uint8
            detail = f"{detail} of {tensors.name_of(own_type)}".strip()
        call |= {"dtype": tensors.name_of(wire_type), "detail": detail, "ranks": self._ranks}
        if self._xpu.launch.is_blank:
            is_root = call.get("peer") == self.rank()
            deliver = payloads.delivering(deliver, name, inputs, outputs, is_root=is_root)

        def read(parts: Parts) -> dict[str, Any]:
            if self._xpu.launch.is_blank:
                return {"parts": payloads.parts_to_send(name, parts, dtype, self.size())}
            if factor is not None:
                parts = [[tensor.detach() * factor for tensor in part] for part in parts]
            return {"parts": [bytes_of(part, dtype) for part in parts]}

        outgoing = Outgoing(parts, read, self._writers_of(inputs))
        work = Work(self._xpu, list(outputs), deliver, outgoing, name=name, group=self._key, **call)
        if name not in POINT_TO_POINT:
            self._unended.append(work)
            self._collectives += 1
        return work

    def _writers_of(self, inputs: Tensors) -> list[Task]:
        self._unended = [work for work in self._unended if not work.has_ended]
        return [
            work.end
            for work in self._unended
            if any(tensors.overlap(output, tensor) for output in work.outputs for tensor in inputs)
        ]

    def _reduce(self, name: str, inputs: Tensors, outputs: Tensors, opts: Any, **call: Any) -> Work:
        op = tensors.op_name(opts)
        if op == "PREMUL_SUM":
            op, call["factor"] = "SUM", tensors.factor_of(opts)
        dtype, op = tensors.reducible(inputs[0].dtype, op)
        return self._start(name, [inputs], outputs, _into(outputs, dtype), dtype, op=op, **call)

    def allreduce(self, given: Tensors, opts: Any = None) -> Work:
        tensor = _only(given)
        op = tensors.op_name(opts)
        if op in tensors.BITWISE:
            return self._bitwise(tensor, op, "allgather")
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op)
        return self._reduce("allreduce", [tensor], [tensor], opts)

    def _bitwise(self, tensor: Any, op: str, name: str, **call: Any) -> Work:
        """The fabric has no such ops, so the ranks apply them."""
        if tensor.is_floating_point():
            raise NotImplementedError(f"ReduceOp.{op} is for integers, not {tensor.dtype}")

        def deliver(parts: list[bytes]) -> None:
            for data in parts:
                tensors.write(tensor, tensors.folded(data, tensor, op, self.size()))

        return self._start(name, [[tensor]], [tensor], deliver, detail=f"for {op}", **call)

    def _allreduce_sparse(self, tensor: Any, op: str) -> Work:
        dense = tensor.to_dense()
        dtype, op = tensors.reducible(dense.dtype, op)

        def deliver(parts: list[bytes]) -> None:
            fill([dense], parts[0], dtype)
            with torch.no_grad():
                tensor.copy_(dense.to_sparse(tensor.sparse_dim()))

        return self._start("allreduce", [[dense]], [tensor], deliver, dtype, op=op, detail="made sparse")

    def allreduce_coalesced(self, given: Tensors, opts: Any = None) -> Work | AllOf:
        if len({each.dtype for each in given}) == 1 and tensors.op_name(opts) not in tensors.BITWISE:
            return self._reduce("allreduce", given, given, opts, detail=f"in parts of {layout_of(given)}")
        return AllOf([self.allreduce([each], opts) for each in given])

    def reduce(self, given: Tensors, opts: Any) -> Work:
        op = tensors.op_name(opts)
        if op in tensors.BITWISE:
            return self._bitwise(_only(given), op, "gather", peer=opts.rootRank)
        return self._reduce("reduce", [_only(given)], given, opts, peer=opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        parts = self._one_for_each_rank(_only(inputs), "reduce_scatter")
        output = _only(outputs)
        require_sizes([output], parts[self.rank()].numel(), "reduce_scatter")
        if len({each.numel() for each in parts}) == 1:
            return self._reduce("reduce_scatter", parts, outputs, opts)
        dtype, op = tensors.reducible(output.dtype, tensors.op_name(opts))
        # The fabric scatters only equal parts, so it reduces the whole, and each rank takes its own part.
        start = sum(part.numel() for part in parts[: self.rank()]) * dtype.itemsize
        end = start + output.numel() * dtype.itemsize

        def deliver(whole: list[bytes]) -> None:
            fill([output], whole[0][start:end], dtype)

        detail = f"scattered as {layout_of(parts)}"
        return self._start("allreduce", [parts], outputs, deliver, dtype, op=op, detail=detail)

    def reduce_scatter_single(self, output: Any, given: Any, opts: Any = None) -> Work:
        if given.numel() != output.numel() * self.size():
            raise ValueError(
                f"reduce_scatter takes {self.size()} x {output.numel()} elements, not {given.numel()}"
            )
        return self._reduce("reduce_scatter", [given], [output], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> AllOf:
        return AllOf([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)])

    def broadcast(self, given: Tensors, opts: Any = None) -> Work:
        given = [_only(given)]
        return self._start("broadcast", [given], given, _into(given), peer=opts.rootRank)

    def allgather(self, outputs: Sequence[Tensors], given: Tensors, opts: Any = None) -> Work:
        parts = self._one_for_each_rank(_only(outputs), "all_gather")
        if len({each.numel() for each in parts}) > 1:
            return self.alltoall(parts, [_only(given)] * self.size())
        require_sizes(parts, _only(given).numel(), "all_gather")
        return self._start("allgather", [[_only(given)]], parts, _into(parts))

    def allgather_coalesced(self, outputs: Sequence[Tensors], given: Tensors, opts: Any = None) -> Work:
        layout = layout_of(given)
        for of_rank in self._one_for_each_rank(outputs, "all_gather_coalesced"):
            if layout_of(of_rank) != layout:
                raise CallFailed(
                    f"CollectiveMismatch: all_gather_coalesced gives {layout}, "
                    f"and its output takes {layout_of(of_rank)}"
                )
        flat = [tensor for of_rank in outputs for tensor in of_rank]
        is_mixed = len({each.dtype for each in given}) > 1
        detail = f"in parts of {layout}"
        return self._start("allgather", [given], flat, _into(flat), detail=detail, is_mixed=is_mixed)

    def all_gather_single(self, output: Any, given: Any, opts: Any = None) -> Work:
        require_sizes([output], given.numel() * self.size(), "all_gather")
        return self._start("allgather", [[given]], [output], _into([output]))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> AllOf:
        return AllOf([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)])

    def gather(self, outputs: Sequence[Tensors], given: Tensors, opts: Any) -> Work:
        parts = self._one_for_each_rank(_only(outputs), "gather") if self.rank() == opts.rootRank else []
        require_sizes(parts, _only(given).numel(), "gather")
        return self._start("gather", [[_only(given)]], parts, _into(parts), peer=opts.rootRank)

    def gather_single(self, output: Any, given: Any, opts: Any) -> Work:
        parts = [output] if self.rank() == opts.rootRank else []
        require_sizes(parts, given.numel() * self.size(), "gather")
        return self._start("gather", [[given]], parts, _into(parts), peer=opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        parts = [self._one_for_each_rank(_only(inputs), "scatter")] if self.rank() == opts.rootRank else []
        if parts and len({each.numel() for each in parts[0]}) > 1:
            raise ValueError("scatter takes tensors of one size")
        output = _only(outputs)
        return self._start(
            "scatter", parts, [output], _into([output]), peer=opts.rootRank, expected=[output.nbytes]
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def deliver(parts: list[bytes]) -> None:
            for output, data in zip(outputs, parts, strict=True):
                fill([output], data)

        expected = [each.nbytes for each in self._one_for_each_rank(outputs, "all_to_all")]
        parts = [[each] for each in self._one_for_each_rank(inputs, "all_to_all")]
        return self._start("alltoall", parts, outputs, deliver, expected=expected)

    def all_to_all_single(
        self, output: Any, given: Any, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> Work:
        work = self.alltoall(self._split(output, output_splits), self._split(given, input_splits))
        work.outputs = [output]
        return work

    def _split(self, tensor: Any, rows: list[int]) -> Tensors:
        if not rows and len(tensor) % self.size():
            raise ValueError(
                f"{len(tensor)} rows do not make {self.size()} equal parts; give the split sizes"
            )
        parts: Tensors = tensor.detach().split(list(rows) or [len(tensor) // self.size()] * self.size())
        return parts

    def _one_for_each_rank(self, parts: Tensors, name: str) -> Tensors:
        if len(parts) != self.size():
            raise ValueError(f"{name} takes a list of {self.size()}, one for each rank, not of {len(parts)}")
        return parts

    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", [], [], _into([]))

    def send(self, given: Tensors, peer: int, tag: int = 0) -> Work:
        return self._start("send", [[_only(given)]], given, _into([]), peer=peer, tag=tag)

    def recv(self, given: Tensors, peer: int | None, tag: int = 0) -> Work:
        output = _only(given)
        return self._start(
            "recv",
            [],
            [output],
            _into_the_front(output),
            peer=peer,
            tag=tag,
            expected=[output.nbytes],
            # Gloo allows that, and NCCL does not.
            may_be_shorter=not self._xpu.launch.gpus,
        )

    def recv_anysource(self, given: Tensors, tag: int = 0) -> Work:
        return self.recv(given, None, tag)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
