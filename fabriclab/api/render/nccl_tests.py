"""A sweep in the layouts of nccl-tests and perftest, so that scripts which parse those read ours."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator

from fabriclab.core.wording import count
from fabriclab.model.fidelity import NOT_VERIFIED
from fabriclab.numerics.dtypes import NCCL_NAMES
from fabriclab.orchestrator.experiments.bench.rows import CollectiveRow, PairRow, Row, collective_rows
from fabriclab.orchestrator.experiments.bench.sweep import Sweep
from fabriclab.orchestrator.run.modelled import caveats_of
from fabriclab.orchestrator.run.software import describe_software
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_note

_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)
_PERCENTILES = ("p50_us", "p95_us", "p99_us")
_RULE = "-" * 87
_MIB_PER_GB = 10**9 / 2**20


def _columns(cells: Iterable[object]) -> str:
    return "  ".join(f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=False))


def _comment(cells: Iterable[object]) -> str:
    return "#" + _columns(cells)[1:].rstrip()


def _case(row: CollectiveRow) -> tuple[object, ...]:
    """The columns that say what a row measured."""
    dtype = NCCL_NAMES.get(row.dtype, row.dtype)
    root = -1 if row.root is None else row.root
    return row.size, row.count, dtype, row.op or "none", root


def _time_cell(time: float) -> str:
    """As nccl-tests writes a time: with fewer decimals the longer it is."""
    if time >= 10_000:
        return f"{time:.0f}"
    return f"{time:.1f}" if time >= 100 else f"{time:.2f}"


class _Table:
    def __init__(self, sweep: Sweep, topology: Topology) -> None:
        self._sweep = sweep
        self._topology = topology

    def _notes(self) -> Iterator[str]:
        fidelity = self._sweep.fidelity
        yield from (f"fidelity {fidelity}: {caveat}" for caveat in caveats_of(self._topology, fidelity))
        if fidelity.has_frames and (note := burst_note(self._topology)):
            yield note


class NcclTests(_Table):
    """Rows have nccl-tests' 13 columns and no more. What we add stands in `#` lines."""

    def head(self) -> Iterator[str]:
        sweep = self._sweep
        name = " ".join(self._topology.name.split())
        yield f"# fabriclab bench {sweep.name} on {name}; times are virtual"
        yield (
            f"# nThread 1 nGpus {sweep.ranks} minBytes {sweep.sizes[0]} maxBytes {sweep.sizes[-1]} "
            f"step: {sweep.step} warmup iters: {sweep.warmup} iters: {sweep.iters} agg iters: 1 "
            f"validation: {int(sweep.checked)} graph: 0"
        )
        yield f"# Software: {describe_software(self._topology)}."
        yield "# Each size is measured once; the in-place columns repeat that measurement."
        yield from (f"# {note}" for note in self._notes())
        yield "#"
        yield f"#{'out-of-place':>74}{'in-place':>31}"
        yield _comment(("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2))
        yield _comment(("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2))

    def row(self, row: Row) -> Iterator[str]:
        assert isinstance(row, CollectiveRow)
        wrong = "N/A" if row.wrong is None else row.wrong
        measured = (_time_cell(row.time_us), f"{row.algbw_GBps:.2f}", f"{row.busbw_GBps:.2f}", wrong)
        yield _columns((*_case(row), *measured, *measured))

    def foot(self, rows: list[Row], complete: bool) -> Iterator[str]:
        wrong = sum(row.wrong or 0 for row in rows)
        verdict = f"{wrong} {'OK' if complete and not wrong else 'FAILED'}"
        if not self._sweep.fidelity.has_bytes:
            verdict = f"N/A, {NOT_VERIFIED}" if complete else "N/A FAILED"
        yield f"# Out of bounds values : {verdict}"
        yield f"# Avg bus bandwidth    : {statistics.fmean([row.busbw_GBps for row in rows] or [0]):g}"
        yield "#"
        yield _comment(("bytes", "elements", "type", "redop", "root", "p50", "p95", "p99")) + "  algorithm"
        for row in collective_rows(rows):
            yield (
                _comment((*_case(row), *(_time_cell(getattr(row, key)) for key in _PERCENTILES)))
                + f"  {row.algo}"
                + (f" on {count(row.channels, 'channel')}" if row.channels else "")
            )


class Perftest(_Table):
    """The table of ib_write_lat and its kin, then that of ib_write_bw."""

    def head(self) -> Iterator[str]:
        sweep = self._sweep
        is_round_trip = sweep.name in ("get", "load", "atomic")
        yield _RULE
        yield f" fabriclab bench {sweep.name} on {self._topology.name}, from xpu0 to xpu{sweep.ranks - 1}"
        yield f" Times are virtual. Latency is {'the round trip' if is_round_trip else 'half a ping-pong'}."
        yield from (f" {note}" for note in self._notes())
        yield _RULE
        yield (
            " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]"
            "    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]"
        )

    def row(self, row: Row) -> Iterator[str]:
        assert isinstance(row, PairRow)
        widths = {
            "min_us": 15,
            "max_us": 13,
            "p50_us": 19,
            "time_us": 15,
            "stdev_us": 16,
            "p99_us": 23,
            "p999_us": 0,
        }
        yield f" {row.size:<7} {row.iterations:<14}" + "".join(
            f"{getattr(row, key):<{n}.3f}" for key, n in widths.items()
        )

    def foot(self, rows: list[Row], complete: bool) -> Iterator[str]:
        yield _RULE
        yield " #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]"
        for row in rows:
            assert isinstance(row, PairRow)
            peak = row.peak_GBps * _MIB_PER_GB
            mean = row.algbw_GBps * _MIB_PER_GB
            rates = f"{peak:<20.2f}{mean:<22.2f}{row.messages_per_us:.6f}"
            yield f" {row.size:<11}{row.iterations:<15}{rates}"
        yield _RULE
        if wrong := sum(row.wrong or 0 for row in rows):
            yield f" FAILED: {wrong} elements were wrong"
        if not complete:
            yield " FAILED: the sweep ended early"
