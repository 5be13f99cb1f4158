"""A group of ranks, and the collective calls that they make on it."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from fabriclab.core.errors import CollectiveMismatch, ConfigError
from fabriclab.core.rng import stable_hash
from fabriclab.model.management import Regrouped
from fabriclab.nodes.collectives import halving_doubling
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    COMBINE,
    DISPATCH,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
)
from fabriclab.nodes.collectives.moe import Dispatched
from fabriclab.nodes.program import arguments
from fabriclab.nodes.program.algorithms import Algorithm, algorithm_for, run_reducing
from fabriclab.nodes.program.arguments import own_copy, rank_in
from fabriclab.nodes.program.group_window import GroupWindow
from fabriclab.nodes.program.messaging import Messaging
from fabriclab.nodes.program.window import Window
from fabriclab.numerics import fp8
from fabriclab.numerics.arithmetic import parse_op
from fabriclab.numerics.dtypes import FLOATS, Array, as_array, name_of, parse_dtype

# The name of a built-in algorithm, a .py or .xml file, or None to choose by size and fabric.
Algo = str | os.PathLike[str] | None


def key_after(shrink: Regrouped) -> int:
    """The key of the group that a shrink makes. It is new, so no message from before can match."""
    return stable_hash(shrink.lineage, "shrink", shrink.number)


class Group(Messaging):
    """Every member must make the same collective calls in the same order. They return new arrays."""

    def _start_afresh(self, key: int, *, in_collective: bool) -> None:
        super()._start_afresh(key, in_collective=in_collective)
        self._user_algorithms: dict[str, Algorithm] = {}

    async def allreduce(self, x: Any, op: str = "sum", algo: Algo = None) -> Array:
        """Every rank's `x` combined element by element. All ranks get the same bits."""
        result: Array = await self._reducing(ALLREDUCE, own_copy(x), algo, op=parse_op(op))
        return result

    async def reduce(self, x: Any, root: int = 0, op: str = "sum", algo: Algo = None) -> Array | None:
        """The same on `root` alone, and None elsewhere."""
        root = rank_in(self.size, root)
        op = parse_op(op)
        result: Array | None = await self._reducing(REDUCE, own_copy(x), algo, root=root, op=op)
        return result

    async def reduce_scatter(self, x: Any, op: str = "sum", algo: Algo = None) -> Array:
        """`x` has the shape (size, ...), and rank r gets the reduction of `x[r]`."""
        x = arguments.one_part_each(x, self.size, "reduce_scatter")
        result: Array = await self._reducing(REDUCE_SCATTER, x, algo, op=parse_op(op))
        return result

    async def broadcast(self, x: Any, root: int = 0, algo: Algo = None) -> Array:
        """The root's `x`. Every rank passes an array of the same shape and dtype."""
        x = own_copy(x)
        root = rank_in(self.size, root)
        details = f"{_count(x)}, root={root}"
        result: Array = await self._run(BROADCAST, (x, root), details=details, algo=algo, size=x.nbytes)
        return result

    async def gather(self, x: Any, root: int = 0, algo: Algo = None) -> Array | None:
        """On `root`, every rank's `x` in the shape (size, *x.shape); None elsewhere."""
        x = own_copy(x)
        root = rank_in(self.size, root)
        details = f"{_count(x)}, root={root}"
        size = x.nbytes * self.size
        result: Array | None = await self._run(GATHER, (x, root), details=details, algo=algo, size=size)
        return result

    async def scatter(self, x: Any = None, root: int = 0, algo: Algo = None) -> Array:
        """Rank r gets `x[r]` of the root's `x`, of the shape (size, ...). What the others pass is ignored."""
        root = rank_in(self.size, root)
        parts = arguments.one_part_each(x, self.size, "scatter") if self.rank == root else None
        size = 0 if parts is None else parts.nbytes
        result: Array = await self._run(SCATTER, (parts, root), details=f"root={root}", algo=algo, size=size)
        return result

    async def allgather(self, x: Any, algo: Algo = None) -> Array:
        """Every rank's `x`, in the shape (size, *x.shape)."""
        x = own_copy(x)
        size = x.nbytes * self.size
        result: Array = await self._run(ALLGATHER, (x,), details=_count(x), algo=algo, size=size)
        return result

    async def alltoall(self, xs: Sequence[Any] | Array, algo: Algo = None) -> list[Array]:
        """`xs[r]` goes to rank r, and the result has what each sent here. Lengths may differ, or be 0."""
        if not hasattr(xs, "__len__") or len(xs) != self.size:
            raise ConfigError(f"alltoall takes a list of {self.size} arrays, one for each rank")
        parts = [own_copy(x) for x in xs]
        # Taken before the call, since an algorithm may overwrite its parts.
        dtypes = _dtypes_of(parts)
        size = sum(part.nbytes for part in parts)
        ys: list[Array] = await self._run(ALLTOALL, (parts,), details="", algo=algo, size=size)
        # A user's algorithm may return anything.
        if isinstance(ys, list | tuple):
            dtypes |= _dtypes_of(ys)
        if len(dtypes) > 1:
            raise CollectiveMismatch(f"the parts of an alltoall differ in dtype: {', '.join(sorted(dtypes))}")
        return ys

    async def barrier(self, algo: Algo = None) -> None:
        """Returns once every rank has called it."""
        await self._run(BARRIER, (), details="", algo=algo, size=0)

    async def dispatch(
        self, tokens: Any, experts: Any, num_experts: int, algo: Algo = None, compress: str | None = None
    ) -> Dispatched:
        """Sends each of `tokens` (n, hidden) to its `experts` (n, k), where -1 is none.

        Expert e lives on rank `e * size // num_experts`. `compress="fp8"` shrinks the tokens on the wire.
        """
        tokens, experts, num_experts = arguments.routed_tokens(tokens, experts, num_experts)
        hidden = tokens.shape[1]
        top_k = experts.shape[1]
        details = f"hidden {hidden} x {name_of(tokens.dtype)}, top {top_k} of {num_experts}"
        # Only a call that compresses passes the keyword, so a user's algorithm need not take it.
        options = {}
        if fp8.wants_fp8(compress, tokens.dtype):
            options["compress"] = "fp8"
            details += ", fp8"
        call_number = self._calls
        got: Dispatched = await self._run(
            DISPATCH,
            (tokens, experts, num_experts),
            details=details,
            algo=algo,
            size=tokens.nbytes,
            **options,
        )
        # A user's algorithm may return a class of its own.
        if isinstance(got, Dispatched):
            got = dataclasses.replace(got, _call=call_number, _members=self._members)
        return got

    async def combine(self, outputs: Any, got: Dispatched, weights: Any, algo: Algo = None) -> Array:
        """Returns `outputs`, a row for each of `got.tokens`, as each token's sum with `weights` (n, k)."""
        outputs, weights = arguments.weighted_outputs(outputs, got, weights, self._members)
        dtype = outputs.dtype
        # The engines add only the usual floats, so other types travel as one of those.
        if dtype.kind in "biu":
            dtype = np.result_type(dtype, weights.dtype)
            outputs = outputs.astype(np.float64)
        elif name_of(dtype) not in FLOATS:
            dtype = np.dtype(np.float32)
            outputs = outputs.astype(dtype)
        details = f"hidden {outputs.shape[1]} x {name_of(outputs.dtype)}"
        if isinstance(got, Dispatched):
            details += f", after call {got._call}"
        given = (outputs, got, weights.astype(np.float64))
        y: Array = await self._run(COMBINE, given, details=details, algo=algo, size=outputs.nbytes)
        return y if dtype == outputs.dtype else np.asarray(y).astype(dtype, copy=False)

    async def split(self, color: int | str | None, key: int = 0) -> Group | None:
        """Collective. A group of the ranks that gave the same `color`, ordered by `key` and then by rank.

        A rank that gives None is in none of them, and gets None.
        """
        try:
            label = _label_of(color)
            # The hash loses a bit so that it fits a signed integer.
            color_hash = stable_hash(repr(label)) >> 1
            has_color = label is not None
            own_color = [has_color, color_hash]
            choice = np.array([*own_color, operator.index(key)], np.int64)
        except (TypeError, OverflowError):
            raise ConfigError(
                "split takes an integer, a string or None as color, and an integer as key"
            ) from None

        async def body(scope: Group) -> Group | None:
            choices = (await halving_doubling.allgather(scope, choice, state=None)).tolist()
            if color is None:
                return None
            alike = [
                (its_key, rank)
                for rank, (*its_color, its_key) in enumerate(choices)
                if its_color == own_color
            ]
            members = tuple(self._members[rank] for _, rank in sorted(alike))
            return Group(self._services, self._modules, stable_hash(scope._key, repr(label)), members)

        return await self._collective("split()", body)

    async def shrink(self, replace: bool = False) -> Group:
        """Collective among the survivors. A group of them, in their old order.

        With `replace`, a spare takes each dead rank's place, and starts `main` with that group as its `xpu`.
        """
        services = self._services
        shrinks = services.shrinks
        if self._in_collective or (replace and self._lineage != services.partition_key):
            raise ConfigError("shrink is for programs, and only the group of all ranks can take in spares")
        # A spare's `main` may begin with the `shrink` that the survivors are just returning from. On a group
        # that a shrink has only just made, and that has lost nobody, the call therefore does nothing.
        is_new = not self._calls and shrinks.is_latest(self._lineage, self._members)
        lost = services.waits.blames.union(services.waits.dead)
        if is_new and lost.isdisjoint(self._members):
            return self
        name = (self._lineage, shrinks.count(self._lineage))
        with services.races.meeting(name, size=None) if services.races else contextlib.nullcontext():
            answer = await shrinks.shrink(
                self._lineage, self._members, replace=bool(replace), steps=services.steps.count
            )
        if len(answer.members) != self.size:
            return Group(services, self._modules, key_after(answer), answer.members, lineage=self._lineage)
        self._become(key_after(answer), answer.members)
        return self

    async def window(self, array: Array) -> Window:
        """Collective. Opens this very array to the group. Ranks may differ in its length, not its dtype."""
        array = arguments.exposable(array)
        window = Window(self, f"window {self._calls}", array)
        await self._collective(f"window({name_of(array.dtype)})", window._open)
        return window

    async def group_window(self, array: Array) -> GroupWindow:
        """Collective. A window of one length on every rank, which also has an address in the switches."""
        array = arguments.exposable(array)
        window = GroupWindow(self, f"window {self._calls}", array)
        await self._collective(f"group_window({_count(array)})", window._open)
        return window

    async def _run(
        self,
        collective: Collective,
        given: tuple[Any, ...],
        *,
        details: str,
        algo: Algo,
        size: int,
        **options: Any,
    ) -> Any:
        """`details` are what all ranks must agree on, and `size` is the whole buffer in bytes."""
        algorithm = algorithm_for(self, collective, algo, size)
        signature = _signature(collective, details, f"algo={algorithm.name}")
        return await self._collective(
            signature,
            lambda scope: algorithm.run(scope, collective, size, *given, **options),
            waits_for_all=algorithm.waits_for_all(collective),
        )

    async def _reducing(self, collective: Collective, x: Array, algo: Algo, **settings: Any) -> Any:
        """`settings` are the algorithm's arguments after `x`, in their order."""
        # This refuses a type that cannot be reduced.
        parse_dtype(name_of(x.dtype))
        algorithm = algorithm_for(self, collective, algo, x.nbytes)
        details = [f"{key}={value}" for key, value in settings.items()]
        signature = _signature(collective, _count(x), *details, f"algo={algorithm.name}")
        return await self._collective(
            signature,
            lambda scope: run_reducing(algorithm, scope, collective, x, *settings.values()),
            waits_for_all=algorithm.waits_for_all(collective),
        )


def _label_of(color: int | str | None) -> int | str | None:
    """The color as a plain type, so that numpy's and Python's have one `repr`."""
    if color is None:
        return None
    return str(color) if isinstance(color, str) else operator.index(color)


def _dtypes_of(parts: Sequence[Any]) -> set[str]:
    """An empty part has no say, since `[]` makes one of fp64."""
    return {name_of(part.dtype) for part in map(as_array, parts) if part.size}


def _count(x: Array) -> str:
    return f"{x.size} x {name_of(x.dtype)}"


def _signature(collective: Collective, *details: str) -> str:
    """The call as errors show it. Its hash also keys the call's messages, so the text is part of a run."""
    return f"{collective.name}({', '.join(filter(None, details))})"
