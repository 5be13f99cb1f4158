"""`fabriclab.compare`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from fabriclab.api.inputs import (
    KeyChange,
    assignments,
    checked_source,
    is_bundled,
    names_of,
    read_changes,
    read_cores,
    read_faults,
    read_fidelity,
    read_job_keys,
    read_out_folder,
    read_params,
    read_run_options,
    sweep_texts,
)
from fabriclab.api.keywords import (
    Assignments,
    FidelityKeywords,
    Number,
    as_list,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.comparison import as_csv, as_text, flat_row, title_of
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError, DoesNotDivide
from fabriclab.core.parsing import option, whole_number
from fabriclab.model.job_options import JobOptions, PathName, as_job_options, is_msccl_file
from fabriclab.model.nccl import Library
from fabriclab.model.schedule import Schedule
from fabriclab.nodes.job_kinds.collective import USUAL_DTYPE, USUAL_SIZE
from fabriclab.numerics.dtypes import item_size, parse_dtype
from fabriclab.orchestrator.experiments.compare.rows import Row, row_of
from fabriclab.orchestrator.experiments.compare.software import levelled, software_costs
from fabriclab.orchestrator.experiments.compare.sweeps import JOB_KEYS, PARAM, combinations
from fabriclab.orchestrator.experiments.compare.trials import RowPlan, RowRunner, SkippedRow, label_of
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.jobs.msccl import msccl_file, options_settled_by
from fabriclab.orchestrator.records.folder import COMPARE, save_document
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.progress import describe_time_left
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.loading.load import Source, Topology, load_topology
from fabriclab.orchestrator.topology.planning.bursts import burst_note
from fabriclab.orchestrator.workers.placement import usable_cores

_MAX_SEEDS = 1_000
_SECONDS_BETWEEN_UPDATES = 0.2


class CompareKeywords(FidelityKeywords, JobOptions, total=False):
    """Each means what the flag of the same name does."""


@dataclass(kw_only=True, repr=False)
class CompareResult(CommandResult):
    ok: bool
    cut_short: bool
    title: str
    seeds: list[int]
    fidelity: str
    rows: list[Row]
    skipped: list[SkippedRow]

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        """The rows have the columns of `--csv`, with one for each key that was swept."""
        if table in (None, "rows"):
            return [flat_row(each) for each in self.rows]
        return super().records(table)

    def to_csv(self) -> str:
        return as_csv(self.rows)


@takes(CompareKeywords)
def compare(
    topologies: Source | Sequence[Source],
    *,
    sweep: Assignments | None = None,
    seeds: Number = 1,
    own_software: bool = False,
    cores: Number | None = None,
    out: PathName | None = None,
    listener: Listener = PYTHON,
    **options: Unpack[CompareKeywords],
) -> CompareResult:
    """Runs one job on each topology, and sets speed beside power and cost.

    `sweep` maps a topology key, `size`, `algo` or `param.NAME` to its values, and each gets a row.
    """
    sources = [checked_source(each) for each in as_list(topologies)]
    if not sources:
        raise ConfigError("topologies: is empty; name one or more")
    swept = combinations(sweep_texts(sweep), listener.spell("sweep"))
    with listener.long_work("planning the rows"):
        planned = list(_plan_rows(sources, swept, options, listener, keeps_software=own_software))
    cases = [each for each in planned if isinstance(each, RowPlan)]
    skipped = [each for each in planned if isinstance(each, SkippedRow)]
    if not cases:
        raise ConfigError(f"{label_of(skipped[0].topology, skipped[0].sweep)}: {skipped[0].reason}")
    if options.get("ranks") is None:
        _require_equal_ranks(cases, listener.spell("ranks"))
    first = cases[0].run
    folder = read_out_folder(out, listener)
    with option(listener.spell("seeds")):
        seed_count = whole_number(seeds, 1, min(_MAX_SEEDS, 2**64 - first.seed))
    # Workers have processes of their own, which fill the cores.
    at_once = read_cores(cores, listener, usual=1 if first.processes else usable_cores())
    _advise(cases, listener)

    seed_range = range(first.seed, first.seed + seed_count)
    rows: list[Row] = []
    try:
        _run_rows(cases, seed_range, at_once, rows, listener)
    finally:
        # Whatever stopped the comparison, the rows that were finished are kept.
        if rows:
            result = _conclude(cases, rows, skipped, seeds=seed_range, folder=folder, listener=listener)
    return result


def _conclude(
    cases: list[RowPlan],
    rows: list[Row],
    skipped: list[SkippedRow],
    *,
    seeds: range,
    folder: Path | None,
    listener: Listener,
) -> CompareResult:
    cut_short = len(rows) < len(cases)
    for each in rows:
        for warning in each.warnings:
            listener.on_remark(f"warning: {label_of(each.topology, each.sweep)}: {warning}")
    result = CompareResult(
        ok=all(each.ok for each in rows) and not cut_short,
        cut_short=cut_short,
        title=title_of(cases, seeds),
        seeds=list(seeds),
        fidelity=rows[0].fidelity,
        rows=rows,
        skipped=skipped,
        _lines=list(as_text(cases, rows, seeds, skipped)).copy,
    )
    try:
        if folder:
            save_document(folder, COMPARE, result.to_json())
    finally:
        listener.on_result(result)
    if cut_short:
        listener.on_remark(f"warning: cut short after {len(rows):,} of {len(cases):,} rows")
    return result


class _RowTopology(NamedTuple):
    """A row's topology, before it has been given its software and its job."""

    name: str
    sweep: dict[str, str]
    topology: Topology
    software: list[dict[str, int]]
    is_bundled: bool


