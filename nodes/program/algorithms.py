"""Runs one collective call with a built-in algorithm, or with a user's file."""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import SECOND
from fabriclab.model.job import FileProgram
from fabriclab.model.job_options import is_python_file
from fabriclab.nodes.collectives import halving_doubling
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.choice import (
    ALGORITHMS,
    ARGUMENTS,
    ROOTED,
    named_algorithm,
)
from fabriclab.nodes.services.base.waits import current_call
from fabriclab.numerics.arithmetic import addend_type, finish

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# Their size may differ from rank to rank.
_UNEVEN = ("alltoall", "scatter", "dispatch", "combine")


class BuiltIn:
    def __init__(self, name: str) -> None:
        self.name = name

    async def run(self, scope: Group, collective: str, size: int, *arguments: Any, **options: Any) -> Any:
        software = scope._services.context.fabric.software
        if self.name == "switch" and (cost := software.of(software.offload, size)):
            await asyncio.sleep(cost / SECOND)
        work = getattr(ALGORITHMS[self.name], collective)(scope, *arguments, None, **options)
        return await (
            _with_agreement(scope, work) if collective in ROOTED and self.name != "switch" else work
        )


class UserFile:
    """One file on one group, with the state that its `setup` made."""

    def __init__(self, group: Group, file: FileProgram) -> None:
        self.name = Path(file.path).name
        self._module = group._modules.get(file.path) or group._modules.load(file)
        self._state: Any = None
        self._max_bytes = -1
        # True in a built-in job, whose calls are known to agree and to fit.
        self._prepared = False
        self._one_at_a_time = asyncio.Lock()

    async def prepare(self, group: Group, max_bytes: int) -> None:
        await group._collective(f"setup of {self.name}", lambda scope: self._set_up(scope, max_bytes))
        self._prepared = True

    async def _set_up(self, scope: Group, max_bytes: int) -> None:
        if hasattr(self._module, "setup") and max_bytes > self._max_bytes:
            self._state = await self._module.setup(scope._scope("setup"), max_bytes)
            self._max_bytes = max_bytes

    async def run(self, scope: Group, collective: str, size: int, *arguments: Any, **options: Any) -> Any:
        function = getattr(self._module, collective, None)
        if function is None:
            raise ConfigError(
                f"{self._module.__file__}:1: defines no {collective}; add 'async def {collective}'"
            )
        if not self._prepared:
            _require_form(function, f"{collective}(group, {ARGUMENTS[collective]}state)")
        if self._prepared or not hasattr(self._module, "setup"):
            work = function(scope, *arguments, self._state, **options)
            # Puts carry no signature, so nothing else would show that the ranks' calls differ.
            return await (
                work if self._prepared and collective not in ROOTED else _with_agreement(scope, work)
            )
        # Calls that share one state must not overlap, on any rank.
        async with self._one_at_a_time:
            sizes = await halving_doubling.allgather(scope._scope("sizes"), np.array(size), None)
            await self._set_up(scope, int(sizes.max()))
            return await function(scope, *arguments, self._state, **options)


Algorithm = BuiltIn | UserFile


def algorithm_for(group: Group, collective: str, algo: object, size: int) -> Algorithm:
    algorithm: Algorithm
    if is_python_file(algo):
        path = str(Path(str(algo)).absolute())
        if path not in group._files:
            group._files[path] = UserFile(group, _read(path))
        algorithm = group._files[path]
    elif algo is not None:
        algorithm = BuiltIn(named_algorithm(collective, algo, has_engine=group._forest.planned))
    else:
        chooser = chooser_for(group._services.context.fabric, group._members)
        algorithm = BuiltIn(chooser.choose(collective, 0 if collective in _UNEVEN else size))
    if current_call.get() is None:
        group._services.algorithms.add((collective, algorithm.name))
    return algorithm


async def run_reducing(algorithm: Algorithm, scope: Group, collective: str, x: Any, *rest: Any) -> Any:
    """The last of `rest` is the op. Outside the switch a mean is a sum, divided once at the end."""
    if rest[-1] != "avg" or algorithm.name == "switch":
        return await algorithm.run(scope, collective, x.nbytes, x, *rest)
    addends = x.astype(addend_type(x.dtype), copy=False)
    total = await algorithm.run(scope, collective, addends.nbytes, addends, *rest[:-1], "sum")
    return None if total is None else finish("avg", np.asarray(total), x.dtype, scope.size)


async def _with_agreement(scope: Group, work: Awaitable[Any]) -> Any:
    """Runs a barrier alongside. A root could otherwise end, and run ahead, without hearing from anyone."""
    meeting = halving_doubling.barrier(scope._scope("agreement"), None)
    return (await asyncio.gather(work, meeting))[0]


def _read(path: str) -> FileProgram:
    try:
        return FileProgram(path, importlib.util.decode_source(Path(path).read_bytes()))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}; check the path") from None


def _require_form(function: Any, heading: str) -> None:
    try:
        inspect.signature(function).bind(*heading.split(","))
    except TypeError:
        code = getattr(function, "__code__", None)
        place = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
        raise ConfigError(f"{place}write it as 'async def {heading}:'") from None
