"""The figures of one row of a sweep, from what its ranks measured."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fabriclab.core.units import US
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.collectives.nccl.layout import spread_of
from fabriclab.nodes.collectives.nccl.plan import channels_of
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.point_to_point import TX_DEPTH, PairProgram
from fabriclab.numerics.dtypes import item_size
from fabriclab.orchestrator.results.json_fields import only_with
from fabriclab.orchestrator.results.result import Result, percentiles
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.nccl import nccl_of


@dataclass(frozen=True, kw_only=True)
class CollectiveRow:
    """The columns of nccl-tests, and the percentiles of the iterations."""

    size: int
    count: int
    dtype: str
    op: str | None
    root: int | None
    algo: str
    # Only an algorithm of the library has them.
    channels: int | None = field(default=None, metadata=only_with("channels"))
    time_us: float
    algbw_GBps: float
    busbw_GBps: float
    p50_us: float
    p95_us: float
    p99_us: float
    # How many elements were wrong, or None if they were not checked.
    wrong: int | None
    # Beside a log: its time, and by what share ours is longer.
    log_time_us: float | None = field(default=None, metadata=only_with("log_time_us"))
    error: float | None = field(default=None, metadata=only_with("log_time_us"))


@dataclass(frozen=True, kw_only=True)
class PairRow:
    """The columns of perftest: the latency of a ping-pong, and the bandwidth of a stream."""

    size: int
    iterations: int
    time_us: float
    min_us: float
    max_us: float
    stdev_us: float
    p50_us: float
    p95_us: float
    p99_us: float
    p999_us: float
    algbw_GBps: float
    busbw_GBps: float
    peak_GBps: float
    messages_per_us: float
    wrong: int | None


Row = CollectiveRow | PairRow


def collective_rows(rows: Iterable[Row]) -> list[CollectiveRow]:
    """Narrows the type. A sweep's rows are all of one kind."""
    return [row for row in rows if isinstance(row, CollectiveRow)]


def row_of(job_set: JobSet, result: Result, *, checked: bool) -> Row:
    measured = [rank.result for rank in result.ranks if rank.result]
    wrong = sum(each["wrong"] for each in measured) if checked else None
    program = job_set.lone_program
    if isinstance(program, PairProgram):
        return _pair_row(program, measured[0], wrong)
    assert isinstance(program, CollectiveProgram)
    return _collective_row(program, measured, wrong)


def with_channels(row: Row, job_set: JobSet, topology: Topology) -> Row:
    nccl = nccl_of(topology)
    if not (nccl and isinstance(row, CollectiveRow) and row.algo in CHOICES):
        return row
    spread = spread_of(nccl.nodes, [topology.wiring.domain_of[xpu] for xpu in job_set.jobs[0].members])
    return replace(row, channels=channels_of(nccl, spread, CHOICES[row.algo], row.size))


def _collective_row(
    program: CollectiveProgram, measured: list[dict[str, Any]], wrong: int | None
) -> CollectiveRow:
    # An iteration lasts from when the last rank starts it to when the last ends it. Back to back, these
    # add up to the whole time, however far some ranks run ahead.
    starts = np.max([each["starts"] for each in measured], axis=0)
    ends = np.max([each["ends"] for each in measured], axis=0)
    times = (ends - starts)[program.warmup :] / US
    ranks = len(measured)
    rate = _gigabytes_per_second(program.size, times.mean())
    chunks = ranks if program.kind.is_chunked else 1
    return CollectiveRow(
        size=program.size,
        count=program.size // item_size(program.dtype) // chunks,
        dtype=program.dtype,
        op=program.op if program.kind.reduces else None,
        root=program.root if program.kind.is_rooted else None,
        algo=program.algo_name,
        time_us=float(times.mean()),
        algbw_GBps=rate,
        busbw_GBps=rate * program.bus_factor(ranks),
        **percentiles(times, 50, 95, 99),
        wrong=wrong,
    )


def _pair_row(program: PairProgram, measured: dict[str, Any], wrong: int | None) -> PairRow:
    times = np.array(measured["latencies"]) / US
    ends = np.array(measured["stream_ends"]) / US
    rate = _gigabytes_per_second(program.size * len(ends), ends[-1])
    return PairRow(
        size=program.size,
        iterations=program.iters,
        time_us=float(times.mean()),
        min_us=float(times.min()),
        max_us=float(times.max()),
        stdev_us=float(times.std()),
        **percentiles(times, 50, 95, 99, 99.9),
        algbw_GBps=rate,
        busbw_GBps=rate,
        peak_GBps=_peak_rate(program.size, ends),
        messages_per_us=float(len(ends) / ends[-1]),
        wrong=wrong,
    )


def _peak_rate(size: int, ends: Any) -> float:
    """The best of the stretches of 1, 2, 4 ... or all operations, each from its first start to its last end.

    From end to end would not do: completions come in batches, and so faster than the wire.
    """
    count = len(ends)
    # The first TX_DEPTH are posted at once. After those, each operation starts when an earlier one ends.
    starts = np.concatenate([np.zeros(TX_DEPTH), ends])[:count]
    lengths = (*(2**power for power in range(count.bit_length())), count)
    return max(
        _gigabytes_per_second(size * n, (ends[n - 1 :] - starts[: count - n + 1]).min()) for n in lengths
    )


def _gigabytes_per_second(size: int, microseconds: float) -> float:
    return float(size / microseconds / 1000) if microseconds else 0.0
