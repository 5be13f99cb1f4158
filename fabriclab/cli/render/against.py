"""Our times beside a log's, for a person."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fabriclab.cli.render.table import Column, table
from fabriclab.core.units import format_size
from fabriclab.orchestrator.experiments.bench.rows import Row


def against_lines(rows: Sequence[Row], summary: Mapping[str, Any]) -> Iterator[str]:
    labels = [Column(["size", *(format_size(row["size"]) for row in rows)])]
    for key in ("dtype", "op", "root"):
        if len({row[key] for row in rows}) > 1:
            labels.append(Column([key, *(str(row[key]) for row in rows)]))
    figures = [
        Column(["log, us", *(f"{row['log_time_us']:,.2f}" for row in rows)]),
        Column(["ours, us", *(f"{row['time_us']:,.2f}" for row in rows)]),
        Column(["error", *(f"{row['error']:+.1%}" for row in rows)]),
        Column(["algorithm", *(row["algo"] for row in rows)], is_text=True),
    ]
    yield from table(labels, figures)
    spans = {"mean_error": "over all rows", "mean_error_from_1MiB": "from 1 MiB on"}
    if means := [f"{summary[key]:.1%} {words}" for key, words in spans.items() if summary[key] is not None]:
        yield f"mean error: {'; '.join(means)}"
    for reason, alike in itertools.groupby(summary["skipped"], lambda each: each["reason"]):
        first, *more = alike
        lines = f"lines {first['line']} to {more[-1]['line']}" if more else f"line {first['line']}"
        sizes = dict.fromkeys(format_size(each["size"]) for each in (first, *more) if each["size"])
        yield f"skipped {lines}: {reason}" + f" ({', '.join(sizes)})" * bool(sizes)
