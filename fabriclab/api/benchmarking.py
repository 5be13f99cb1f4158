"""`fabriclab.bench`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from fabriclab.api.inputs import (
    KeyChange,
    assignments,
    read_fidelity,
    read_out_folder,
    read_params,
    read_run_options,
    read_topology,
)
from fabriclab.api.keywords import (
    Assignments,
    FidelityKeywords,
    Number,
    flag_text,
    optional_path_text,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.against import against_lines
from fabriclab.api.render.nccl_tests import NcclTests, Perftest
from fabriclab.api.render.summary import error_lines
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import PathName, is_msccl_file
from fabriclab.orchestrator.experiments.bench.against import Against, changed
from fabriclab.orchestrator.experiments.bench.nccl_log import Skipped, read_log
from fabriclab.orchestrator.experiments.bench.rows import Row, row_of, with_channels
from fabriclab.orchestrator.experiments.bench.sweep import Sweep, SweepRequest
from fabriclab.orchestrator.files.yaml_reader import parse_value
from fabriclab.orchestrator.records.folder import BENCH, save_document
from fabriclab.orchestrator.results.json_fields import NOT_IN_JSON, only_with
from fabriclab.orchestrator.run.launch import AUTO, Run
from fabriclab.orchestrator.run.modelled import caveats_of
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.loading.load import Source, Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_in_force

_AGAINST_HEADING = (
    "Against the log's out-of-place times. If the topology was calibrated on it, this is a fit."
)


@dataclass(kw_only=True, repr=False)
class BenchResult(CommandResult):
    _main_table = "rows"

    ok: bool
    cut_short: bool
    name: str
    topology: str
    ranks: int
    seed: int
    fidelity: str
    caveats: list[str]
    burst: int | str
    library: str
    log: str | None = field(default=None, metadata=only_with("log"))
    mean_error: float | None = field(default=None, metadata=only_with("log"))
    mean_error_from_1MiB: float | None = field(default=None, metadata=only_with("log"))
    skipped: list[Skipped] = field(default_factory=list, metadata=only_with("log"))
    rows: list[Row]
    # The errors of the size that ended the sweep, which the command writes to stderr.
    errors: list[str] = field(metadata=NOT_IN_JSON)


@takes(FidelityKeywords)
def bench(
    name: str,
    topology: Source,
    *,
    minbytes: Number | None = None,
    maxbytes: Number | None = None,
    stepfactor: Number | None = None,
    stepbytes: Number | None = None,
    ngpus: Number | None = None,
    iters: Number | None = None,
    warmup_iters: Number | None = None,
    dtype: DTypeLike | None = None,
    op: str | None = None,
    root: Number | None = None,
    check: bool | Number = True,
    against: PathName | None = None,
    algo: PathName | None = None,
    params: Assignments | None = None,
    ranks: Number | None = None,
    out: PathName | None = None,
    listener: Listener = PYTHON,
    **options: Unpack[FidelityKeywords],
) -> BenchResult:
    """Times a collective, or an operation between two ranks, over a range of sizes."""
    fidelity = read_fidelity(options.get("fidelity"), listener) or Fidelity.FULL
    read = read_in_bursts if against is not None and fidelity.has_frames else read_topology
    fabric = read(topology, options, listener, after=_resizing(ngpus, listener.spell("ngpus")))
    request = SweepRequest(
        name=str(name),
        minbytes=flag_text(minbytes),
        maxbytes=flag_text(maxbytes),
        stepfactor=flag_text(stepfactor),
        stepbytes=flag_text(stepbytes),
        iters=flag_text(iters),
        warmup=flag_text(warmup_iters),
        dtype=_dtype_text(dtype),
        op=op,
        root=flag_text(root),
        checked=flag_text(check) or "",
        algo=optional_path_text("algo", algo),
        # A file for other ranks than were asked for is refused, and does not pick its own.
        ranks=flag_text(ngpus if ranks is None and is_msccl_file(algo) else ranks),
        params=read_params(params, listener),
        fidelity=fidelity,
        spell=listener.spell,
    )
    comparison = None
    if against is not None:
        comparison = Against(read_log(Path(path_text("against", against))), request, fabric)
        fabric = comparison.topology
    sweep = comparison.sweep if comparison else Sweep(request, fabric)
    run_options = read_run_options(options, usual_workers=AUTO)
    runs = [Run(fabric, job, run_options, listener.spell) for job in sweep.jobs]
    return Measurement(sweep, runs, comparison, listener).run(read_out_folder(out, listener))


def read_in_bursts(
    source: Source, options: Mapping[str, Any], listener: Listener, *, after: Iterable[KeyChange] = ()
) -> Topology:
    """A log's sizes are too large to be run frame by frame, unless the user asks for that."""
    in_bursts = assignments("--set", ["transport.burst=auto"])
    topology = read_topology(source, options, listener, before=in_bursts, after=after)
    if not topology.keys.scale_up or ("scale_up", "transport", "burst") in topology.layers.commanded:
        return topology
    return changed(topology, {"scale_up.transport.burst": topology.keys.transport.burst})


