"""A group of ranks, and the collective calls that they make on it."""

from __future__ import annotations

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
from fabriclab.nodes.collectives.moe import Dispatched
from fabriclab.nodes.program import arguments
from fabriclab.nodes.program.algorithms import UserFile, algorithm_for, run_reducing
from fabriclab.nodes.program.arguments import own_copy, rank_in
from fabriclab.nodes.program.group_window import GroupWindow
from fabriclab.nodes.program.messaging import Messaging
from fabriclab.nodes.program.window import Window
from fabriclab.numerics import fp8
from fabriclab.numerics.arithmetic import parse_op
from fabriclab.numerics.dtypes import FLOATS, Array, name_of, parse_dtype

# The name of a built-in algorithm, a .py file, or None to choose by size and fabric.
Algo = str | os.PathLike[str] | None


def key_after(shrink: Regrouped) -> int:
    return stable_hash(shrink.lineage, "shrink", shrink.number)


class Group(Messaging):
    """Every member must make the same collective calls in the same order. They return new arrays."""

    def _start_afresh(self, key: int, *, in_collective: bool) -> None:
        super()._start_afresh(key, in_collective=in_collective)
        self._files: dict[str, UserFile] = {}

    async def allreduce(self, x: Any, op: str = "sum", algo: Algo = None) -> Array:
        """Every rank's `x` combined element by element. All ranks get the same bits."""
        result: Array = await self._reducing("allreduce", own_copy(x), algo, op=parse_op(op))
        return result

    async def reduce(self, x: Any, root: int = 0, op: str = "sum", algo: Algo = None) -> Array | None:
        """The same on `root` alone, and None elsewhere."""
        options = {"root": rank_in(self.size, root), "op": parse_op(op)}
        result: Array | None = await self._reducing("reduce", own_copy(x), algo, **options)
        return result

    async def reduce_scatter(self, x: Any, op: str = "sum", algo: Algo = None) -> Array:
        """`x` has the shape (size, ...), and rank r gets the reduction of `x[r]`."""
        x = arguments.one_part_each(x, self.size, "reduce_scatter")
        result: Array = await self._reducing("reduce_scatter", x, algo, op=parse_op(op))
        return result

    async def broadcast(self, x: Any, root: int = 0, algo: Algo = None) -> Array:
        """The root's `x`. Every rank passes an array of the same shape and dtype."""
        x = own_copy(x)
        root = rank_in(self.size, root)
        result: Array = await self._run("broadcast", f"{_count(x)}, root={root}", algo, x.nbytes, x, root)
        return result

    async def gather(self, x: Any, root: int = 0, algo: Algo = None) -> Array | None:
        """On `root`, every rank's `x` in the shape (size, *x.shape); None elsewhere."""
        x = own_copy(x)
        root = rank_in(self.size, root)
        result: Array | None = await self._run(
            "gather", f"{_count(x)}, root={root}", algo, x.nbytes * self.size, x, root
        )
        return result

    async def scatter(self, x: Any = None, root: int = 0, algo: Algo = None) -> Array:
        """Rank r gets `x[r]` of the root's `x`, of the shape (size, ...). What the others pass is ignored."""
        root = rank_in(self.size, root)
        parts = arguments.one_part_each(x, self.size, "scatter") if self.rank == root else None
        size = 0 if parts is None else parts.nbytes
        result: Array = await self._run("scatter", f"root={root}", algo, size, parts, root)
        return result

    async def allgather(self, x: Any, algo: Algo = None) -> Array:
        """Every rank's `x`, in the shape (size, *x.shape)."""
        x = own_copy(x)
        result: Array = await self._run("allgather", _count(x), algo, x.nbytes * self.size, x)
        return result

    async def alltoall(self, xs: Sequence[Any] | Array, algo: Algo = None) -> list[Array]:
        """`xs[r]` goes to rank r, and the result has what each sent here. Lengths may differ, or be 0."""
        if not hasattr(xs, "__len__") or len(xs) != self.size:
            raise ConfigError(f"alltoall takes a list of {self.size} arrays, one for each rank")
        parts = [own_copy(x) for x in xs]
        sent_types = {name_of(part.dtype) for part in parts if part.size}
        ys: list[Array] = await self._run("alltoall", "", algo, sum(part.nbytes for part in parts), parts)
        arrived = ys if isinstance(ys, list | tuple) else ()
        # An empty part has no say, since `[]` makes one of fp64.
        if len(types := sent_types | {name_of(y.dtype) for y in map(np.asarray, arrived) if y.size}) > 1:
            raise CollectiveMismatch(f"the parts of an alltoall differ in dtype: {', '.join(sorted(types))}")
        return ys

    async def barrier(self, algo: Algo = None) -> None:
        """Returns once every rank has called it."""
        await self._run("barrier", "", algo, 0)

    async def dispatch(
        self, tokens: Any, experts: Any, num_experts: int, algo: Algo = None, compress: str | None = None
    ) -> Dispatched:
        """Sends each of `tokens` (n, hidden) to its `experts` (n, k), where -1 is none.

        Expert e lives on rank `e * size // num_experts`. `compress="fp8"` shrinks the tokens on the wire.
        """
        tokens, experts, num_experts = arguments.routed_tokens(tokens, experts, num_experts)
        options = {"compress": "fp8"} if fp8.wants_fp8(compress, tokens.dtype) else {}
        details = (
            f"hidden {tokens.shape[1]} x {name_of(tokens.dtype)}, top {experts.shape[1]} of {num_experts}"
        )
        details += ", fp8" * len(options)
        call = self._calls
        got: Dispatched = await self._run(
            "dispatch", details, algo, tokens.nbytes, tokens, experts, num_experts, **options
        )
        return (
            dataclasses.replace(got, _call=call, _members=self._members)
            if isinstance(got, Dispatched)
            else got
        )

    async def combine(self, outputs: Any, got: Dispatched, weights: Any, algo: Algo = None) -> Array:
        """Brings `outputs`, a row for each of `got.tokens`, home: each token's sum with `weights` (n, k)."""
        outputs, weights = arguments.weighted_outputs(outputs, got, weights, self._members)
        dtype = outputs.dtype
        if name_of(dtype) not in FLOATS:
            is_integer = dtype.kind in "biu"
            dtype = np.result_type(dtype, weights.dtype) if is_integer else np.dtype(np.float32)
            outputs = outputs.astype(np.float64 if is_integer else dtype)
        details = f"hidden {outputs.shape[1]} x {name_of(outputs.dtype)}"
        details += f", after call {got._call}" if isinstance(got, Dispatched) else ""
        y = await self._run(
            "combine", details, algo, outputs.nbytes, outputs, got, weights.astype(np.float64)
        )
        return np.asarray(y).astype(dtype, copy=False) if dtype != outputs.dtype else y

    async def split(self, color: int | str | None, key: int = 0) -> Group | None:
        """Collective. A group of the ranks that gave the same `color`, ordered by `key` and then by rank.

        A rank that gives None is in none of them, and gets None.
        """
        try:
            label = None if color is None else str(color) if isinstance(color, str) else operator.index(color)
            choice = np.array(
                [label is not None, stable_hash(repr(label)) >> 1, operator.index(key)], np.int64
            )
        except (TypeError, OverflowError):
            raise ConfigError(
                "split takes an integer, a string or None as color, and an integer as key"
            ) from None

        async def body(scope: Group) -> Group | None:
            choices = (await halving_doubling.allgather(scope, choice, None)).tolist()
            alike = sorted(
                (each[2], rank) for rank, each in enumerate(choices) if each[:2] == choices[self.rank][:2]
            )
            members = tuple(self._members[rank] for _, rank in alike)
            if color is None:
                return None
            return Group(self._services, self._modules, stable_hash(scope._key, repr(label)), members)

        return await self._collective("split()", body)

    async def shrink(self, replace: bool = False) -> Group:
        """Collective among the survivors. A group of them, in their old order.

        With `replace`, a spare takes each dead rank's place, and starts `main` with that group as its `xpu`.
        """
        services = self._services
        regrouping = self._services.regrouping
        if self._in_collective or (replace and self._lineage != services.partition_key):
            raise ConfigError("shrink is for programs, and only the group of all ranks can take in spares")
        # So that a spare may start with the call that the survivors are just coming back from.
        is_new = not self._calls and regrouping.is_latest(self._lineage, self._members)
        if is_new and services.waits.blames.union(services.waits.dead).isdisjoint(self._members):
            return self
        answer = await regrouping.shrink(self._lineage, self._members, bool(replace), services.steps.count)
        if len(answer.members) != self.size:
            return Group(services, self._modules, key_after(answer), answer.members, self._lineage)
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
        self, collective: str, details: str, algo: Algo, size: int, *given: Any, **options: Any
    ) -> Any:
        algorithm = algorithm_for(self, collective, algo, size)
        signature = _signature(collective, details, f"algo={algorithm.name}")
        return await self._collective(
            signature, lambda scope: algorithm.run(scope, collective, size, *given, **options)
        )

    async def _reducing(self, collective: str, x: Array, algo: Algo, **options: Any) -> Any:
        parse_dtype(name_of(x.dtype))
        algorithm = algorithm_for(self, collective, algo, x.nbytes)
        settings = [f"{key}={value}" for key, value in (options | {"algo": algorithm.name}).items()]
        return await self._collective(
            _signature(collective, _count(x), *settings),
            lambda scope: run_reducing(algorithm, scope, collective, x, *options.values()),
        )


def _count(x: Array) -> str:
    return f"{x.size} x {name_of(x.dtype)}"


def _signature(collective: str, *details: str) -> str:
    return f"{collective}({', '.join(filter(None, details))})"
