"""What the user asked of a job, and how an error names the option at fault."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.job import FunctionProgram
from fabriclab.numerics.dtypes import item_size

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
    workload: str | None = None
    # A job file: its path, or its keys.
    job: object = None
    # A PyTorch script is one of the first two.
    script: str | os.PathLike[str] | None = None
    module: str | None = None
    args: object = None
    nnodes: int | str | None = None
    max_restarts: int | str | None = None
    compute_rate: str | None = None


@contextlib.contextmanager
def option(name: str) -> Iterator[None]:
    """Names the option in an error raised inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def whole_elements(size: int, dtype: str) -> int:
    if extra := size % item_size(dtype):
        below = size - extra
        above = size - extra + item_size(dtype)
        raise ConfigError(f"{size} bytes is not a whole number of {dtype}; use {below} or {above}")
    return size
