"""The notes under the figures of `fabriclab availability`: the job, the failures and what is assumed."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.api.render.availability import duration
from fabriclab.core.parsing import Spelling
from fabriclab.core.units import DAY, SECOND
from fabriclab.core.wording import count
from fabriclab.orchestrator.experiments.availability.case import Case
from fabriclab.orchestrator.experiments.availability.default_job import (
    DEFAULT_ALGORITHM,
    nccl_algorithm_of,
    wants_rings,
)
from fabriclab.orchestrator.experiments.availability.fault_trace import FaultTrace
from fabriclab.orchestrator.experiments.availability.rates import BY_OPTICS, NEVER, Rate, Rates
from fabriclab.orchestrator.experiments.availability.rows import Row
from fabriclab.orchestrator.experiments.availability.sources import TracedOutages
from fabriclab.orchestrator.experiments.availability.timeline import Loss


def job_notes(cases: list[Case], rows: list[Row], spell: Spelling) -> Iterator[str]:
    if rows[0].is_default_job:
        are_servers = all(case.timer.topology.wiring.server_of for case in cases)
        model = "an LLM" if "llama3-8b" not in rows[0].job else "Llama 3 8B"
        yield (
            f"No job was named, so it trains {model}, data-parallel over the "
            f"{'servers' if are_servers else 'servers or xPUs'} that are not spare."
        )
        key, algorithm = DEFAULT_ALGORITHM
        if {nccl_algorithm_of(case.timer.topology) for case in cases} - {None} == {algorithm}:
            yield f"It runs with {key}={algorithm}, so that its step hardly changes with its size."
        if any(
            wants_rings(case.timer.topology) and case.timer.options.get("algo") == "ring" for case in cases
        ):
            yield "Under ecmp it runs in rings, whose flows collide least."
    if len(rows) > 1:
        job = "The job" if len({each.job for each in rows}) == 1 else "The first row's job"
        yardstick = "tokens/s" if all(each.tokens_per_s is not None for each in rows) else "step"
        yield (
            f"{job} is {rows[0].job}. Each row's goodput is a share of its own healthy speed, "
            f"so compare their {yardstick} too."
        )
    for case, each in zip(cases, rows, strict=True):
        if idle := case.timer.topology.wiring.xpus - each.ranks - each.spares:
            yield f"{each.label} has {count(idle, 'xPU')} besides, which neither train nor stand in."
    if len({_policy(each) for each in rows}) == 1:
        yield _policy(rows[0])
    if len(rows) == 1 and (best := rows[0].best_checkpoint_every_s):
        yield f"For stops this frequent, Young and Daly's interval between checkpoints is {duration(best)}."
    if all(not each.spares and 2 * each.lost[Loss.WAITING] > sum(each.lost.values()) for each in rows):
        yield (
            "With no spares, the job waits for the repair of every xPU; "
            f"try {spell('spare_servers')} or {spell('spares')}."
        )


def _policy(row: Row) -> str:
    return (
        f"A checkpoint takes {duration(row.checkpoint_cost_s)} after every "
        f"{duration(row.checkpoint_every_s)} of training, a restart takes {duration(row.restart_s)}, "
        f"and calls time out after {duration(row.timeout_s)}."
    )


def rate_notes(rates: Rates) -> Iterator[str]:
    failing = {cause: rate for cause, rate in rates.items() if rate.mtbf != NEVER}
    for is_default in (False, True):
        listed = ", ".join(
            f"{cause} {_mtbf(rate)}" for cause, rate in failing.items() if rate.is_default is is_default
        )
        if listed and is_default:
            yield (
                f"Default times between the failures of one part: {listed}. They come partly from Llama 3's "
                "training run, and the default repair times from a public trace of faults."
            )
        elif listed:
            yield f"Your times between the failures of one part: {listed}."
    if not failing:
        yield "With these rates, nothing ever fails."


def _mtbf(rate: Rate) -> str:
    assert isinstance(rate.mtbf, int) or rate.mtbf == BY_OPTICS
    return duration(rate.mtbf / SECOND) if isinstance(rate.mtbf, int) else "by its optics"


def trace_notes(trace: FaultTrace, cases: list[Case], period: int) -> Iterator[str]:
    length = f"{trace.length / DAY:,.1f} days"
    yield (
        f"The failures are those of {trace.path.name}, which has {count(len(trace.faults), 'fault')} "
        f"in {length}. It is replayed once, since no seed changes it."
    )
    if period > trace.length + DAY:
        yield f"The trace ends after {length}, so nothing fails in the rest of the period."
    for case in cases:
        source = case.source
        assert isinstance(source, TracedOutages)
        if source.has_own_names:
            yield "The trace's servers are taken for host0, host1 and so on, in the order of their names."
        if source.servers_needed and not source.has_servers:
            yield f"{case.topology} has no servers, so each server of the trace is taken for one xPU."
        if source.left_out:
            yield (
                f"{case.topology} has {len(source.servers):,} of the trace's {source.servers_needed:,} "
                f"servers, which leaves out {count(source.left_out, 'fault')}; "
                "raise shape.xpus to replay them all."
            )
