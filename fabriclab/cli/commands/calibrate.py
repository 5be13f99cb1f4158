"""`fabriclab calibrate`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from fabriclab.cli.commands.bench import IN_BURSTS, measured_rows
from fabriclab.cli.render.against import against_lines
from fabriclab.cli.render.streams import printable, row
from fabriclab.cli.shared.flags import spell_flag, topology_from
from fabriclab.core.parsing import option
from fabriclab.core.units import format_size
from fabriclab.orchestrator.experiments.bench.against import Against
from fabriclab.orchestrator.experiments.bench.calibration import changed, fitted_figures, with_enough_sizes
from fabriclab.orchestrator.experiments.bench.nccl_log import read_log
from fabriclab.orchestrator.experiments.bench.nccl_table import collective_in
from fabriclab.orchestrator.experiments.bench.sweep import SweepRequest
from fabriclab.orchestrator.files.writing import as_comment, require_new_file, unused_like
from fabriclab.orchestrator.jobs.build import count_ranks
from fabriclab.orchestrator.records.jobs import write_topology
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import Topology

# A mean error beyond this means that the topology is not the log's machine.
_POOR_FIT = 0.12


def calibrate(
    log: str,
    topology: str,
    changes: list[str],
    collective: str | None,
    out: str | None,
    as_json: bool,
    **flags: str | None,
) -> bool:
    measured = read_log(Path(log))
    fabric = topology_from(topology, [IN_BURSTS, *changes], ())
    usual_path = Path(f"{Path(fabric.name).name.removesuffix('.yaml')}-calibrated.yaml")
    path = unused_like(usual_path, keep_suffix=True) if out is None else Path(out)
    with option("--out"):
        require_new_file(path)
    name = collective or collective_in(measured, count_ranks(flags["ranks"], fabric, spell_flag))
    request = SweepRequest(name, flags["first"], flags["last"], ranks=flags["ranks"], checked="0")
    # Only to refuse at once what this machine cannot hold.
    _runs(Against(measured, request, fabric), fabric)
    to_fit = with_enough_sizes(measured, request, fabric)
    figures = fitted_figures(measured, to_fit, fabric)
    against = Against(measured, request, fitted := changed(fabric, figures))
    rows = [
        against.compared(each, number)
        for number, each in enumerate(measured_rows(against.sweep, _runs(against, fitted)))
    ]
    if len(rows) < len(against.times):
        return False
    summary = against.summary(rows)
    what = f"{against.sweep.name} on {against.sweep.ranks} ranks"
    heading = as_comment(
        f"{fabric.name}, calibrated on {Path(log).name}: {what}.",
        f"Its mean error there is {summary['mean_error']:.1%}. That is a fit, and no prediction.",
        f"Fitted: {', '.join(figures)}.",
    )
    write_topology(path, heading, changed(fitted, {"transport.burst": 1}).recorded())
    if (error := summary["mean_error_from_1MiB"]) > _POOR_FIT:
        problem = f"from 1 MiB on the fit is still {error:.0%} off"
        click.echo(f"warning: {problem}; check the topology's shape, rates and switch.reduce_slots", err=True)
    if as_json:
        about = {"version": 1, "profile": str(path), "name": against.sweep.name, "ranks": against.sweep.ranks}
        click.echo(json.dumps({**about, "figures": figures, **summary, "rows": rows}, allow_nan=False))
        return True
    lines = [
        row("fit", f"{what} of {fabric.name}, in bursts. These errors are of a fit, and no prediction"),
        *against_lines(rows, summary),
    ]
    if to_fit.last and not request.last:
        largest = format_size(int(to_fit.last))
        lines.append(row("sizes", f"the fit also took in the rows up to {largest}; give -e to run them"))
    lines += [row("fitted", f"{key}: {value}") for key, value in figures.items()]
    click.echo(printable("\n".join([*lines, row("wrote", f"{path}, to use as a topology or a profile")])))
    return True


def _runs(against: Against, topology: Topology) -> list[Run]:
    return [Run(topology, job, RunOptions(workers=0), spell_flag) for job in against.sweep.jobs]
