"""`fabriclab compare`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from fabriclab.cli.render.comparison import as_csv, as_text, title_of
from fabriclab.cli.render.progress import show_progress
from fabriclab.cli.render.streams import printable, stdout_to_stderr
from fabriclab.cli.shared.flags import assignments, parse_cores, parse_params, spell_flag, take_run_options
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.model.job_options import JobOptions, as_job_options
from fabriclab.orchestrator.experiments.compare.rows import Row, row_of
from fabriclab.orchestrator.experiments.compare.software import own_software, without_software
from fabriclab.orchestrator.experiments.compare.sweeps import JOB_KEYS, PARAM, combinations
from fabriclab.orchestrator.experiments.compare.trials import RowPlan, RowRunner, label_of
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.folder import COMPARE, save_document, unused_folder
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.faults.entries import parse_fault
from fabriclab.orchestrator.topology.loading.load import Topology, load_topology
from fabriclab.orchestrator.topology.planning.bursts import burst_note
from fabriclab.orchestrator.workers.placement import usable_cores

_MAX_SEEDS = 1_000


def run_compare(
    seeds: str | None,
    cores: str | None,
    as_json: bool,
    is_csv: bool,
    ranks: str | None,
    out: str | None,
    **flags: Any,
) -> bool:
    if as_json and is_csv:
        raise ConfigError("--json and --csv both go to stdout; leave one out")
    cases = list(_cases(ranks=None if str(ranks).strip().lower() == "all" else ranks, **flags))
    if ranks is None:
        _require_equal_ranks(cases)
    first = cases[0].run
    folder = unused_folder(out, spell_flag)
    with option("--seeds"):
        count = whole_number(1 if seeds is None else seeds, 1, min(_MAX_SEEDS, 2**64 - first.seed))
    # Workers have processes of their own, which fill the cores.
    at_once = parse_cores(cores, usual=1 if first.processes else usable_cores())
    _warn([(case.label, each) for case in cases for each in advice_on(case.run.topology)])
    _warn([(case.label, note) for case in cases if (note := burst_note(case.run.topology))])
    used = range(first.seed, first.seed + count)
    rows: list[Row] = []
    try:
        _run_rows(cases, used, at_once, rows)
    finally:
        # Whatever stopped the comparison, the rows that were finished are kept.
        if rows:
            _show(cases, rows, used, folder, as_json=as_json, is_csv=is_csv)
    return all(row.ok for row in rows)


def _show(
    cases: list[RowPlan], rows: list[Row], seeds: range, folder: Path | None, *, as_json: bool, is_csv: bool
) -> None:
    _warn([(label_of(row.topology, row.sweep), each) for row in rows for each in row.warnings])
    is_cut_short = len(rows) < len(cases)
    document = {
        "version": 1,
        "ok": all(row.ok for row in rows) and not is_cut_short,
        "cut_short": is_cut_short,
        "title": title_of(cases, seeds),
        "seeds": list(seeds),
        "rows": [asdict(row) for row in rows],
    }
    try:
        if folder:
            save_document(folder, COMPARE, document)
    finally:
        if as_json:
            click.echo(json.dumps(document, allow_nan=False))
        elif is_csv:
            click.echo(as_csv(rows), nl=False)
        else:
            click.echo("\n".join(as_text(cases, rows, seeds)))
    if is_cut_short:
        click.echo(f"warning: cut short after {len(rows):,} of {len(cases):,} rows", err=True)


class _Fabric(NamedTuple):
    """A row's topology, before it has been given its software and its job."""

    name: str
    sweep: dict[str, str]
    topology: Topology
    software: dict[str, int]
    is_bundled: bool


