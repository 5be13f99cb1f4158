"""A collective call with an MSCCL file. The call's arrays are its input, and its output is the result."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fabriclab.core.errors import CollectiveMismatch, ConfigError, DataRace
from fabriclab.core.rng import stable_hash
from fabriclab.nodes.collectives import halving_doubling
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLTOALL, GATHER, REDUCE, REDUCE_SCATTER, SCATTER
from fabriclab.nodes.collectives.msccl.checked import MscclFile, checked_file
from fabriclab.nodes.collectives.msccl.elements import MAX_FILE_BYTES
from fabriclab.nodes.collectives.msccl.interpreter import Kernel
from fabriclab.numerics.blank_array import new_zeros
from fabriclab.numerics.dtypes import Array, name_of

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


class MscclAlgorithm:
    def __init__(self, file: MscclFile, *, is_built_in_job: bool) -> None:
        """A built-in job's calls are known to agree, and it checks their results."""
        self.name = Path(file.schedule.path).name
        self._file = file
        self._is_built_in_job = is_built_in_job

    @classmethod
    def for_a_program(cls, path: str) -> MscclAlgorithm:
        try:
            with Path(path).open("rb") as opened:
                text = opened.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read: {error.strerror}; check the path") from None
        return cls(checked_file(path, text), is_built_in_job=False)

    def waits_for_all(self, collective: Collective) -> bool:
        """A result depends on every rank's input, and a rooted call has a barrier alongside."""
        return True

    async def run(
        self, scope: Group, collective: Collective, size: int, *arguments: Any, **options: Any
    ) -> Any:
        if misfit := self._file.misfit(collective, scope.size):
            raise ConfigError(f"{misfit}; give this call another algo")
        x, *others = arguments
        settings = dict(zip(collective.arguments[1:], others, strict=True))
        root = settings.get("root", self._file.root)
        if root != self._file.root:
            raise ConfigError(f"{self._file.wrong_root(root)}; pass root={self._file.root}")
        self._report_races(scope)
        work = self._call(scope, collective, x, settings.get("op", "sum"))
        if not collective.is_rooted:
            return await work
        # A root could otherwise end, and run ahead, without hearing from anyone.
        result, _ = await asyncio.gather(
            work, halving_doubling.barrier(scope._scope("agreement"), state=None)
        )
        return result

    def _report_races(self, scope: Group) -> None:
        """Without `--races`, a built-in job warns of them, and its check shows what they did in this run."""
        file = self._file
        services = scope._services
        if services.findings is not None:
            rank = services.waits.rank_of(services.context.address)
            for race in file.races:
                if race.first.step.rank == scope.rank:
                    services.findings.add(race.as_record(file.schedule, rank))
        elif file.races and not self._is_built_in_job:
            # Nothing would tell a program that it got wrong data.
            raise DataRace(file.describe_races())

    async def _call(self, scope: Group, collective: Collective, x: Any, op: str) -> Any:
        if collective is ALLTOALL:
            x = await self._equal_parts(scope, x)
        elif collective is SCATTER:
            x = await self._like_the_roots(scope, x)
        takes_all_parts = collective in (ALLTOALL, REDUCE_SCATTER, SCATTER)
        rows = scope.size if takes_all_parts else 1
        shape = x.shape[1:] if takes_all_parts else x.shape
        has_result = collective not in (REDUCE, GATHER) or scope.rank == self._file.root
        kernel = Kernel(scope, self._file, op)
        output = await kernel.run(x.reshape(rows, x.size // rows), has_result=has_result)
        if not has_result:
            return None
        if collective in (ALLGATHER, GATHER):
            return output.reshape(scope.size, *shape)
        if collective is ALLTOALL:
            return [part.reshape(shape) for part in output]
        return output.reshape(shape)

    async def _equal_parts(self, scope: Group, parts: list[Array]) -> Array:
        """An alltoall's signature has no sizes, since other algorithms let them differ."""
        forms = {(part.shape, name_of(part.dtype)) for part in parts}
        if not self._is_built_in_job:
            own = np.array([len(forms), stable_hash(repr(min(forms))) >> 1], np.int64)
            everyones = await halving_doubling.allgather(scope._scope("sizes"), own, state=None)
            if len(forms) > 1 or (everyones != own).any():
                raise CollectiveMismatch(
                    f"{self.name} needs all parts of an alltoall to have one shape and dtype, on every rank; "
                    "pad them, or use a built-in algorithm"
                )
        return np.stack(parts)

    async def _like_the_roots(self, scope: Group, x: Array | None) -> Array:
        """Only the root of a scatter has an array, so it sends the others an empty one of that form."""
        forms = scope._scope("form")
        if x is None:
            empty = await forms.recv(self._file.root)
            return new_zeros((scope.size, *empty.shape[1:]), empty.dtype, is_blank=scope._is_blank)
        for peer in range(scope.size):
            if peer != scope.rank:
                forms.start_send(peer, x[:0])
        return x
