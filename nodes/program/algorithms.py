"""Runs one collective call with a built-in algorithm, or with a user's file."""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
from collections.abc import Awaitable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import SECOND
from fabriclab.model.addresses import NetworkId
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import is_algorithm_file, is_msccl_file
from fabriclab.nodes.collectives import forwarded, halving_doubling, pipelined
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.choice import ALGORITHMS, IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.nccl.algorithms import NCCL_ALGORITHMS
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.program.msccl_algorithm import MscclAlgorithm
from fabriclab.nodes.services.base.waits import current_call
from fabriclab.numerics.arithmetic import addend_type, finish
from fabriclab.numerics.dtypes import Array, as_array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


class BuiltInAlgorithm:
    def __init__(self, name: str) -> None:
        self.name = name

    def waits_for_all(self, collective: Collective) -> bool:
        """Whether fabriclab sees to it that no rank returns before all have started."""
        return True

    async def run(
        self, scope: Group, collective: Collective, size: int, *arguments: Any, **options: Any
    ) -> Any:
        software = scope._network.plan.software
        if self.name == IN_SWITCH and (cost := software.of(software.offload, size)):
            await asyncio.sleep(cost / SECOND)
        function = getattr(self._module_for(scope, collective), collective.name)
        work = function(scope, *arguments, state=CHOICES.get(self.name), **options)
        # The engines' rooted collectives have a barrier of their own.
        if collective.is_rooted and self.name != IN_SWITCH:
            return await _with_barrier(scope, work)
        return await work

    def _module_for(self, scope: Group, collective: Collective) -> ModuleType:
        if choice := CHOICES.get(self.name):
            return NCCL_ALGORITHMS[choice.algorithm]
        has_two_networks = scope._services.context.fabric.has_two_networks
        spans_domains = scope._network.id is NetworkId.SCALE_OUT
        if self.name == "hierarchical" and has_two_networks and spans_domains:
            return forwarded if collective.is_personalised else pipelined
        return ALGORITHMS[self.name]


class UserAlgorithm:
    """One file on one group, with the state that its `setup` made."""

    def __init__(self, group: Group, file: SourceFile) -> None:
        self.name = Path(file.path).name
        self._module = group._modules.get(file.path) or group._modules.load(file)
        self._state: Any = None
        # The size that the state was made for.
        self._max_bytes = -1
        # True in a built-in job, whose calls are known to agree and to fit.
        self._is_prepared = False
        self._one_at_a_time = asyncio.Lock()

    async def prepare(self, group: Group, max_bytes: int) -> None:
        await group._collective(
            f"setup of {self.name}", lambda scope: self._set_up(scope, max_bytes), waits_for_all=False
        )
        self._is_prepared = True

    def waits_for_all(self, collective: Collective) -> bool:
        return collective.is_rooted or not self._is_prepared

    async def _set_up(self, scope: Group, max_bytes: int) -> None:
        if hasattr(self._module, "setup") and max_bytes > self._max_bytes:
            own_scope = scope._scope("setup")
            own_scope._is_users = True
            self._state = await self._module.setup(own_scope, max_bytes)
            self._max_bytes = max_bytes

    async def run(
        self, scope: Group, collective: Collective, size: int, *arguments: Any, **options: Any
    ) -> Any:
        name = collective.name
        function = getattr(self._module, name, None)
        if function is None:
            raise ConfigError(f"{self._module.__file__}:1: defines no {name}; add 'async def {name}'")
        scope._is_users = True
        if self._is_prepared:
            work = function(scope, *arguments, self._state, **options)
            return await (_with_barrier(scope, work) if collective.is_rooted else work)
        _require_heading(function, collective.heading)
        if not hasattr(self._module, "setup"):
            # Puts carry no signature, so nothing else would show that the ranks' calls differ.
            return await _with_barrier(scope, function(scope, *arguments, self._state, **options))
        # Calls that share one state must not overlap, on any rank. The allgather is also their barrier.
        async with self._one_at_a_time:
            agreeing = scope._scope("sizes")
            with agreeing._meeting():
                sizes = await halving_doubling.allgather(agreeing, np.array(size), state=None)
            await self._set_up(scope, int(sizes.max()))
            return await function(scope, *arguments, self._state, **options)


Algorithm = BuiltInAlgorithm | UserAlgorithm | MscclAlgorithm


def algorithm_for(group: Group, collective: Collective, algo: object, size: int) -> Algorithm:
    algorithm: Algorithm
    if is_algorithm_file(algo):
        path = str(Path(str(algo)).absolute())
        if path not in group._user_algorithms:
            group._user_algorithms[path] = (
                MscclAlgorithm.for_a_program(path)
                if is_msccl_file(path)
                else UserAlgorithm(group, _read(path))
            )
        algorithm = group._user_algorithms[path]
    else:
        chooser = chooser_for(group._services.context.fabric, group._members)
        wanted = None if algo is None else chooser.checked_name(collective, algo)
        algorithm = BuiltInAlgorithm(chooser.choose(collective, 0 if collective.is_uneven else size, wanted))
    # The result lists the program's own calls, not those that an algorithm makes inside one.
    if current_call.get() is None:
        group._services.algorithms.add((collective.name, algorithm.name))
    return algorithm


async def run_reducing(
    algorithm: Algorithm, scope: Group, collective: Collective, x: Array, *rest: Any
) -> Any:
    """The last of `rest` is the op. Outside the switch, a mean is a sum that is divided once at the end."""
    *others, op = rest
    if op != "avg" or algorithm.name == IN_SWITCH:
        return await algorithm.run(scope, collective, x.nbytes, x, *others, op)
    addends = x.astype(addend_type(x.dtype), copy=False)
    total = await algorithm.run(scope, collective, addends.nbytes, addends, *others, "sum")
    return None if total is None else finish("avg", as_array(total), x.dtype, scope.size)


async def _with_barrier(scope: Group, work: Awaitable[Any]) -> Any:
    """Runs a barrier alongside. A root could otherwise end, and run ahead, without hearing from anyone."""
    barrier = halving_doubling.barrier(scope._scope("agreement"), state=None)
    result, _ = await asyncio.gather(work, barrier)
    return result


def _read(path: str) -> SourceFile:
    try:
        return SourceFile(path, importlib.util.decode_source(Path(path).read_bytes()))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}; check the path") from None


def _require_heading(function: Any, heading: str) -> None:
    """The function must take as many arguments as the heading has."""
    try:
        inspect.signature(function).bind(*heading.split(","))
    except TypeError:
        code = getattr(function, "__code__", None)
        location = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
        raise ConfigError(f"{location}write it as 'async def {heading}:'") from None
