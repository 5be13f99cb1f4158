"""A built-in collective's figures from its options, checked before anything is launched."""

from __future__ import annotations

from typing import Any, NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import parse_size
from fabriclab.model.job_options import JobOptions
from fabriclab.nodes.collectives.choice import REDUCING, ROOTED, parse_collective
from fabriclab.nodes.workloads.cases import MOE_HIDDEN
from fabriclab.numerics.arithmetic import parse_op
from fabriclab.numerics.dtypes import FLOATS, item_size, parse_dtype
from fabriclab.orchestrator.jobs.request import whole_elements

_A_PIECE_PER_RANK = ("gather", "scatter", "allgather", "reduce_scatter", "alltoall")


class Collective(NamedTuple):
    name: str
    size: int
    dtype: str
    op: str
    root: int
    iters: int


def read_collective(request: JobOptions, ranks: int, spell: Spelling, *, is_recorded: bool) -> Collective:
    """`is_recorded` is as for `build_job`."""

    def given(key: str, default: object) -> Any:
        return default if request.get(key) is None else request.get(key)

    with option(spell("collective")):
        name = parse_collective(str(given("collective", "allreduce")))
    with option(spell("dtype")):
        dtype = parse_dtype(str(given("dtype", "fp32")))
        if name == "combine" and dtype not in FLOATS:
            raise ConfigError(f"combine adds weighted floats; use {', '.join(FLOATS)}")
    with option(spell("size")):
        size = whole_elements(parse_size(given("size", 0 if name == "barrier" else "1MiB")), dtype)
    with option(spell("op")):
        op = parse_op(given("op", "sum"))
    with option(spell("iters")):
        iters = whole_number(given("iters", 1), 0, 10**9)
    with option(spell("root")):
        root = whole_number(given("root", 0), 0, ranks - 1)
    asked = Collective(name=name, size=size, dtype=dtype, op=op, root=root, iters=iters)
    usable = asked._replace(
        size=usable_size(name, size, dtype, ranks),
        dtype="fp32" if name == "barrier" else dtype,
        op=op if name in REDUCING else "sum",
        root=root if name in ROOTED else 0,
    )
    if not is_recorded:
        _refuse_what_is_lost(asked, usable, ranks, spell)
    return usable


def _refuse_what_is_lost(asked: Collective, usable: Collective, ranks: int, spell: Spelling) -> None:
    """An option that has its default value is let through, since giving it changes nothing."""
    reasons = {
        "op": f"{asked.name} does not reduce; leave it out, or use one of {', '.join(REDUCING)}",
        "root": f"{asked.name} has no root; leave it out, or use one of {', '.join(ROOTED)}",
    }
    if asked.name == "barrier":
        reasons |= dict.fromkeys(("size", "dtype"), "a barrier moves no data; leave it out")
    for key, reason in reasons.items():
        if getattr(asked, key) != getattr(usable, key):
            raise ConfigError(f"{spell(key)}: {reason}")
    if asked.size and not usable.size:
        raise ConfigError(
            f"{spell('size')}: {asked.size} bytes round to nothing, since {asked.name} needs an element of "
            f"{asked.dtype} for each of {ranks} ranks; use {ranks * item_size(asked.dtype)} or more"
        )


def usable_size(collective: str, size: int, dtype: str, ranks: int) -> int:
    """Rounded down to equal pieces, as nccl-tests does, or to whole tokens. It may be 0."""
    if collective == "barrier":
        return 0
    unit = item_size(dtype)
    if collective in _A_PIECE_PER_RANK:
        unit *= ranks
    elif collective in ("dispatch", "combine") and size > MOE_HIDDEN * unit:
        unit *= MOE_HIDDEN
    return size - size % unit
