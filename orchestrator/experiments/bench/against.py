"""A sweep that repeats a log's rows, and how far its times are from the log's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.core.units import parse_size
from fabriclab.nodes.job_kinds.point_to_point import OPERATIONS
from fabriclab.orchestrator.experiments.bench.nccl_log import NcclLog, Skipped
from fabriclab.orchestrator.experiments.bench.nccl_table import Table, table_of
from fabriclab.orchestrator.experiments.bench.rows import CollectiveRow, Row, collective_rows
from fabriclab.orchestrator.experiments.bench.sweep import Sweep, SweepRequest, collective_named
from fabriclab.orchestrator.jobs.build import count_ranks
from fabriclab.orchestrator.topology.loading.load import Topology

# From here on the wires matter more than the software.
LARGE = 2**20
_USUAL_MAXBYTES = "256M"
_OPTIONS_THAT_CHOOSE_ROWS = ("stepfactor", "stepbytes", "dtype", "op", "root")


def table_for(log: NcclLog, request: SweepRequest, topology: Topology) -> Table:
    ranks = count_ranks(request.ranks, topology, request.spell)
    wanted_ranks = None if request.ranks is None else ranks
    table = table_of(log, collective_named(request.name), wanted_ranks, usual_ranks=ranks)
    if table.ranks < 2:
        raise ConfigError(f"{log.path}: one rank uses no link; give a log of two ranks or more")
    if table.ranks > topology.wiring.xpus:
        raise ConfigError(
            f"{log.path}: is of {table.ranks} ranks, and {topology.name} has {topology.wiring.xpus} xPUs; "
            f"add {request.spell('set')} shape.xpus={table.ranks}"
        )
    return table


def size_range(request: SweepRequest) -> tuple[int, int]:
    with option(request.spell("minbytes")):
        first = parse_size(request.minbytes or 0)
    with option(request.spell("maxbytes")):
        return first, parse_size(request.maxbytes or _USUAL_MAXBYTES)


@dataclass(frozen=True)
class Agreement:
    """How far a sweep's times are from a log's. A mean is None if it would be over no rows."""

    log: str
    mean_error: float | None
    mean_error_from_1MiB: float | None
    skipped: list[Skipped]


class Against:
    """The sweep that repeats a log on a topology, and the times of the log to set beside its rows."""

    def __init__(self, log: NcclLog, request: SweepRequest, topology: Topology) -> None:
        if request.name.lower() in OPERATIONS:
            problem = f"nccl-tests times collectives, and not {request.name}; name one"
            raise ConfigError(f"{request.spell('against')}: {problem}")
        for key in _OPTIONS_THAT_CHOOSE_ROWS:
            if getattr(request, key) is not None:
                raise ConfigError(f"{request.spell(key)}: the log gives the rows; leave it out")
        table = table_for(log, request, topology)
        cases, self.skipped = table.usable(*size_range(request))
        self.log = log
        self.times = list(cases.values())
        # On a fabric with no faults every iteration takes the same time.
        once = replace(
            request, ranks=str(table.ranks), iters=request.iters or "1", warmup=request.warmup or "0"
        )
        self.sweep = Sweep(once, topology, list(cases))

    def compared(self, row: Row, number: int) -> CollectiveRow:
        """The row of this number, with the log's time and our error."""
        assert isinstance(row, CollectiveRow)
        logged = self.times[number]
        return replace(row, log_time_us=logged, error=row.time_us / logged - 1)

    def summary(self, rows: Sequence[Row]) -> Agreement:
        def mean_error(least_size: int) -> float | None:
            errors = [abs(row.error or 0) for row in collective_rows(rows) if row.size >= least_size]
            return statistics.fmean(errors) if errors else None

        return Agreement(
            log=str(self.log.path),
            mean_error=mean_error(0),
            mean_error_from_1MiB=mean_error(LARGE),
            skipped=list(self.skipped),
        )
