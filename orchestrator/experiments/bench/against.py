"""A sweep that repeats a log's rows, and how far its times are from the log's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.units import parse_size
from fabriclab.model.nccl import Library
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.job_kinds.point_to_point import OPERATIONS
from fabriclab.orchestrator.experiments.bench.nccl_log import NcclLog, Skipped
from fabriclab.orchestrator.experiments.bench.nccl_table import Table, table_of
from fabriclab.orchestrator.experiments.bench.rows import CollectiveRow, Row, collective_rows
from fabriclab.orchestrator.experiments.bench.sweep import Sweep, SweepRequest, collective_named
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.build import count_ranks
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS
from fabriclab.orchestrator.topology.loading.load import Topology, changed_topology

# From here on the wires matter more than the software.
LARGE = 2**20
_USUAL_MAXBYTES = "256M"
_LARGEST_ROW = "1024G"
_OVERLAPPING_ITERS = "4"
# A fit of so many rows times ranks takes about half a minute. So many pairs cost as much as one rank.
_RANKS_OF_ALL_ROWS = 12 * 1024
_PAIRS_FOR_A_RANK = 512
_FEWEST_ROWS = 4
_OPTIONS_THAT_CHOOSE_ROWS = ("stepfactor", "stepbytes", "dtype", "op", "root")


def table_for(log: NcclLog, request: SweepRequest, topology: Topology) -> Table:
    table = _table(log, request, topology)
    if table.ranks > topology.wiring.xpus:
        raise ConfigError(
            f"{log.path}: is of {table.ranks} ranks, and {topology.name} has {topology.wiring.xpus} xPUs; "
            f"add {request.spell('set')} shape.xpus={table.ranks}"
        )
    return table


def ranks_asked_for(request: SweepRequest, topology: Topology) -> int:
    """All, if the user has not said. A cluster that grows to its log may have fewer."""
    if request.ranks and request.ranks.strip().isdecimal() and _follows_logs(topology):
        with option(request.spell("ranks")):
            return whole_number(request.ranks, 1, MAX_XPUS)
    return count_ranks(request.ranks, topology, request.spell)


def _table(log: NcclLog, request: SweepRequest, topology: Topology) -> Table:
    ranks = ranks_asked_for(request, topology)
    wanted_ranks = None if request.ranks is None else ranks
    table = table_of(log, collective_named(request.name), wanted_ranks, usual_ranks=ranks)
    if table.ranks < 2:
        raise ConfigError(f"{log.path}: one rank uses no link; give a log of two ranks or more")
    return table


def _follows_logs(topology: Topology) -> bool:
    """Whether it is a cluster of servers, of which there can be any number."""
    return topology.wiring.has_two_networks and topology.shape.key == "rail"


def sized_for(log: NcclLog, request: SweepRequest, topology: Topology) -> Topology:
    """A cluster of servers grows to the log's ranks, and has as many in each server as the log's hosts do."""
    if not _follows_logs(topology):
        return topology
    table = _table(log, request, topology)
    sizes = {}
    if table.ranks > topology.wiring.xpus:
        sizes["shape.xpus"] = table.ranks
    hosts = len(table.ranks_by_host)
    if hosts > 1:
        per_host = max(table.ranks_by_host)
        if math.ceil(table.ranks / per_host) != hosts:
            raise ConfigError(
                f"{log.path}: its {table.ranks} ranks are spread unevenly over {hosts} hosts; "
                "give a log with as many on each"
            )
        if per_host != (topology.wiring.server_of or []).count(0):
            sizes["shape.xpus_per_host"] = per_host
    with option(str(log.path)):
        return changed(topology, sizes) if sizes else topology


def changed(topology: Topology, changes: Mapping[str, Any]) -> Topology:
    settings = [(key, Document.of(value, key)) for key, value in changes.items()]
    return changed_topology(topology, settings)


def size_range(request: SweepRequest, topology: Topology) -> tuple[int, int]:
    with option(request.spell("minbytes")):
        first = parse_size(request.minbytes or 0)
    with option(request.spell("maxbytes")):
        # A flow costs the same at any size. Frames do not, and a fit without a library scales them up.
        has_no_limit = not request.fidelity.has_frames and topology.keys.library is not Library.NONE
        return first, parse_size(request.maxbytes or (_LARGEST_ROW if has_no_limit else _USUAL_MAXBYTES))


def _affordable_rows(table: Table) -> int:
    """A row costs time for each rank, and in an alltoall for each pair of ranks too."""
    cost = table.ranks
    if COLLECTIVES[table.collective].is_personalised:
        cost += table.ranks**2 // _PAIRS_FOR_A_RANK
    return max(_FEWEST_ROWS, _RANKS_OF_ALL_ROWS // cost)


@dataclass(frozen=True)
class Agreement:
    """How far a sweep's times are from a log's. A mean is None if it would be over no rows."""

    log: str
    mean_error: float | None
    mean_error_from_1MiB: float | None
    skipped: list[Skipped]


def mean_error_of(rows: Sequence[Row], *, least_size: int) -> float | None:
    errors = [abs(row.error or 0) for row in collective_rows(rows) if row.size >= least_size]
    return statistics.fmean(errors) if errors else None


class Against:
    """The sweep that repeats a log on a topology, and the times of the log to set beside its rows."""

    def __init__(
        self, log: NcclLog, request: SweepRequest, topology: Topology, *, is_thinned: bool = False
    ) -> None:
        """`is_thinned` leaves rows out of a log whose runs would take minutes at `flow`."""
        if request.name.lower() in OPERATIONS:
            problem = f"nccl-tests times collectives, and not {request.name}; name one"
            raise ConfigError(f"{request.spell('against')}: {problem}")
        for key in _OPTIONS_THAT_CHOOSE_ROWS:
            if getattr(request, key) is not None:
                raise ConfigError(f"{request.spell(key)}: the log gives the rows; leave it out")
        topology = sized_for(log, request, topology)
        self.topology = topology
        table = table_for(log, request, topology)
        most_rows = _affordable_rows(table) if is_thinned else None
        cases, self.skipped = table.usable(*size_range(request, topology), most_rows)
        self.log = log
        self.times = list(cases.values())
        # On a fabric with no faults every iteration takes the same time, unless it overlaps with the next.
        # The library's chains do: their first rank starts again while the last still receives.
        overlaps = COLLECTIVES[table.collective].is_rooted and topology.keys.library is not Library.NONE
        once = replace(
            request,
            ranks=str(table.ranks),
            iters=request.iters or (_OVERLAPPING_ITERS if overlaps else "1"),
            warmup=request.warmup or ("1" if overlaps else "0"),
        )
        self.sweep = Sweep(once, topology, list(cases))

    def compared(self, row: Row, number: int) -> CollectiveRow:
        """The row of this number, with the log's time and our error."""
        assert isinstance(row, CollectiveRow)
        logged = self.times[number]
        return replace(row, log_time_us=logged, error=row.time_us / logged - 1)

    def summary(self, rows: Sequence[Row]) -> Agreement:
        return Agreement(
            log=str(self.log.path),
            mean_error=mean_error_of(rows, least_size=0),
            mean_error_from_1MiB=mean_error_of(rows, least_size=LARGE),
            skipped=list(self.skipped),
        )