def _plan_rows(
    sources: Sequence[Source],
    swept: list[dict[str, str]],
    options: Mapping[str, Any],
    listener: Listener,
    *,
    keeps_software: bool,
) -> Iterator[RowPlan | SkippedRow]:
    run_options = read_run_options(options, usual_workers=0)
    fidelity = read_fidelity(options.get("fidelity"), listener)
    job = read_job_keys(options, listener)
    job |= _settled_by_msccl_files(job, swept, listener)
    if str(job.get("ranks")).strip().lower() == "all":
        del job["ranks"]
    # Every row reads the faults anew, which a generator would not allow.
    options = {**options, "faults": as_list(options.get("faults"))}
    _refuse_overruled(list(swept[0]), job, read_changes(options, listener), listener)
    fabrics = list(_row_topologies(sources, swept, options, listener))
    libraries = {each.topology.keys.library for each in fabrics}
    is_library_swept = any(key.lower() == "library" for key in swept[0])
    drops_library = len(libraries) > 1 and not (keeps_software or is_library_swept)
    if drops_library:
        fabrics = list(_row_topologies(sources, swept, options, listener, after=["library=none"]))
    # Files of the user's that all have the same costs are one way of giving them for every row.
    is_given_for_all = all(not each.is_bundled and each.software == fabrics[0].software for each in fabrics)
    for fabric in fabrics:
        topology = levelled(fabric.topology, keeps_own=keeps_software or is_given_for_all)
        note = ""
        if drops_library:
            note = "with no library, since not all have one, and without the topologies' software costs"
        elif libraries == {Library.NCCL}:
            note = "with library nccl"
        elif (fabric.software or len(libraries) > 1) and keeps_software:
            note = "each with its own software costs"
        elif fabric.software and not is_given_for_all:
            note = "without the topologies' software costs"
        with option(label_of(fabric.name, fabric.sweep)):
            try:
                job_set = build_job_set(
                    _job_of_row(job, fabric.sweep, listener), topology, listener.spell, fidelity=fidelity
                )
            except DoesNotDivide as error:
                if not fabric.sweep:
                    raise
                yield SkippedRow(fabric.name, fabric.sweep, str(error))
                continue
            if job_set.schedule is Schedule.HOSTILE:
                raise ConfigError("schedule: times mean nothing under a hostile one; leave it out to compare")
            run = Run(topology, job_set, run_options, listener.spell)
        yield RowPlan(fabric.name, fabric.sweep, run, note)


