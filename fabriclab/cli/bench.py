"""`fabriclab bench`."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import click

from fabriclab.cli import tables
from fabriclab.cli.flags import parse_params, spell_flag, take_run_options, topology_from
from fabriclab.cli.progress import progress_line
from fabriclab.cli.streams import printable, stdout_to_stderr
from fabriclab.cli.summary import error_lines
from fabriclab.orchestrator.bench.rows import Row, row_of
from fabriclab.orchestrator.bench.sweep import Sweep, SweepRequest
from fabriclab.orchestrator.records.folder import BENCH, save_document, unused_folder
from fabriclab.orchestrator.run.launch import AUTO, Run


def run_bench(
    topology: str,
    changes: list[str],
    faults: list[str],
    params: list[str],
    xpus: str | None,
    out: str | None,
    as_json: bool,
    **flags: Any,
) -> bool:
    options = take_run_options(flags)
    options.workers = options.workers or AUTO
    fabric = topology_from(topology, changes, faults, xpus)
    sweep = Sweep(SweepRequest(**flags, params=parse_params(params)), fabric)
    runs = [Run(fabric, job, options, spell_flag) for job in sweep.jobs]
    folder = unused_folder(out, spell_flag)
    table = tables.Perftest(sweep, fabric) if sweep.is_pair else tables.NcclTests(sweep, fabric)

    def show(lines: Iterable[str]) -> None:
        for line in () if as_json else lines:
            click.echo(printable(line))

    rows: list[Row] = []
    unfired = set(range(len(fabric.faults)))
    show(table.head())
    for run in runs:
        with stdout_to_stderr(), progress_line(run.job) as observe:
            outcome = run.execute(observe)
        unfired -= {
            number for number, fault in enumerate(outcome.result.faults) if fault.fired_us is not None
        }
        for line in error_lines(outcome.failures):
            click.echo(printable(line), err=True)
        if outcome.failures:
            break
        rows.append(row_of(run.job, outcome.result, sweep.warmup, sweep.checked))
        show(table.row(rows[-1]))
    complete = len(rows) == len(runs)
    show(table.foot(rows, complete))
    for fault in (fabric.faults[number] for number in sorted(unfired)):
        click.echo(printable(f"warning: the fault '{fault.kind}: {fault.target}' fired at no size"), err=True)
    ok = complete and not any(row["wrong"] for row in rows)
    about = {"name": sweep.name, "topology": fabric.name, "ranks": sweep.ranks, "seed": outcome.result.seed}
    document = {"version": 1, "ok": ok, **about, "burst": outcome.result.burst, "rows": rows}
    if folder:
        save_document(folder, BENCH, document)
    if as_json:
        click.echo(json.dumps(document, allow_nan=False))
    return ok
