"""What the histories of one job on one topology come to, over all seeds."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from fabriclab.core.units import DAY, HOUR, SECOND, US
from fabriclab.nodes.workloads.llm import Llm
from fabriclab.orchestrator.experiments.availability.outages import Cause
from fabriclab.orchestrator.experiments.availability.states import StateTimer
from fabriclab.orchestrator.experiments.availability.timeline import History, Incident, Loss, Policy
from fabriclab.orchestrator.experiments.compare.trials import label_of
from fabriclab.orchestrator.results.json_fields import NOT_IN_JSON
from fabriclab.orchestrator.results.result import Counts

_POINTS_OF_A_CURVE = 400


@dataclass(frozen=True, kw_only=True)
class IncidentRecord:
    # It counts from 1, in the order of time.
    number: int
    day: float
    cause: str
    part: str
    note: str
    # None if it is never repaired.
    repair_hours: float | None
    effect: str
    lost_hours: float


@dataclass(frozen=True, kw_only=True)
class SeedRecord:
    seed: int
    goodput: float
    failures: int
    stops: int
    stops_while_down: int
    checkpoints: int
    moves: int
    most_spares_used: int
    # In hours, by what the time went to, and by the kind of failure that is blamed for it.
    lost: Counts
    lost_by_failure: Counts
    failures_by_kind: Counts
    # Pairs of a day and the hours lost by then, for the plot.
    curve: list[tuple[float, float]] = field(repr=False, metadata=NOT_IN_JSON)


@dataclass(frozen=True, kw_only=True)
class Spread:
    min: float
    max: float
    # None with a single seed.
    stdev: float | None


@dataclass(frozen=True, kw_only=True)
class Row:
    """Its counts and hours are means over the seeds."""

    topology: str
    sweep: dict[str, str]
    job: str
    is_default_job: bool
    ranks: int
    spares: int
    step_us: float
    checkpoint_every_s: float
    checkpoint_cost_s: float
    restart_s: float
    timeout_s: float
    cordon: bool
    goodput: float
    goodput_spread: Spread
    # As a share of the time of the ranks and the spares together.
    goodput_with_spares: float
    # Those of the steps that were kept, over the whole period. None unless the job trains an LLM.
    tokens_per_s: float | None
    failures: float
    stops: float
    stops_while_down: float
    # The restarts that the job made of its own accord, to be faster.
    moves: float
    lost: Counts
    lost_by_failure: Counts
    failures_by_kind: Counts
    # Young and Daly's interval for these stops. None if there were none.
    best_checkpoint_every_s: float | None
    states_timed: int
    by_seed: list[SeedRecord]
    # Those of the first seed.
    incidents: list[IncidentRecord]

    @property
    def label(self) -> str:
        return label_of(self.topology, self.sweep)


def seed_record(seed: int, history: History) -> SeedRecord:
    blamed: Counter[Cause] = Counter()
    for incident in history.incidents:
        blamed[incident.outage.cause] += incident.lost
    failures = Counter(incident.outage.cause for incident in history.incidents)
    stride = math.ceil(len(history.curve) / _POINTS_OF_A_CURVE)
    curve = [*history.curve[:-1:stride], history.curve[-1]]
    return SeedRecord(
        seed=seed,
        goodput=history.goodput,
        failures=len(history.incidents),
        stops=history.stops,
        stops_while_down=history.stops_while_down,
        checkpoints=history.checkpoints,
        moves=history.moves,
        most_spares_used=history.most_spares_used,
        lost=Counts({loss.value: history.lost[loss] / HOUR for loss in Loss}),
        lost_by_failure=Counts({cause.value: blamed[cause] / HOUR for cause in Cause}),
        failures_by_kind=Counts({cause.value: failures[cause] for cause in Cause}),
        curve=[(time / DAY, lost / HOUR) for time, lost in curve],
    )


def incident_record(number: int, incident: Incident) -> IncidentRecord:
    outage = incident.outage
    return IncidentRecord(
        number=number,
        day=outage.start / DAY,
        cause=outage.cause.value,
        part=outage.part.name,
        note=outage.note,
        repair_hours=None if outage.end is None else (outage.end - outage.start) / HOUR,
        effect=incident.effect.value,
        lost_hours=incident.lost / HOUR,
    )


def row_of(
    topology: str,
    sweep: dict[str, str],
    timer: StateTimer,
    policy: Policy,
    *,
    is_default_job: bool,
    by_seed: list[SeedRecord],
    first: History,
) -> Row:
    job = timer.job
    goodputs = [each.goodput for each in by_seed]
    goodput = statistics.fmean(goodputs)
    lost = _means(each.lost for each in by_seed)
    stops = statistics.fmean(each.stops for each in by_seed)
    stops_while_down = statistics.fmean(each.stops_while_down for each in by_seed)
    best_interval = young_and_daly(first.period / stops, policy.checkpoint_cost) / SECOND if stops else None
    return Row(
        topology=topology,
        sweep=sweep,
        job=job.program.describe(),
        is_default_job=is_default_job,
        ranks=job.ranks,
        spares=job.spares,
        step_us=timer.healthy_step / US,
        checkpoint_every_s=policy.checkpoint_every / SECOND,
        checkpoint_cost_s=policy.checkpoint_cost / SECOND,
        restart_s=policy.restart / SECOND,
        timeout_s=policy.timeout / SECOND,
        cordon=policy.cordon,
        goodput=goodput,
        goodput_spread=Spread(
            min=min(goodputs), max=max(goodputs), stdev=statistics.stdev(goodputs) if goodputs[1:] else None
        ),
        goodput_with_spares=goodput * job.ranks / len(job.xpus),
        tokens_per_s=_tokens_per_s(timer, goodput),
        failures=statistics.fmean(each.failures for each in by_seed),
        stops=stops,
        stops_while_down=stops_while_down,
        moves=statistics.fmean(each.moves for each in by_seed),
        lost=lost,
        lost_by_failure=_means(each.lost_by_failure for each in by_seed),
        failures_by_kind=_means(each.failures_by_kind for each in by_seed),
        best_checkpoint_every_s=best_interval,
        states_timed=timer.states_timed,
        by_seed=by_seed,
        incidents=[incident_record(number, each) for number, each in enumerate(first.incidents, 1)],
    )


def _tokens_per_s(timer: StateTimer, goodput: float) -> float | None:
    program = timer.job.program
    if not isinstance(program, Llm):
        return None
    return goodput * program.layout.global_batch * program.layout.seq * SECOND / timer.healthy_step


def young_and_daly(mtbf: float, checkpoint_cost: float) -> float:
    """The training between checkpoints that loses least: Young's square root, with Daly's higher terms."""
    share = checkpoint_cost / (2 * mtbf)
    if share >= 1:
        return mtbf
    return math.sqrt(2 * checkpoint_cost * mtbf) * (1 + math.sqrt(share) / 3 + share / 9) - checkpoint_cost


def _means(tables: Iterable[Counts]) -> Counts:
    listed = list(tables)
    return Counts({key: statistics.fmean(each[key] for each in listed) for key in listed[0]})
