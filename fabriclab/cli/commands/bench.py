"""`fabriclab bench`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.render import nccl_tests as tables
from fabriclab.cli.render.against import against_lines
from fabriclab.cli.render.progress import progress_line
from fabriclab.cli.render.streams import printable, stdout_to_stderr
from fabriclab.cli.render.summary import error_lines
from fabriclab.cli.shared.flags import parse_params, spell_flag, take_run_options, topology_from
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.experiments.bench.against import Against
from fabriclab.orchestrator.experiments.bench.nccl_log import read_log
from fabriclab.orchestrator.experiments.bench.rows import Row, row_of
from fabriclab.orchestrator.experiments.bench.sweep import Sweep, SweepRequest
from fabriclab.orchestrator.records.folder import BENCH, save_document, unused_folder
from fabriclab.orchestrator.run.launch import AUTO, Run

# Put before the user's own changes, which so overrule it.
IN_BURSTS = "transport.burst=auto"


def run_bench(
    topology: str,
    changes: list[str],
    faults: list[str],
    params: list[str],
    xpus: str | None,
    against: str | None,
    out: str | None,
    as_json: bool,
    **flags: Any,
) -> bool:
    options = take_run_options(flags)
    options.workers = options.workers or AUTO
    if xpus is not None and xpus.strip() == "1":
        raise ConfigError(
            "-g 1: one rank uses no link. Under mpirun it means one GPU for each process, but here -g is the "
            "number of all ranks; give two ranks or more, such as -g 8, or leave it out to use every xPU"
        )
    fabric = topology_from(topology, changes if against is None else [IN_BURSTS, *changes], faults, xpus)
    request = SweepRequest(**flags, params=parse_params(params))
    beside = None if against is None else Against(read_log(Path(against)), request, fabric)
    sweep = beside.sweep if beside else Sweep(request, fabric)
    runs = [Run(fabric, job, options, spell_flag) for job in sweep.jobs]
    folder = unused_folder(out, spell_flag)
    table = tables.Perftest(sweep, fabric) if sweep.is_pair else tables.NcclTests(sweep, fabric)

    def show(lines: Iterable[str]) -> None:
        for line in () if as_json else lines:
            click.echo(printable(line))

    rows: list[Row] = []

    def document(*, cut_short: bool) -> dict[str, Any]:
        return {
            "version": 1,
            "ok": len(rows) == len(runs) and not any(row["wrong"] for row in rows),
            "cut_short": cut_short,
            "name": sweep.name,
            "topology": fabric.name,
            "ranks": sweep.ranks,
            "seed": runs[0].seed,
            "burst": fabric.keys.transport.burst,
            **(beside.summary(rows) if beside else {}),
            "rows": rows,
        }

    show(table.head())
    try:
        for row in measured_rows(sweep, runs):
            rows.append(beside.compared(row, len(rows)) if beside else row)
            show(table.row(row))
    except KeyboardInterrupt:
        if folder and rows:
            save_document(folder, BENCH, document(cut_short=True))
            click.echo(printable(f"{folder} has the first {len(rows)} of {len(runs)} rows"), err=True)
        raise
    finished = document(cut_short=False)
    if folder:
        save_document(folder, BENCH, finished)
    show(table.foot(rows, complete=len(rows) == len(runs)))
    if beside:
        head = "Against the log's out-of-place times. If the topology was calibrated on it, this is a fit."
        show(f"# {line}".rstrip() for line in ("", head, *against_lines(rows, finished)))
    if as_json:
        click.echo(json.dumps(finished, allow_nan=False))
    return bool(finished["ok"])


def measured_rows(sweep: Sweep, runs: Sequence[Run]) -> Iterator[Row]:
    """Up to the first that fails."""
    faults = dict(enumerate(runs[0].topology.faults))
    for run in runs:
        with stdout_to_stderr(), progress_line(run.job_set) as observe:
            outcome = run.execute(observe)
        faults = {
            number: each for number, each in faults.items() if outcome.result.faults[number].fired_us is None
        }
        for line in error_lines(outcome.failures):
            click.echo(printable(line), err=True)
        if outcome.failures:
            break
        yield row_of(run.job_set, outcome.result, sweep.warmup, sweep.checked)
    for fault in faults.values():
        click.echo(printable(f"warning: the fault '{fault.key}: {fault.target}' fired at no size"), err=True)
