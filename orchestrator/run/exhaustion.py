"""Ends a run that has used up its memory in one typed error, wherever the allocation happened to fail."""

from __future__ import annotations

import contextlib
import mmap
import resource
from collections.abc import Iterator

from fabriclab.core.errors import FabricError
from fabriclab.core.units import format_size
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.workers.limits import RESERVE_BYTES


def out_of_memory(what: str = "the run ran out of memory") -> FabricError:
    if (limit := _address_space_limit()) is not None:
        what += f" under its limit of {format_size(limit)} a process ('ulimit -v')"
    return FabricError(f"{what}; use fewer ranks or a smaller size, or give it more")


def is_exhaustion(error: BaseException) -> bool:
    if isinstance(error, FabricError):
        # A worker that crashes sends its traceback, whose last line names the exception.
        kind = str(error).rstrip().rpartition("\n")[2].partition(":")[0]
        return kind.endswith(tuple(each.__name__ for each in _out_of_memory_errors()))
    return isinstance(error, _out_of_memory_errors())


@contextlib.contextmanager
def reserving_memory() -> Iterator[None]:
    """Holds some address space back. It is freed on the way out, which leaves room to report an error."""
    with mmap.mmap(-1, RESERVE_BYTES):
        yield


def require_no_exhaustion(outcome: Outcome, job_set: JobSet, *, replays_deaths: bool) -> None:
    """Raises if a rank ran out of memory. That says nothing about the fabric, so the run has no result."""
    has_limit = _address_space_limit() is not None
    # With no limit, only a request that no machine could grant fails, and that is the program's own mistake.
    if outcome.result.ok or (job_set.runs_user_code and not has_limit):
        return
    if any(failure.is_a(*_out_of_memory_errors()) for failure in outcome.failures.values()):
        raise out_of_memory()
    # A worker may have no memory left to report the error with, and a compiled library simply crashes.
    crashes = [death.how for death in outcome.deaths if not death.how.endswith("SIGKILL")]
    if crashes and not replays_deaths and _has_a_worker_neared_the_limit():
        raise out_of_memory(f"{crashes[0]}, most likely since it ran out of memory")


def _has_a_worker_neared_the_limit() -> bool:
    limit = _address_space_limit()
    # Linux counts this in KiB. Half the limit is near, since much of an address space is never resident.
    largest_resident = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return limit is not None and largest_resident > limit / 2


def _out_of_memory_errors() -> tuple[type[Exception], ...]:
    """Under a limit, Python turns some failed allocations into a SystemError."""
    return (MemoryError,) if _address_space_limit() is None else (MemoryError, SystemError)


def _address_space_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
