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
from fabriclab.orchestrator.experiments.bench.rows import Row
from fabriclab.orchestrator.experiments.bench.sweep import Sweep, SweepRequest, collective_named
from fabriclab.orchestrator.jobs.build import count_ranks
from fabriclab.orchestrator.topology.loading.load import Topology

# From here on the wires matter more than the software.
LARGE = 2**20
_LAST = "256M"


def table_for(log: NcclLog, request: SweepRequest, topology: Topology) -> Table:
    ranks = count_ranks(request.ranks, topology, lambda _: "--ranks")
    wanted_ranks = None if request.ranks is None else ranks
    table = table_of(log, collective_named(request.name), wanted_ranks, usual_ranks=ranks)
    if table.ranks < 2:
        raise ConfigError(f"{log.path}: one rank uses no link; give a log of two ranks or more")
    if table.ranks > topology.wiring.xpus:
        raise ConfigError(
            f"{log.path}: is of {table.ranks} ranks, and {topology.name} has {topology.wiring.xpus} xPUs; "
            f"add --set shape.xpus={table.ranks}"
        )
    return table


def size_range(request: SweepRequest) -> tuple[int, int]:
    with option("-b"):
        first = parse_size(request.first or 0)
    with option("-e"):
        return first, parse_size(request.last or _LAST)


@dataclass(frozen=True)
class Agreement:
    """How far a sweep's times are from a log's. A mean is None if it would be over no rows."""

    log: str
    mean_error: float | None
    mean_error_from_1MiB: float | None
    skipped: list[Skipped]


class Against:
    def __init__(self, log: NcclLog, request: SweepRequest, topology: Topology) -> None:
        if request.name.lower() in OPERATIONS:
            raise ConfigError(f"--against: nccl-tests times collectives, and not {request.name}; name one")
        for key, flag in (
            ("factor", "-f"),
            ("increment", "-i"),
            ("dtype", "-d"),
            ("op", "-o"),
            ("root", "-r"),
        ):
            if getattr(request, key) is not None:
                raise ConfigError(f"{flag}: the log gives the rows; leave it out")
        table = table_for(log, request, topology)
        cases, self.skipped = table.usable(*size_range(request))
        self.log = log
        self.times = list(cases.values())
        # On a fabric with no faults every iteration takes the same time.
        once = replace(
            request, ranks=str(table.ranks), iters=request.iters or "1", warmup=request.warmup or "0"
        )
        self.sweep = Sweep(once, topology, list(cases))

    def compared(self, row: Row, number: int) -> Row:
        return row | {"log_time_us": self.times[number], "error": row["time_us"] / self.times[number] - 1}

    def summary(self, rows: Sequence[Row]) -> Agreement:
        def mean(some: Sequence[Row]) -> float | None:
            return statistics.fmean(abs(row["error"]) for row in some) if some else None

        return Agreement(
            log=str(self.log.path),
            mean_error=mean(rows),
            mean_error_from_1MiB=mean([row for row in rows if row["size"] >= LARGE]),
            skipped=list(self.skipped),
        )