def _settled_by_msccl_files(
    job: Mapping[str, Any], swept: list[dict[str, str]], listener: Listener
) -> dict[str, Any]:
    """An algorithm that is compared with an MSCCL file must run the same job as that does."""
    algos = dict.fromkeys(sweep.get("algo", job.get("algo")) for sweep in swept)
    algo = next(filter(is_msccl_file, algos), None)
    if algo is None:
        return {}
    if str(job.get("ranks")).strip().lower() == "all":
        raise ConfigError(f"{listener.spell('ranks')}: {algo} is for a fixed number of ranks; leave it out")
    settled = options_settled_by(algo, job)
    if len(algos) > 1 and "size" not in swept[0] and job.get("size") is None and job.get("workload") is None:
        with option(listener.spell("dtype")):
            element = item_size(parse_dtype(str(job.get("dtype") or USUAL_DTYPE)))
        file = msccl_file(algo)
        assert file
        settled["size"] = file.usual_size(USUAL_SIZE, element)
    return settled


def _job_of_row(job: Mapping[str, Any], sweep: dict[str, str], listener: Listener) -> JobOptions:
    texts = [f"{key.removeprefix(PARAM)}={value}" for key, value in sweep.items() if key.startswith(PARAM)]
    params = job.get("params", {}) | read_params(texts, listener)
    swept = {key: sweep[key] for key in JOB_KEYS if key in sweep}
    return as_job_options({**job, **swept, "params": params})


def _row_topologies(
    sources: Sequence[Source],
    swept: list[dict[str, str]],
    options: Mapping[str, Any],
    listener: Listener,
    after: Sequence[str] = (),
) -> Iterator[_RowTopology]:
    for source, name in zip(sources, names_of(sources), strict=True):
        for sweep in swept:
            keys = [key for key in sweep if key not in JOB_KEYS and not key.startswith(PARAM)]
            with option(label_of(name, sweep)):
                changes = read_changes(options, listener)
                changes += assignments(listener.spell("sweep"), [f"{key}={sweep[key]}" for key in keys])
                changes += assignments(listener.spell("set"), after)
                topology = load_topology(source, changes, read_faults(options, listener))
            yield _RowTopology(name, sweep, topology, software_costs(topology), is_bundled(source))


def _refuse_overruled(
    swept_keys: list[str], job: Mapping[str, Any], changes: list[KeyChange], listener: Listener
) -> None:
    spell = listener.spell
    given = {key.lower(): f"{spell('set')} {key}" for key, _ in changes}
    given |= {key: spell(key) for key in JOB_KEYS if key in job}
    given |= {f"{PARAM}{key}": f"{spell('params')} {key}" for key in job.get("params", {})}
    for key in swept_keys:
        if key in given:
            raise ConfigError(f"{spell('sweep')} {key} and {given[key]} set the same thing; leave one out")


def _require_equal_ranks(cases: list[RowPlan], name: str) -> None:
    fewest = min(cases, key=lambda case: case.run.job_set.ranks)
    most = max(cases, key=lambda case: case.run.job_set.ranks)
    ranks = fewest.run.job_set.ranks
    if ranks != most.run.job_set.ranks:
        raise ConfigError(
            f"{fewest.label} has {ranks} ranks and {most.label} has {most.run.job_set.ranks}, so their jobs "
            f"differ; add {name} {ranks}, or {name} all to fill each fabric"
        )


def _advise(cases: list[RowPlan], listener: Listener) -> None:
    for case in cases:
        topology = case.run.topology
        for advice in advice_on(topology):
            if advice in topology.notes:
                listener.on_warning(f"{case.label}: {advice}")
            else:
                listener.on_remark(f"warning: {case.label}: {advice}")
    for case in cases:
        if case.run.fidelity.has_frames and (note := burst_note(case.run.topology)):
            listener.on_remark(f"warning: {case.label}: {note}")


def _run_rows(cases: list[RowPlan], seeds: range, cores: int, rows: list[Row], listener: Listener) -> None:
    """Adds each to `rows` as it is finished."""
    started = time.monotonic()
    next_update = started

    def show_progress() -> None:
        nonlocal next_update
        if (wall := time.monotonic()) >= next_update:
            next_update = wall + _SECONDS_BETWEEN_UPDATES
            left = describe_time_left(runner.share_done, wall - started)
            listener.on_progress(f"{len(rows):,} of {len(cases):,} rows, {wall - started:.0f} s wall{left}")

    runner: RowRunner = RowRunner(cases, seeds, show_progress)
    with listener.running_programs(), contextlib.closing(runner.by_case(cores)) as done:
        try:
            show_progress()
            for case, trials, clean in done:
                rows.append(row_of(case, trials, clean))
                show_progress()
        finally:
            listener.on_progress("")
