"""A job as the xPUs are told it."""

from __future__ import annotations

import msgspec


class CollectiveProgram(msgspec.Struct, frozen=True, tag=True):
    collective: str
    size: int
    dtype: str
    op: str
    algo: str
    iters: int


class Flow(msgspec.Struct, frozen=True, array_like=True):
    src: int
    dst: int
    size: int
    start: int


class FlowsProgram(msgspec.Struct, frozen=True, tag=True):
    flows: list[Flow]


class FileProgram(msgspec.Struct, frozen=True, tag=True):
    """The source travels with the job, so every rank runs what was checked."""

    path: str
    source: str


class FunctionProgram(msgspec.Struct, frozen=True, tag=True):
    name: str
    pickled: bytes


Program = CollectiveProgram | FlowsProgram | FileProgram | FunctionProgram


class Job(msgspec.Struct, frozen=True):
    """Rank r runs on xPU r."""

    program: Program
    ranks: int
    params: bytes
    # The addresses of the reduction engines that every rank is cabled to.
    engines: list[int]
