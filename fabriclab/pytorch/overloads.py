"""ProcessGroup's methods also have short forms and keywords. These bring each to its long form."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C import _distributed_c10d as c10d

T = TypeVar("T")

# The timeout that the call being made has of its own.
call_timeout: ContextVar[timedelta | None] = ContextVar("call_timeout", default=None)


class _Form(NamedTuple):
    options: Any
    # For each leading argument, how many lists are around its tensors in the long form. 0 leaves it as it is.
    depths: tuple[int, ...]
    # What the short form has between those and `timeout`.
    short: tuple[str, ...] = ()


_FORMS = {
    "broadcast": _Form(c10d.BroadcastOptions, (1,), ("root",)),
    "allreduce": _Form(c10d.AllreduceOptions, (1,), ("op",)),
    "allreduce_coalesced": _Form(c10d.AllreduceCoalescedOptions, (1,)),
    "reduce": _Form(c10d.ReduceOptions, (1,), ("root", "op")),
    "allgather": _Form(c10d.AllgatherOptions, (2, 1)),
    "all_gather_single": _Form(c10d.AllgatherOptions, (0, 0)),
    "_allgather_base": _Form(c10d.AllgatherOptions, (0, 0)),
    "gather": _Form(c10d.GatherOptions, (2, 1), ("root",)),
    "scatter": _Form(c10d.ScatterOptions, (1, 2), ("root",)),
    "reduce_scatter": _Form(c10d.ReduceScatterOptions, (1, 2), ("op",)),
    "reduce_scatter_single": _Form(c10d.ReduceScatterOptions, (0, 0)),
    "_reduce_scatter_base": _Form(c10d.ReduceScatterOptions, (0, 0)),
    "alltoall": _Form(c10d.AllToAllOptions, (1, 1)),
    "all_to_all_single": _Form(c10d.AllToAllOptions, (0, 0, 0, 0)),
    "alltoall_base": _Form(c10d.AllToAllOptions, (0, 0, 0, 0)),
    "barrier": _Form(c10d.BarrierOptions, ()),
}
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_KEYWORDS = {"tensors": "given", "dstRank": "peer", "srcRank": "peer"}


def with_overloads(kind: type[T]) -> type[T]:
    for name, form in _FORMS.items():
        setattr(kind, name, _in_long_form(getattr(kind, name), form))
    for name in ("send", "recv", "recv_anysource"):
        setattr(kind, name, _with_our_keywords(getattr(kind, name)))
    return kind


def _in_long_form(method: Callable[..., Any], form: _Form) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Any, *arguments: Any, opts: Any = None, **keywords: Any) -> Any:
        settings = {name: keywords.pop(name) for name in (*form.short, "timeout") if name in keywords}
        # The keywords' names vary, but outputs always come before inputs, and tensors before split sizes.
        in_order = sorted(keywords, key=lambda name: ("split" in name, not name.startswith("output")))
        given = [*arguments, *(keywords[name] for name in in_order)]
        count = len(form.depths)
        rest = given[count:]
        if len(given) < count or len(arguments) + len(keywords) > max(count, len(arguments)):
            raise TypeError(f"{method.__name__}() cannot take these arguments; see ProcessGroup's signatures")
        if rest and (rest[0] is None or hasattr(rest[0], "timeout")):
            opts = rest[0]
        else:
            settings |= dict(zip((*form.short, "timeout"), rest, strict=False))
        if opts is None:
            opts = form.options()
            for name, value in settings.items():
                if value is not None:
                    setattr(opts, _FIELDS[name], value)
        # Options that give no timeout have a negative one.
        token = call_timeout.set(opts.timeout if opts.timeout > timedelta(0) else None)
        try:
            return method(group, *map(_nested, given, form.depths), opts)
        finally:
            call_timeout.reset(token)

    return call


def _nested(given: Any, depth: int) -> Any:
    if depth and isinstance(given, torch.Tensor):
        given = [given]
    if depth == 2 and given and isinstance(given[0], torch.Tensor):
        given = [given]
    return given


def _with_our_keywords(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return method(*arguments, **{_KEYWORDS.get(name, name): value for name, value in keywords.items()})

    return call
