"""The figures of one row of a sweep, from what its ranks measured."""

from __future__ import annotations

from typing import Any

import numpy as np

from fabriclab.core.units import US
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.point_to_point import TX_DEPTH, PairProgram
from fabriclab.numerics.dtypes import item_size
from fabriclab.orchestrator.results.result import Result, percentiles

Row = dict[str, Any]


def row_of(job_set: JobSet, result: Result, warmup: int, checked: bool) -> Row:
    measured = [rank.result for rank in result.ranks if rank.result]
    program = job_set.lone_program
    assert isinstance(program, CollectiveProgram | PairProgram)
    row = (
        _pair_row(program, measured[0])
        if isinstance(program, PairProgram)
        else _collective_row(program, measured, warmup)
    )
    return row | {"wrong": sum(each["wrong"] for each in measured) if checked else None}


def _collective_row(program: CollectiveProgram, measured: list[Row], warmup: int) -> Row:
    # From when the last rank starts an iteration to when the last ends it. Back to back, these add up
    # to the whole time, however far some ranks run ahead.
    starts, ends = (np.max([each[edge] for each in measured], axis=0) for edge in ("starts", "ends"))
    times = (ends - starts)[warmup:] / US
    ranks = len(measured)
    rate = _gigabytes_per_second(program.size, times.mean())
    chunks = ranks if program.kind.is_chunked else 1
    return {
        "size": program.size,
        "count": program.size // item_size(program.dtype) // chunks,
        "dtype": program.dtype,
        "op": program.op if program.kind.reduces else None,
        "root": program.root if program.kind.is_rooted else None,
        "algo": program.algo_name,
        "time_us": float(times.mean()),
        "algbw_GBps": rate,
        "busbw_GBps": rate * program.bus_factor(ranks),
        **percentiles(times, 50, 95, 99),
    }


def _pair_row(program: PairProgram, measured: Row) -> Row:
    times = np.array(measured["latencies"]) / US
    ends = np.array(measured["stream_ends"]) / US
    rate = _gigabytes_per_second(program.size * len(ends), ends[-1])
    return {
        "size": program.size,
        "iterations": program.iters,
        "time_us": float(times.mean()),
        "min_us": float(times.min()),
        "max_us": float(times.max()),
        "stdev_us": float(times.std()),
        **percentiles(times, 50, 95, 99, 99.9),
        "algbw_GBps": rate,
        "busbw_GBps": rate,
        "peak_GBps": _peak_rate(program.size, ends),
        "messages_per_us": float(len(ends) / ends[-1]),
    }


def _peak_rate(size: int, ends: Any) -> float:
    """The best of the stretches of 1, 2, 4 ... or all operations, each from its first start to its last end.

    From end to end would not do: completions come in batches, and so faster than the wire.
    """
    count = len(ends)
    # Past the first lot, each operation starts when an earlier one ends.
    starts = np.concatenate([np.zeros(TX_DEPTH), ends])[:count]
    lengths = (*(2**power for power in range(count.bit_length())), count)
    return max(
        _gigabytes_per_second(size * n, (ends[n - 1 :] - starts[: count - n + 1]).min()) for n in lengths
    )


def _gigabytes_per_second(size: int, microseconds: float) -> float:
    return float(size / microseconds / 1000) if microseconds else 0.0
