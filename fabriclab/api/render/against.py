"""Our times beside a log's, for a person."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fabriclab.api.render.table import Column, table
from fabriclab.core.units import format_size
from fabriclab.orchestrator.experiments.bench.against import Agreement
from fabriclab.orchestrator.experiments.bench.rows import Row, collective_rows


def against_lines(measured: Sequence[Row], summary: Agreement) -> Iterator[str]:
    rows = collective_rows(measured)
    labels = [Column(["size", *(format_size(row.size) for row in rows)])]
    for key in ("dtype", "op", "root"):
        if len({getattr(row, key) for row in rows}) > 1:
            labels.append(Column([key, *(str(getattr(row, key)) for row in rows)]))
    figures = [
        Column(["log, us", *(f"{row.log_time_us:,.2f}" for row in rows)]),
        Column(["ours, us", *(f"{row.time_us:,.2f}" for row in rows)]),
        Column(["error", *(f"{row.error:+.1%}" for row in rows)]),
        Column(["algorithm", *(row.algo for row in rows)], is_text=True),
    ]
    yield from table(labels, figures)
    spans = {"over all rows": summary.mean_error, "from 1 MiB on": summary.mean_error_from_1MiB}
    if means := [f"{mean:.1%} {span}" for span, mean in spans.items() if mean is not None]:
        yield f"mean error: {'; '.join(means)}"
    for reason, group in itertools.groupby(summary.skipped, lambda each: each.reason):
        alike = list(group)
        lines = f"lines {alike[0].line} to {alike[-1].line}" if len(alike) > 1 else f"line {alike[0].line}"
        sizes = dict.fromkeys(format_size(each.size) for each in alike if each.size)
        which = f" ({', '.join(sizes)})" if sizes else ""
        yield f"skipped {lines}: {reason}{which}"
