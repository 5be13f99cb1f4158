"""`fabriclab.calibrate`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabriclab.api.benchmarking import Measurement, read_in_bursts
from fabriclab.api.inputs import read_fidelity, read_topology
from fabriclab.api.keywords import (
    Assignments,
    Number,
    flag_text,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.against import against_lines
from fabriclab.api.render.summary import fidelity_lines
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.parsing import option
from fabriclab.core.units import format_size
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import PathName
from fabriclab.orchestrator.experiments.bench.against import Against
from fabriclab.orchestrator.experiments.bench.calibration import (
    changed,
    fitted_figures,
    key_in,
    with_enough_sizes,
)
from fabriclab.orchestrator.experiments.bench.nccl_log import Skipped, read_log
from fabriclab.orchestrator.experiments.bench.nccl_table import collective_in
from fabriclab.orchestrator.experiments.bench.rows import CollectiveRow, collective_rows
from fabriclab.orchestrator.experiments.bench.sweep import SweepRequest
from fabriclab.orchestrator.files.writing import as_comment, require_new_file, unused_like
from fabriclab.orchestrator.jobs.build import count_ranks
from fabriclab.orchestrator.records.jobs import write_topology
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.run.modelled import caveats_of
from fabriclab.orchestrator.topology.loading.load import Source, Topology

# A mean error beyond this means that the topology is not the log's machine.
_POOR_FIT = 0.12


@dataclass(kw_only=True, repr=False)
class CalibrateResult(CommandResult):
    _main_table = "rows"

    # The file that was written.
    profile: str
    name: str
    ranks: int
    fidelity: str
    caveats: list[str]
    # What was fitted, by its key in a topology.
    figures: dict[str, Any]
    log: str
    mean_error: float | None
    mean_error_from_1MiB: float | None
    skipped: list[Skipped]
    rows: list[CollectiveRow]


@takes()
def calibrate(
    log: PathName,
    topology: Source,
    *,
    set: Assignments | None = None,
    collective: str | None = None,
    ranks: Number | None = None,
    minbytes: Number | None = None,
    maxbytes: Number | None = None,
    fidelity: str | None = None,
    out: PathName | None = None,
    listener: Listener = PYTHON,
) -> CalibrateResult:
    """Fits software costs and efficiency to an nccl-tests log, and writes the topology with them."""
    measured = read_log(Path(path_text("log", log)))
    level = read_fidelity(fidelity, listener) or Fidelity.FULL
    read = read_in_bursts if level.has_frames else read_topology
    fabric = read(topology, {"set": set}, listener)
    path = _usual_path(fabric) if out is None else Path(path_text("out", out))
    with option(listener.spell("out")):
        require_new_file(path)
    request = SweepRequest(
        name=str(collective or collective_in(measured, count_ranks(ranks, fabric, listener.spell))),
        minbytes=flag_text(minbytes),
        maxbytes=flag_text(maxbytes),
        ranks=flag_text(ranks),
        checked="0",
        fidelity=level,
        spell=listener.spell,
    )
    # These runs are made only to refuse at once what this machine cannot hold.
    _runs(Against(measured, request, fabric), fabric, listener)
    to_fit = with_enough_sizes(measured, request, fabric)
    figures = fitted_figures(measured, to_fit, fabric)
    fitted = changed(fabric, figures)

    against = Against(measured, request, fitted)
    measurement = Measurement(against.sweep, _runs(against, fitted, listener), against, listener)
    rows = list(measurement.measure())
    if measurement.failed and (error := measurement.failed.first_error()):
        raise error
    summary = against.summary(rows)
    what = f"{against.sweep.name} on {against.sweep.ranks} ranks"
    at_fidelity = "" if level is Fidelity.FULL else f", at fidelity {level}"
    heading = as_comment(
        f"{fabric.name}, calibrated on {Path(log).name}: {what}{at_fidelity}.",
        f"Its mean error there is {summary.mean_error:.1%}. That is a fit, and no prediction.",
        f"Fitted: {', '.join(figures)}.",
    )
    frame_by_frame = {key_in(network, "transport.burst"): 1 for network in fabric.wiring.network_ids}
    write_topology(path, heading, changed(fitted, frame_by_frame).recorded())
    if (summary.mean_error_from_1MiB or 0) > _POOR_FIT:
        problem = f"from 1 MiB on the fit is still {summary.mean_error_from_1MiB:.0%} off"
        listener.on_warning(f"{problem}; check the topology's shape, rates and switch.reduce_slots")

    how = "in bursts" if level.has_frames else "as flows"
    lines = [row("fit", f"{what} of {fabric.name}, {how}. These errors are of a fit, and no prediction")]
    caveats = caveats_of(fabric, level)
    lines += fidelity_lines(level, caveats)
    lines += against_lines(rows, summary)
    if to_fit.maxbytes and not request.maxbytes:
        largest = format_size(int(to_fit.maxbytes))
        lines.append(row("sizes", f"the fit also took in the rows up to {largest}; give -e to run them"))
    lines += [row("fitted", f"{key}: {value}") for key, value in figures.items()]
    lines.append(row("wrote", f"{path}, to use as a topology or a profile"))
    return CalibrateResult(
        profile=str(path),
        name=against.sweep.name,
        ranks=against.sweep.ranks,
        fidelity=level.value,
        caveats=caveats,
        figures=figures,
        log=summary.log,
        mean_error=summary.mean_error,
        mean_error_from_1MiB=summary.mean_error_from_1MiB,
        skipped=summary.skipped,
        rows=collective_rows(rows),
        _lines=lines.copy,
    )


def _usual_path(topology: Topology) -> Path:
    stem = Path(topology.name).name.removesuffix(".yaml")
    return unused_like(Path(f"{stem}-calibrated.yaml"), keep_suffix=True)


def _runs(against: Against, topology: Topology, listener: Listener) -> list[Run]:
    return [Run(topology, job, RunOptions(workers=0), listener.spell) for job in against.sweep.jobs]
