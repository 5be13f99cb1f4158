"""A job as the xPUs are told it."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec


class FileProgram(msgspec.Struct, frozen=True, tag=True):
    """The source travels with the job, so every rank runs what was checked."""

    path: str
    source: str
    # For workers that cannot see its folder: the files beside it that it imports.
    helpers: dict[str, bytes] | None = None


class CollectiveProgram(msgspec.Struct, frozen=True, tag=True):
    collective: str
    size: int
    dtype: str
    op: str
    # A built-in algorithm's name, or the path of `file`.
    algo: str
    # 0 for as many as fit before it is cancelled.
    iters: int
    root: int
    file: FileProgram | None
    # The largest size that the file's `setup` must allow for.
    max_bytes: int
    measured: bool = False
    checked: bool = True
    # How many of `iters` are not timed.
    warmup: int = 0


@dataclass
class Measurement:
    """What each rank of a measured collective returns: when each iteration started and ended, in ps."""

    starts: list[int]
    ends: list[int]
    wrong: int


class PairProgram(msgspec.Struct, frozen=True, tag=True):
    operation: str
    size: int
    iters: int
    warmup: int


@dataclass
class PairMeasurement:
    latencies: list[int]
    stream_ends: list[int]
    wrong: int


class Flow(msgspec.Struct, frozen=True, array_like=True):
    src: int
    dst: int
    size: int
    start: int


class FlowsProgram(msgspec.Struct, frozen=True, tag=True):
    flows: list[Flow]


class FunctionProgram(msgspec.Struct, frozen=True, tag=True):
    name: str
    pickled: bytes


Program = CollectiveProgram | PairProgram | FlowsProgram | FileProgram | FunctionProgram


class Job(msgspec.Struct, frozen=True):
    """Rank r starts on xPU r, and the spares come next."""

    program: Program
    ranks: int
    params: bytes
    spares: int = 0

    @property
    def file(self) -> FileProgram | None:
        """The user's program or algorithm, if it is in a file."""
        if isinstance(self.program, CollectiveProgram):
            return self.program.file
        return self.program if isinstance(self.program, FileProgram) else None

    @property
    def is_endless(self) -> bool:
        return isinstance(self.program, CollectiveProgram) and not self.program.iters

    @property
    def runs_user_code(self) -> bool:
        return self.file is not None or isinstance(self.program, FunctionProgram)
