"""The figures of one row. One that is not known is None, never 0."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.flows import FlowsProgram
from fabriclab.orchestrator.experiments.compare.script_figures import ScriptFigures, script_figures
from fabriclab.orchestrator.experiments.compare.trials import RowPlan, RowRun
from fabriclab.orchestrator.results.result import LlmRecord, percentiles
from fabriclab.orchestrator.run.modelled import caveats_of
from fabriclab.orchestrator.topology.analysis.bill_of_materials import bill_of, cabled_rate


@dataclass(frozen=True)
class RowError:
    """That of the first seed that failed."""

    type: str
    message: str
    seed: int
    failed_seeds: int


@dataclass(kw_only=True)
class LlmFigures:
    """Those of a training step, as means over the seeds. The times add up to the step."""

    dp: int
    tokens_per_s: float
    compute_us: float
    imbalance_us: float
    bubble_us: float
    exposed_tp_us: float
    exposed_pp_us: float
    exposed_dp_us: float
    exposed_cp_us: float
    exposed_ep_us: float
    paused_us: float
    memory_bytes: int
    fits: bool | None


@dataclass(kw_only=True)
class Row:
    topology: str
    sweep: dict[str, str]
    ok: bool
    ranks: int
    # Of the fabric's xPUs, leaving its spares aside.
    share: float
    algorithms: list[str]
    cabled_Gbps_per_xpu: float
    Gbps_per_xpu: float | None = None
    time_us: float | None = None
    time_min_us: float | None = None
    time_max_us: float | None = None
    spread: float | None = None
    step_us: float | None = None
    p99_us: float | None = None
    busbw_GBps: float | None = None
    clean_time_us: float | None = None
    slowdown: float | None = None
    pauses: float | None = None
    marks: float | None = None
    drops: float | None = None
    trims: float | None = None
    peak_queue_bytes: int | None = None
    watts: float | None
    cost: float | None
    optics_watts: float | None
    optics_cost: float | None
    watts_per_GBps: float | None = None
    cost_per_GBps: float | None = None
    joules_per_step: float | None = None
    cost_us_per_step: float | None = None
    failures_per_year: float | None
    unpriced_cables: int
    digests: list[str | None]
    warnings: list[str]
    error: RowError | None
    fidelity: str
    caveats: list[str]
    # The price of the ranks' xPUs, and the cost of a step with those and their part of the fabric.
    xpus_cost: float | None = None
    cost_us_per_step_with_xpus: float | None = None
    llm: LlmFigures | None = None
    script: ScriptFigures | None = None


def row_of(case: RowPlan, trials: list[RowRun], clean: list[RowRun]) -> Row:
    topology = case.run.topology
    job_set = case.run.job_set
    bill = bill_of(topology)
    error = _error(trials, "") or _error(clean, "without the faults: ")
    working = [xpu for job in job_set.jobs if not job.background for xpu in job.members]
    row = Row(
        topology=case.topology,
        sweep=case.sweep,
        ok=error is None,
        ranks=job_set.ranks,
        share=min(1, job_set.ranks / (topology.wiring.xpus - topology.wiring.spares)),
        algorithms=sorted({each for trial in trials for each in trial.algorithms}),
        cabled_Gbps_per_xpu=cabled_rate(topology, working) / 1e9,
        watts=bill.total.watts,
        cost=bill.total.cost,
        optics_watts=bill.optics.watts if bill.optics else None,
        optics_cost=bill.optics.cost if bill.optics else None,
        failures_per_year=bill.total.failures_per_year,
        unpriced_cables=bill.unpriced_cables,
        digests=[trial.digest for trial in trials],
        warnings=_warnings(trials),
        error=error,
        fidelity=case.run.fidelity.value,
        caveats=caveats_of(topology, case.run.fidelity, has_scripts=case.run.job_set.runs_scripts),
        xpus_cost=_product(topology.keys.xpu.price, job_set.ranks),
    )
    if clean and not any(trial.error for trial in clean):
        row.clean_time_us = statistics.fmean(trial.time_us for trial in clean)
    _add_congestion(row, trials)
    # A mean over just the seeds that succeeded would flatter the fabric.
    if row.ok:
        _add_times(row, job_set, trials)
        _add_rates(row, job_set)
        row.script = script_figures([trial.script for trial in trials if trial.script])
        row.llm = _llm_figures([trial.llm for trial in trials if trial.llm])
    return row


def _llm_figures(records: list[LlmRecord]) -> LlmFigures | None:
    if not records:
        return None

    def exposed(kind: str) -> float:
        return statistics.fmean(record.exposed_us[kind] for record in records)

    first = records[0]
    step_us = statistics.fmean(record.step_us for record in records)
    return LlmFigures(
        dp=first.layout.dp,
        tokens_per_s=first.tokens_per_s * (_ratio(first.step_us, step_us) or 1),
        compute_us=first.compute_us,
        imbalance_us=first.imbalance_us,
        bubble_us=first.bubble_us,
        exposed_tp_us=exposed("tp"),
        exposed_pp_us=exposed("pp"),
        exposed_dp_us=exposed("dp"),
        exposed_cp_us=exposed("cp"),
        exposed_ep_us=exposed("ep"),
        paused_us=statistics.fmean(record.paused_us for record in records),
        memory_bytes=first.memory_bytes,
        fits=first.fits,
    )


def _error(trials: list[RowRun], prefix: str) -> RowError | None:
    failed = [(trial.seed, trial.error) for trial in trials if trial.error]
    if not failed:
        return None
    seed, error = failed[0]
    return RowError(type=error.type, message=prefix + error.message, seed=seed, failed_seeds=len(failed))


def _warnings(trials: list[RowRun]) -> list[str]:
    """Those of the first seed that has any, since the others' differ only in their times."""
    warned = [trial for trial in trials if trial.warnings]
    if not warned or len(trials) == 1:
        return trials[0].warnings
    which = f"seed {warned[0].seed}; {len(warned)} of {len(trials)} seeds had warnings"
    return [f"{each} ({which})" for each in warned[0].warnings]


