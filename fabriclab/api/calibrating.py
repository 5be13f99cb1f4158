"""`fabriclab.calibrate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.core.units import format_size
from fabriclab.model.addresses import NetworkId
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import PathName
from fabriclab.model.nccl import Library
from fabriclab.orchestrator.experiments.bench.against import (
    LARGE,
    Against,
    Agreement,
    changed,
    mean_error_of,
    ranks_asked_for,
)
from fabriclab.orchestrator.experiments.bench.calibration import (
    fitted_figures,
    key_in,
    with_enough_sizes,
)
from fabriclab.orchestrator.experiments.bench.library_fit import fit_library
from fabriclab.orchestrator.experiments.bench.nccl_log import NcclLog, Skipped, read_log
from fabriclab.orchestrator.experiments.bench.nccl_table import collective_in
from fabriclab.orchestrator.experiments.bench.rows import CollectiveRow, collective_rows
from fabriclab.orchestrator.experiments.bench.sweep import SweepRequest
from fabriclab.orchestrator.files.writing import as_comment, require_new_file, unused_like
from fabriclab.orchestrator.records.jobs import write_topology
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.run.modelled import caveats_of
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import Source, Topology

# A mean error beyond this means that the topology is not the log's machine.
_POOR_FIT = 0.12
# Small calls vary more from one machine and version to the next.
_POOR_FIT_OF_ALL_SIZES = 0.25
_MOST_LOGS = 64


@dataclass(frozen=True, kw_only=True)
class FittedLog:
    log: str
    name: str
    ranks: int
    mean_error: float | None
    mean_error_from_1MiB: float | None
    skipped: list[Skipped]
    rows: list[CollectiveRow]


@dataclass(kw_only=True, repr=False)
class CalibrateResult(CommandResult):
    """`name`, `ranks`, `log` and `skipped` are those of the first log. The errors and rows are of all."""

    _main_table = "rows"

    # The file that was written.
    profile: str
    name: str
    ranks: int
    fidelity: str
    caveats: list[str]
    library: str
    # What was fitted, by its key in a topology.
    figures: dict[str, Any]
    # The library's figures that keep their values, each with why the logs could not tell it.
    untold: dict[str, str]
    log: str
    mean_error: float | None
    mean_error_from_1MiB: float | None
    skipped: list[Skipped]
    rows: list[CollectiveRow]
    logs: list[FittedLog]


@takes()
def calibrate(
    log: PathName | Sequence[PathName],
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
    """Fits software costs and efficiency to nccl-tests logs, and writes the topology with them."""
    logs = _read_logs(log)
    level = read_fidelity(fidelity, listener)
    read = read_topology if level is Fidelity.FLOW else read_in_bursts
    fabric = read(topology, {"set": set}, listener)
    has_library = fabric.keys.library is not Library.NONE
    if level is None and has_library:
        fabric = _frame_by_frame(fabric)
    level = level or (Fidelity.FLOW if has_library else Fidelity.FULL)
    path = _usual_path(fabric) if out is None else Path(path_text("out", out))
    with option(listener.spell("out")):
        require_new_file(path)
    _require_fit_possible(logs, fabric, listener)
    asked = SweepRequest(
        name="",
        minbytes=flag_text(minbytes),
        maxbytes=flag_text(maxbytes),
        ranks=flag_text(ranks),
        checked="0",
        fidelity=level,
        spell=listener.spell,
    )
    requests = [
        replace(asked, name=str(collective or collective_in(each, ranks_asked_for(asked, fabric))))
        for each in logs
    ]

    def sweeps_on(machine: Topology) -> list[Against]:
        return [
            Against(each, request, machine, is_thinned=has_library)
            for each, request in zip(logs, requests, strict=True)
        ]

    sweeps = sweeps_on(fabric)
    for sweep in sweeps:
        # These runs are made only to refuse at once what this machine cannot hold.
        _runs(sweep, listener)
    untold: dict[str, str] = {}
    notes = []
    if has_library:
        figures, untold = fit_library(sweeps)
    else:
        sized = sweeps[0].topology
        to_fit = with_enough_sizes(logs[0], requests[0], sized)
        figures = fitted_figures(logs[0], to_fit, sized)
        if to_fit.maxbytes and not asked.maxbytes:
            largest = format_size(int(to_fit.maxbytes))
            notes.append(row("sizes", f"the fit also took in the rows up to {largest}; give -e to run them"))
    fitted = changed(fabric, figures)

    results = [_measured(sweep, listener) for sweep in sweeps_on(fitted)]
    rows = [each for result in results for each in result.rows]
    calibrated = CalibrateResult(
        profile=str(path),
        name=results[0].name,
        ranks=results[0].ranks,
        fidelity=level.value,
        caveats=caveats_of(fabric, level),
        library=fabric.keys.library.value,
        figures=figures,
        untold=untold,
        log=results[0].log,
        mean_error=mean_error_of(rows, least_size=0),
        mean_error_from_1MiB=mean_error_of(rows, least_size=LARGE),
        skipped=results[0].skipped,
        rows=rows,
        logs=results,
        _lines=lambda: list(_lines_of(calibrated, fabric, notes)),
    )
    write_topology(path, _heading_of(calibrated, fabric), _to_write(fitted))
    if warning := _warning_of_a_poor_fit(results, has_library=has_library):
        listener.on_warning(warning)
    return calibrated


def _warning_of_a_poor_fit(results: Sequence[FittedLog], *, has_library: bool) -> str | None:
    if (worst := max(result.mean_error_from_1MiB or 0 for result in results)) > _POOR_FIT:
        keys = "shape, rates and nccl.gpu" if has_library else "shape, rates and switch.reduce_slots"
        return f"from 1 MiB on the fit is still {worst:.0%} off; check the topology's {keys}"
    poorest = max(results, key=lambda result: result.mean_error or 0)
    if has_library and (poorest.mean_error or 0) > _POOR_FIT_OF_ALL_SIZES:
        problem = f"the fit is still {poorest.mean_error:.0%} off {Path(poorest.log).name}"
        return f"{problem}; do not trust it for that {poorest.name} below 1 MiB"
    return None


def _read_logs(log: PathName | Sequence[PathName]) -> list[NcclLog]:
    names = list(log) if isinstance(log, list | tuple) else [log]
    if not 1 <= len(names) <= _MOST_LOGS:
        raise ConfigError(f"log: give from 1 to {_MOST_LOGS} logs of nccl-tests, not {len(names)}")
    return [read_log(Path(path_text("log", name))) for name in names]


def _require_fit_possible(logs: Sequence[NcclLog], topology: Topology, listener: Listener) -> None:
    if topology.faults:
        raise ConfigError(f"{topology.name}: has faults, and a log is of a sound fabric; take them out")
    if len(logs) > 1 and topology.keys.library is Library.NONE:
        raise ConfigError(
            f"{topology.name}: without a library, a fit is of one log; "
            f"give one, or add {listener.spell('set')} library=nccl"
        )


def _frame_by_frame(topology: Topology) -> Topology:
    return changed(topology, {key_in(each, "transport.burst"): 1 for each in topology.wiring.network_ids})


def _to_write(fitted: Topology) -> Recorded:
    recorded = _frame_by_frame(fitted).recorded()
    for network in fitted.wiring.network_ids:
        if not any(switch.reduce_slots for switch in fitted.switches_in(network)):
            # It came from a profile. In a user's file it would be warned of, as a key that does nothing.
            keys = recorded.document.data
            section = keys["scale_up"] if network is NetworkId.SCALE_UP else keys
            section["switch"].pop("reduce_efficiency", None)
    return recorded


def _measured(against: Against, listener: Listener) -> FittedLog:
    measurement = Measurement(against.sweep, _runs(against, listener), against, listener)
    rows = list(measurement.measure())
    if measurement.failed and (error := measurement.failed.first_error()):
        raise error
    summary = against.summary(rows)
    return FittedLog(
        name=against.sweep.name, ranks=against.sweep.ranks, rows=collective_rows(rows), **vars(summary)
    )


def _heading_of(result: CalibrateResult, topology: Topology) -> str:
    logs = "; ".join(f"{Path(each.log).name}: {each.name} on {each.ranks} ranks" for each in result.logs)
    at_fidelity = "" if result.fidelity == Fidelity.FULL else f", at fidelity {result.fidelity}"
    return as_comment(
        f"{topology.name}, calibrated on {logs}{at_fidelity}.",
        f"Its mean error there is {result.mean_error:.1%}. That is a fit, and no prediction.",
        f"Fitted: {', '.join(result.figures) or 'nothing'}.",
    )


def _lines_of(result: CalibrateResult, topology: Topology, notes: list[str]) -> Iterator[str]:
    how = "in bursts" if Fidelity(result.fidelity).has_frames else "as flows"
    for each in result.logs:
        what = f"{each.name} on {each.ranks} ranks of {topology.name}"
        if len(result.logs) > 1:
            what = f"{Path(each.log).name}: {what}"
        yield row("fit", f"{what}, {how}. These errors are of a fit, and no prediction")
        if each is result.logs[0]:
            yield from fidelity_lines(result.fidelity, result.caveats)
        summary = Agreement(each.log, each.mean_error, each.mean_error_from_1MiB, each.skipped)
        yield from against_lines(each.rows, summary)
    yield from notes
    yield from (row("fitted", f"{key}: {value}") for key, value in result.figures.items())
    yield from (row("untold", f"{key} stays as it was: {reason}") for key, reason in result.untold.items())
    yield row("wrote", f"{result.profile}, to use as a topology or a profile")


def _usual_path(topology: Topology) -> Path:
    stem = Path(topology.name).name.removesuffix(".yaml")
    return unused_like(Path(f"{stem}-calibrated.yaml"), keep_suffix=True)


def _runs(against: Against, listener: Listener) -> list[Run]:
    return [Run(against.topology, job, RunOptions(workers=0), listener.spell) for job in against.sweep.jobs]
