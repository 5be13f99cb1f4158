"""A job from what the user asked for, checked before anything is launched."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabriclab.core import values
from fabriclab.core.arithmetic import parse_op
from fabriclab.core.dtypes import item_size, parse_dtype
from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.units import parse_size
from fabriclab.nodes.collectives.choice import choose_algorithm
from fabriclab.nodes.jobs.spec import (
    CollectiveProgram,
    FlowsProgram,
    Job,
    Program,
)
from fabriclab.orchestrator.files.flows import read_flows
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.run import programs
from fabriclab.orchestrator.topology.load import Topology

_COLLECTIVES = ("allreduce",)
_COLLECTIVE_KEYS = ("collective", "size", "dtype", "op", "algo", "iters")


@dataclass
class JobRequest:
    """None stands for an option that was left out."""

    program: Callable[..., Any] | str | os.PathLike[str] | None = None
    flows: str | os.PathLike[str] | None = None
    collective: str | None = None
    size: int | str | None = None
    dtype: str | None = None
    op: str | None = None
    algo: str | None = None
    iters: int | str | None = None
    ranks: int | str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    # How the user spells an option: as a flag, or as a keyword.
    spell: Callable[[str], str] = str

    @contextlib.contextmanager
    def option(self, key: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self.spell(key)}: {error}") from None


def build_job(request: JobRequest, topology: Topology) -> Job:
    xpus = topology.wiring.xpus
    with request.option("ranks"):
        ranks = xpus if request.ranks is None else whole_number(request.ranks, 1, xpus)
    engines = topology.engines_for(ranks)
    given = [key for key in ("program", "flows", *_COLLECTIVE_KEYS) if getattr(request, key) is not None]
    if len(given) > 1 and given[0] not in _COLLECTIVE_KEYS:
        first, second = map(request.spell, given[:2])
        raise ConfigError(f"{first} and {second} belong to different jobs; leave one out")
    program: Program
    if callable(request.program):
        program = programs.from_function(request.program)
    elif request.program is not None:
        program = programs.from_file(Path(request.program))
    elif request.flows is not None:
        program = FlowsProgram(read_flows(Path(request.flows), ranks))
    else:
        program = _collective(request, bool(engines))
    if request.params and request.program is None:
        raise ConfigError(f"{request.spell('params')} is only read by a program; leave it out")
    try:
        params = values.pack(dict(request.params))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{request.spell('params')}: {error}") from None
    return Job(program, ranks, params, engines)


def _collective(request: JobRequest, has_engine: bool) -> CollectiveProgram:
    def given(key: str, default: object) -> Any:
        return default if getattr(request, key) is None else getattr(request, key)

    with request.option("collective"):
        name = str(given("collective", "allreduce")).lower().replace("_", "").replace("-", "")
        if name not in _COLLECTIVES:
            raise ConfigError(f"'{request.collective}' is not a collective; {suggest(name, _COLLECTIVES)}")
    with request.option("dtype"):
        dtype = parse_dtype(str(given("dtype", "fp32")))
    with request.option("size"):
        size, item = parse_size(given("size", "1MiB")), item_size(dtype)
        if size % item:
            below = size - size % item
            raise ConfigError(f"{size} bytes is not a whole number of {dtype}; use {below} or {below + item}")
    with request.option("op"):
        op = parse_op(given("op", "sum"))
    with request.option("algo"):
        algo = choose_algorithm(request.algo, has_engine)
    with request.option("iters"):
        iters = whole_number(given("iters", 1), 1, 10**9)
    return CollectiveProgram(name, size, dtype, op, algo, iters)
