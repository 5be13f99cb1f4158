"""Hands a kind of job its options and parameters, parsed, with errors that name the one at fault."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import parse_size
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import JOB_OPTIONS, BuiltInOptions, JobOptions, is_python_file, options_in
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.msccl.checked import MscclFile, checked_file
from fabriclab.numerics.dtypes import item_size, parse_dtype

T = TypeVar("T")

_MAX_ITERS = 10**9
# Users mistake these options for parameters.
_LIKE_PARAMETERS = ("size", "dtype", "algo", "iters", "root")


class AlgorithmFinder(Protocol):
    """What a kind of job needs from the orchestrator, which has the topology and the user's files."""

    def built_in(self, collective: Collective, wanted: object, size: int | None) -> str:
        """The algorithm that was asked for, or with None the one that the job's ranks would choose.

        Without a size, a name that leaves the library a choice of protocols stays as it is.
        """

    def flow_count(self, collective: Collective, algo: str | None, size: int) -> int:
        """About how many flows one call has at `--fidelity flow`."""

    def read_file(self, path: Path, collectives: Sequence[Collective]) -> SourceFile:
        """A user's algorithm in Python, which must define these collectives."""

    def msccl_source(self, algo: object) -> SourceFile | None:
        """None unless `algo` is an MSCCL file."""


class XpuFigures(NamedTuple):
    """The topology's section `xpu`. What it leaves out is None."""

    tflops: float | None = None
    memory: int | None = None


class OptionReader:
    """Remembers what has been read, so that whatever else the user gave can be refused."""

    def __init__(
        self,
        options: JobOptions,
        *,
        ranks: int,
        spell: Spelling,
        algorithms: AlgorithmFinder,
        is_recorded: bool,
        xpu: XpuFigures | None = None,
    ) -> None:
        self.ranks = ranks
        self.xpu = xpu or XpuFigures()
        # Whether fabriclab wrote the options itself, as in a run folder or an exported drill.
        self.is_recorded = is_recorded
        self._options: Mapping[str, Any] = options
        self._params = {str(key).lower(): value for key, value in (options.get("params") or {}).items()}
        self.spell = spell
        self._algorithms = algorithms
        self._options_read: set[str] = set()
        self._params_read: list[str] = []

    def has_option(self, key: str) -> bool:
        return self._options.get(key) is not None

    def has_param(self, key: str) -> bool:
        return key in self._params

    def option(self, key: str, parse: Callable[[Any], T], default: object) -> T:
        """The default is written as a user would write it, and is parsed too."""
        assert key in JOB_OPTIONS, f"declare '{key}' in model/job_options.py"
        self._options_read.add(key)
        with option(self.spell(key)):
            return parse(self._options[key] if self.has_option(key) else default)

    def param(self, key: str, parse: Callable[[Any], T], default: object) -> T:
        """A value of `--param`. It needs no declaration."""
        self._params_read.append(key)
        with option(self.spell("params")), option(key):
            return parse(self._params.get(key, default))

    def count(self, key: str, *, default: int, most: int) -> int:
        """A parameter that is a whole number from 1 up."""
        return self.param(key, lambda value: whole_number(value, 1, most), default)

    def dtype(self, default: str) -> str:
        return self.option("dtype", lambda value: parse_dtype(str(value)), default)

    def size(self, default: object, dtype: str = "uint8", *, may_be_empty: bool = False) -> int:
        """A number of bytes that is whole elements of `dtype`."""
        size = self.option("size", parse_size, default)
        if extra := size % item_size(dtype):
            below = size - extra
            above = below + item_size(dtype)
            raise self.error("size", f"{size} bytes is not a whole number of {dtype}; use {below} or {above}")
        if not size and not may_be_empty:
            raise self.error("size", "a workload has to move something; use a size such as 64KiB")
        return size

    def root(self, default: int = 0) -> int:
        return self.option("root", lambda value: whole_number(value, 0, self.ranks - 1), default)

    def iters(self, default: int) -> int:
        return self.option("iters", lambda value: whole_number(value, 0, _MAX_ITERS), default)

    @cached_property
    def _msccl_source(self) -> SourceFile | None:
        return self._algorithms.msccl_source(self._options.get("algo"))

    @property
    def msccl(self) -> MscclFile | None:
        """None unless `algo` is an MSCCL file."""
        source = self._msccl_source
        return checked_file(source.path, source.source) if source else None

    def algorithm_file(self, collectives: Sequence[Collective]) -> SourceFile | None:
        """None unless `algo` names a file."""
        if msccl := self.msccl:
            self._require_fit(msccl, collectives)
            return self._msccl_source
        wanted = self._options.get("algo")
        if not is_python_file(wanted):
            return None
        return self._algorithms.read_file(Path(str(wanted)), collectives)

    def _require_fit(self, msccl: MscclFile, collectives: Sequence[Collective]) -> None:
        schedule = msccl.schedule
        for collective in collectives:
            if misfit := msccl.misfit(collective, schedule.ranks):
                raise self.error(
                    "algo", f"{misfit}; run a job of {schedule.collective.name}, or another file"
                )
        if misfit := msccl.misfit(schedule.collective, self.ranks):
            raise self.error("algo", f"{misfit}; give the job {schedule.ranks}, or use another file")

    def built_in_algorithm(self, collective: Collective, size: int | None = None) -> str:
        """The one that `algo` names, or else the usual one for this size."""
        if not self.has_option("algo"):
            self._options_read.add("algo")
            # An error here is not about that option, which the user has not given.
            return self._algorithms.built_in(collective, None, size)
        return self.option("algo", lambda wanted: self._algorithms.built_in(collective, wanted, size), None)

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.spell(key)}: {problem}")

    def refuse_unread_options(self, subject: str, *, besides: Sequence[str]) -> None:
        for key in options_in(BuiltInOptions):
            if self.has_option(key) and key not in self._options_read and key not in besides:
                raise self.error(key, f"does not apply to {subject}; leave it out")

    def refuse_unread_params(self, subject: str) -> None:
        for key in self._params:
            if key in self._params_read:
                continue
            if key in _LIKE_PARAMETERS:
                remedy = f"give {key} as an option of the job"
            elif self._params_read:
                remedy = suggest(key, self._params_read)
            else:
                remedy = "it takes none"
            raise self.error("params", f"{subject} has no parameter '{key}'; {remedy}")