def _dtype_text(dtype: DTypeLike | None) -> str | None:
    if dtype is None or isinstance(dtype, str):
        return dtype
    with option("dtype"):
        try:
            return np.dtype(dtype).name
        except (TypeError, ValueError):
            raise ConfigError(f"expected a name such as fp32, or a numpy type, not {dtype!r:.60}") from None


def _resizing(ngpus: Number | None, name: str) -> list[KeyChange]:
    text = flag_text(ngpus)
    if text is None:
        return []
    if text.strip() == "1":
        raise ConfigError(
            f"{name} 1: one rank uses no link. Under mpirun it means one GPU for each process, but here "
            f"{name} is the number of all ranks; give two ranks or more, such as {name} 8, or leave it out "
            "to use every xPU"
        )
    return [("shape.xpus", parse_value(text, f"{name} {text}"))]


class Measurement:
    """Runs a sweep's sizes in turn, up to the first that fails."""

    def __init__(
        self, sweep: Sweep, runs: Sequence[Run], comparison: Against | None, listener: Listener
    ) -> None:
        self._sweep = sweep
        self._runs = runs
        self._comparison = comparison
        self._listener = listener
        self._topology = runs[0].topology
        self._text: list[str] = []
        self.rows: list[Row] = []
        self.failed: Outcome | None = None

    def run(self, folder: Path | None) -> BenchResult:
        layout = Perftest if self._sweep.is_pair else NcclTests
        table = layout(self._sweep, self._topology)
        self._write(table.head())
        try:
            for measured in self.measure():
                self._write(table.row(measured))
        except KeyboardInterrupt:
            if folder and self.rows:
                save_document(folder, BENCH, self._result(cut_short=True).to_json())
                self._listener.on_remark(f"{folder} has the first {len(self.rows)} of {len(self._runs)} rows")
            raise
        result = self._result(cut_short=False)
        if folder:
            save_document(folder, BENCH, result.to_json())
        self._write(table.foot(self.rows, complete=self.failed is None))
        if self._comparison:
            lines = against_lines(self.rows, self._comparison.summary(self.rows))
            self._write(f"# {line}".rstrip() for line in ("", _AGAINST_HEADING, *lines))
        return result

    def measure(self) -> Iterator[Row]:
        """Gives each row as it is added to `rows`."""
        listener = self._listener
        unfired = dict(enumerate(self._topology.faults))
        for run in self._runs:
            with listener.running_programs(), listener.watching(run.job_set) as observe:
                outcome = run.execute(observe)
            for number, fault in enumerate(outcome.result.faults):
                if fault.fired_us is not None:
                    unfired.pop(number, None)
            if outcome.failures:
                self.failed = outcome
                listener.on_failures(outcome)
                break
            measured = row_of(run.job_set, outcome.result, checked=self._sweep.checked)
            measured = with_channels(measured, run.job_set, self._topology)
            if self._comparison:
                measured = self._comparison.compared(measured, len(self.rows))
            self.rows.append(measured)
            yield measured
        of_the_jobs = (job.warnings() for run in self._runs for job in run.job_set.jobs)
        for warning in dict.fromkeys(itertools.chain.from_iterable(of_the_jobs)):
            listener.on_warning(warning)
        for each in unfired.values():
            listener.on_warning(f"the fault '{each.key}: {each.target}' fired at no size")

    def _write(self, lines: Iterable[str]) -> None:
        written = list(lines)
        self._text += written
        self._listener.on_output(written)

    def _result(self, *, cut_short: bool) -> BenchResult:
        fidelity = self._sweep.fidelity
        is_complete = len(self.rows) == len(self._runs)
        result = BenchResult(
            ok=is_complete and not any(each.wrong for each in self.rows),
            cut_short=cut_short,
            name=self._sweep.name,
            topology=self._topology.name,
            ranks=self._sweep.ranks,
            seed=self._runs[0].seed,
            fidelity=fidelity.value,
            caveats=caveats_of(self._topology, fidelity),
            burst=burst_in_force(self._topology) if fidelity.has_frames else 1,
            library=self._topology.keys.library.value,
            rows=list(self.rows),
            errors=list(error_lines(self.failed.failures)) if self.failed else [],
            _lines=self._text.copy,
        )
        if self._comparison:
            summary = self._comparison.summary(self.rows)
            result.log = summary.log
            result.mean_error = summary.mean_error
            result.mean_error_from_1MiB = summary.mean_error_from_1MiB
            result.skipped = summary.skipped
        return result
