"""One row before it runs: a job on a topology, how the job is run, and where its failures come from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fabriclab.orchestrator.experiments.availability.rows import Row, row_of, seed_record
from fabriclab.orchestrator.experiments.availability.sources import OutageSource
from fabriclab.orchestrator.experiments.availability.states import StateTimer
from fabriclab.orchestrator.experiments.availability.timeline import History, Policy, live_through


@dataclass(frozen=True, kw_only=True)
class Case:
    topology: str
    sweep: dict[str, str]
    timer: StateTimer
    is_default_job: bool
    policy: Policy
    source: OutageSource

    def run(
        self, period: int, seeds: Sequence[int], on_time: Callable[[int, int], None]
    ) -> tuple[Row, History]:
        """The row, and the history of the first seed. `on_time` is told the seed and its time."""

        def history_of(seed: int) -> History:
            outages = self.source.during(period, seed)
            return live_through(outages, period, self.timer, self.policy, functools.partial(on_time, seed))

        first = history_of(seeds[0])
        by_seed = [seed_record(seeds[0], first), *(seed_record(seed, history_of(seed)) for seed in seeds[1:])]
        row = row_of(
            self.topology,
            self.sweep,
            self.timer,
            self.policy,
            is_default_job=self.is_default_job,
            by_seed=by_seed,
            first=first,
        )
        return row, first