def _add_congestion(row: Row, trials: list[RowRun]) -> None:
    """A row that failed has these figures too, since they often say why."""
    runs = [trial.congestion for trial in trials if trial.congestion]
    if len(runs) < len(trials):
        return
    row.pauses = statistics.fmean(run.pauses for run in runs)
    row.marks = statistics.fmean(run.marks for run in runs)
    row.drops = statistics.fmean(run.drops for run in runs)
    row.trims = statistics.fmean(run.trims for run in runs)
    row.peak_queue_bytes = max(run.peak_queue_bytes for run in runs)


def _add_times(row: Row, job_set: JobSet, trials: list[RowRun]) -> None:
    times = [trial.time_us for trial in trials]
    row.time_us = statistics.fmean(times)
    row.time_min_us = min(times)
    row.time_max_us = max(times)
    row.spread = _ratio(max(times) - min(times), row.time_us) if len(times) > 1 else None
    # A job that ended before any fault says nothing of what one does.
    if any(trial.met_a_fault for trial in trials):
        row.slowdown = _ratio(row.time_us, row.clean_time_us)
    if any(job.program.has_free_computing for job in job_set.jobs):
        row.caveats = [*row.caveats, "computing is free without --compute-rate, so there is no step time"]
        return
    steps = [step for trial in trials for step in _steps(job_set, trial)]
    row.step_us = statistics.fmean(steps)
    row.p99_us = percentiles(steps, 99)["p99_us"]


def _steps(job_set: JobSet, trial: RowRun) -> list[float]:
    """A job that marks no steps is one step."""
    program = job_set.lone_program
    if isinstance(program, FlowsProgram):
        return [trial.time_us - min(flow.start for flow in program.flows) / 1e6]
    return trial.steps_us or [trial.time_us]


def _add_rates(row: Row, job_set: JobSet) -> None:
    watts = _product(row.watts, row.share)
    cost = _product(row.cost, row.share)
    step_us = row.step_us
    row.joules_per_step = _product(watts, _ratio(step_us, 1e6))
    row.cost_us_per_step = _product(cost, step_us)
    if cost is not None and row.xpus_cost is not None:
        row.cost_us_per_step_with_xpus = _product(cost + row.xpus_cost, step_us)
    job = job_set.lone_job
    if job is None:
        return
    if rate := _ratio(job.program.payload_per_rank(job.ranks), _product(step_us, 1000)):
        row.Gbps_per_xpu = 8 * rate
        row.busbw_GBps = rate * job.program.bus_factor(job.ranks)
        together = row.busbw_GBps * job.ranks
        row.watts_per_GBps = _ratio(watts, together)
        row.cost_per_GBps = _ratio(cost, together)


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _product(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one * other
