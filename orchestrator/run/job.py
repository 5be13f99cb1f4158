"""A job from what the user asked for, checked before anything is launched."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabriclab.core import values
from fabriclab.core.arithmetic import addend_type, parse_op
from fabriclab.core.dtypes import FLOATS, dtype_named, item_size, parse_dtype
from fabriclab.core.errors import ConfigError
from fabriclab.core.trees import trees_for
from fabriclab.core.units import parse_size
from fabriclab.nodes.collectives.choice import (
    ARGUMENTS,
    choose_algorithm,
    is_file,
    parse_collective,
    spans_hosts,
)
from fabriclab.nodes.jobs.cases import MOE_HIDDEN
from fabriclab.nodes.jobs.spec import (
    CollectiveProgram,
    FlowsProgram,
    FunctionProgram,
    Job,
    Program,
)
from fabriclab.orchestrator.files.flows import read_flows
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.run import programs
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.orchestrator.topology.schema import MAX_XPUS

_COLLECTIVE_KEYS = ("collective", "size", "dtype", "op", "algo", "iters", "root")
_A_PIECE_PER_RANK = ("gather", "scatter", "allgather", "reduce_scatter", "alltoall")

# How the user writes an option's name: as a flag, or as a keyword.
Spelling = Callable[[str], str]


@dataclass
class JobRequest:
    """None stands for an option that was left out."""

    program: Callable[..., Any] | FunctionProgram | str | os.PathLike[str] | None = None
    flows: str | os.PathLike[str] | None = None
    collective: str | None = None
    size: int | str | None = None
    dtype: str | None = None
    op: str | None = None
    algo: str | os.PathLike[str] | None = None
    iters: int | str | None = None
    root: int | str | None = None
    ranks: int | str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    spares: int | str | None = None


@contextlib.contextmanager
def option(name: str) -> Iterator[None]:
    """Names the option in an error raised inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def count_ranks(wanted: int | str | None, topology: Topology, spell: Spelling) -> int:
    with option(spell("ranks")):
        wiring = topology.wiring
        return wiring.xpus - wiring.spares if wanted is None else whole_number(wanted, 1, wiring.xpus)


def build_job(
    request: JobRequest, topology: Topology, spell: Spelling, *, may_be_endless: bool = False
) -> Job:
    ranks = count_ranks(request.ranks, topology, spell)
    with option(spell("spares")):
        xpus = topology.wiring.xpus
        usual = min(topology.wiring.spares, xpus - ranks)
        spares = usual if request.spares is None else whole_number(request.spares, 0, MAX_XPUS)
        ranks = max(1, min(ranks, xpus - spares)) if request.ranks is None else ranks
        if ranks + spares > xpus:
            raise ConfigError(f"{ranks} ranks and {spares} spares do not fit {xpus} xPUs; raise shape.xpus")
    given = [key for key in ("program", "flows", *_COLLECTIVE_KEYS) if getattr(request, key) is not None]
    if len(given) > 1 and given[0] not in _COLLECTIVE_KEYS:
        raise ConfigError(f"{spell(given[0])} and {spell(given[1])} belong to different jobs; leave one out")
    program: Program
    if isinstance(request.program, FunctionProgram):
        program = request.program
    elif callable(request.program):
        program = programs.from_function(request.program)
    elif request.program is not None:
        program = programs.from_file(Path(str(request.program)), "main(xpu)")
    elif request.flows is not None:
        program = FlowsProgram(read_flows(Path(str(request.flows)), ranks))
    else:
        program = _collective(request, ranks, topology, spell)
    if Job(program, ranks, b"").is_endless and not may_be_endless:
        raise ConfigError(
            f"{spell('iters')}: 0 runs until it is cancelled, so it is only for submit; use 1 or more"
        )
    if request.params and not Job(program, ranks, b"").runs_user_code:
        raise ConfigError(f"{spell('params')} is only read by a program or an algorithm's file; leave it out")
    try:
        return Job(program, ranks, values.pack(dict(request.params)), spares)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{spell('params')}: {error}") from None


def _collective(request: JobRequest, ranks: int, topology: Topology, spell: Spelling) -> CollectiveProgram:
    def given(key: str, default: object) -> Any:
        return default if getattr(request, key) is None else getattr(request, key)

    with option(spell("collective")):
        name = parse_collective(str(given("collective", "allreduce")))
    with option(spell("dtype")):
        dtype = parse_dtype(str(given("dtype", "fp32")))
        if name == "combine" and dtype not in FLOATS:
            raise ConfigError(f"combine adds weighted floats; use {', '.join(FLOATS)}")
    with option(spell("size")):
        size = _usable_size(name, parse_size(given("size", "1MiB")), dtype, ranks)
    with option(spell("op")):
        op = parse_op(given("op", "sum"))
    with option(spell("iters")):
        iters = whole_number(given("iters", 1), 0, 10**9)
    with option(spell("root")):
        root = whole_number(given("root", 0), 0, ranks - 1)
    file = None
    if is_file(request.algo):
        needed = ("dispatch", name) if name == "combine" else (name,)
        file = programs.from_file(
            Path(str(request.algo)), *(f"{each}(group, {ARGUMENTS[each]}state)" for each in needed)
        )
    with option(spell("algo")):
        has_engine, wiring = bool(trees_for(topology.engines, range(ranks))), topology.wiring
        has_tiers = wiring.has_scale_up and spans_hosts(wiring.domain_of, range(ranks))
        algo = file.path if file else choose_algorithm(name, request.algo, size, ranks, has_engine, has_tiers)
    widening = addend_type(dtype_named(dtype)).itemsize // item_size(dtype) if op == "avg" else 1
    return CollectiveProgram(name, size, dtype, op, algo, iters, root, file, size * widening)


def _usable_size(collective: str, size: int, dtype: str, ranks: int) -> int:
    """Rounded down to equal pieces, as nccl-tests does, or to whole tokens."""
    item = item_size(dtype)
    if size % item:
        below = size - size % item
        raise ConfigError(f"{size} bytes is not a whole number of {dtype}; use {below} or {below + item}")
    unit = item * (ranks if collective in _A_PIECE_PER_RANK else 1)
    if collective in ("dispatch", "combine") and size > MOE_HIDDEN * item:
        unit = MOE_HIDDEN * item
    return 0 if collective == "barrier" else size - size % unit
