"""Measures the jobs' steps while they run, as an operator's dashboard would, and holds them to a target."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fabriclab.core.units import format_time
from fabriclab.model.management import DeviceSummary
from fabriclab.nodes.job import Job
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.topology.keys.firmware_keys import LatencyTarget
from fabriclab.runtime.protocol import Read, Summaries


class Measurement(NamedTuple):
    job: str
    is_only_job: bool
    steps: int
    percentile: int
    time: int
    bound: int

    @property
    def is_met(self) -> bool:
        return self.time <= self.bound

    def __str__(self) -> str:
        against = f"{'within' if self.is_met else 'above'} the target of {format_time(self.bound)}"
        whose = "" if self.is_only_job else f" of {self.job}"
        return f"p{self.percentile}{whose} was {format_time(self.time)}, {against}"


class Sample(NamedTuple):
    # Empty until every job that is watched has ended enough steps, unless one has missed already.
    measurements: list[Measurement]
    # By name, the bytes that each living NIC and switch has sent since it last started.
    sent_bytes: dict[str, int]


class LatencyGauge:
    def __init__(self, clock: Clock, rank_table: RankTable) -> None:
        self._clock = clock
        self._rank_table = rank_table

    def read(self, target: LatencyTarget, since: int, now: int) -> Sample:
        """Only the steps that began on every rank at `since` or later count."""
        answers = self._clock.ask_all(Read(now), Summaries)
        summaries = {device.name: device for answer in answers for device in answer.devices}
        sent_bytes = {
            name: sum(port.sent_bytes for port in device.reading.ports) for name, device in summaries.items()
        }
        running = set(self._rank_table.running())
        measurements: list[Measurement] = []
        is_complete = True
        for job in self._rank_table.job_set.jobs:
            if not target.watches(job.name, is_background=job.background):
                continue
            durations = _durations(job, running, summaries, since)
            if len(durations) >= target.steps:
                measurements += self._measure(job, durations, target)
            elif not running.isdisjoint(job.xpus):
                is_complete = False
        has_missed = not all(each.is_met for each in measurements)
        return Sample(measurements if is_complete or has_missed else [], sent_bytes)

    def _measure(self, job: Job, durations: list[int], target: LatencyTarget) -> Iterator[Measurement]:
        """The percentiles are by nearest rank, as those of a result are."""
        ordered = sorted(durations)
        for share, bound in target.bounds.items():
            yield Measurement(
                job=job.name,
                is_only_job=not self._rank_table.job_set.is_job_file,
                steps=len(ordered),
                percentile=share,
                time=ordered[math.ceil(share * len(ordered) / 100) - 1],
                bound=bound,
            )


def _durations(
    job: Job, running: Collection[int], summaries: dict[str, DeviceSummary], since: int
) -> list[int]:
    """Of the steps that all the job's running ranks have ended. Each is as long as on its slowest rank."""
    ranks = [summaries.get(f"xpu{xpu}") for xpu in job.xpus if xpu in running]
    durations = []
    for spans in zip(*(rank.steps for rank in ranks if rank and rank.steps), strict=False):
        timed = [span for span in spans if span]
        if timed and min(start for start, _ in timed) >= since:
            durations.append(max(end - start for start, end in timed))
    return durations