def _cases(
    topologies: Sequence[str],
    sweeps: Sequence[str],
    changes: Sequence[str],
    faults: Sequence[str],
    params: Sequence[str],
    keeps_software: bool,
    **flags: Any,
) -> Iterator[RowPlan]:
    options = take_run_options(flags)
    options = replace(options, workers=options.workers or 0)
    request = as_job_options({**flags, "params": parse_params(params)})
    swept = combinations(sweeps)
    _refuse_overruled(list(swept[0]), request, changes)
    fabrics = list(_fabrics(topologies, swept, changes, faults))
    # Files of the user's that all have the same costs are one way of giving them for every row.
    is_given_for_all = all(not each.is_bundled and each.software == fabrics[0].software for each in fabrics)
    for name, sweep, loaded, software, _ in fabrics:
        topology = loaded
        note = ""
        if software and keeps_software:
            note = "each with its own software costs"
        elif software and not is_given_for_all:
            topology = without_software(loaded, software)
            note = "without the topologies' software costs"
        own = [f"{key.removeprefix(PARAM)}={value}" for key, value in sweep.items() if key.startswith(PARAM)]
        of_job: dict[str, Any] = {key: sweep[key] for key in JOB_KEYS if key in sweep}
        with option(label_of(name, sweep)):
            wanted = as_job_options({**request, **of_job, "params": parse_params([*params, *own])})
            run = Run(topology, build_job_set(wanted, topology, spell_flag), options, spell_flag)
        yield RowPlan(name, sweep, run, note)


def _fabrics(
    topologies: Sequence[str], swept: list[dict[str, str]], changes: Sequence[str], faults: Sequence[str]
) -> Iterator[_Fabric]:
    for source, name in zip(topologies, _names(topologies), strict=True):
        for sweep in swept:
            keys = [key for key in sweep if key not in JOB_KEYS and not key.startswith(PARAM)]
            with option(label_of(name, sweep)):
                settings = assignments("--set", changes)
                settings += assignments("--sweep", [f"{key}={sweep[key]}" for key in keys])
                topology = load_topology(source, settings, [parse_fault(text, "--fault") for text in faults])
            is_bundled = catalog.find_topology(source) in catalog.topologies().values()
            yield _Fabric(name, sweep, topology, own_software(topology, settings), is_bundled)


def _names(topologies: Sequence[str]) -> list[str]:
    """Short, unless two files would then be confused."""
    stems = [Path(each).stem or each for each in topologies]
    return [stem if stems.count(stem) == 1 else each for stem, each in zip(stems, topologies, strict=True)]


def _refuse_overruled(keys: list[str], request: JobOptions, changes: Sequence[str]) -> None:
    given = {key.lower(): f"--set {key}" for key, _ in assignments("--set", changes)}
    given |= {key: spell_flag(key) for key in JOB_KEYS if request.get(key) is not None}
    given |= {PARAM + key: f"--param {key}" for key in request["params"] or {}}
    for key in keys:
        if key in given:
            raise ConfigError(f"--sweep {key} and {given[key]} set the same thing; leave one out")


def _require_equal_ranks(cases: list[RowPlan]) -> None:
    fewest, most = (pick(cases, key=lambda case: case.run.job_set.ranks) for pick in (min, max))
    if (ranks := fewest.run.job_set.ranks) != most.run.job_set.ranks:
        raise ConfigError(
            f"{fewest.label} has {ranks} ranks and {most.label} has {most.run.job_set.ranks}, so their jobs "
            f"differ; add --ranks {ranks}, or --ranks all to fill each fabric"
        )


def _run_rows(cases: list[RowPlan], seeds: range, cores: int, rows: list[Row]) -> None:
    """Adds each to `rows` as it is finished."""
    with stdout_to_stderr(), contextlib.closing(RowRunner(cases, seeds).by_case(cores)) as done:
        try:
            show_progress(f"0 of {len(cases):,} rows")
            for each in done:
                rows.append(row_of(*each))
                show_progress(f"{len(rows):,} of {len(cases):,} rows")
        finally:
            show_progress("")


def _warn(warnings: list[tuple[str, str]]) -> None:
    for label, warning in warnings:
        click.echo(printable(f"warning: {label}: {warning}"), err=True)
