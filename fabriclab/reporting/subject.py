"""What a report or a trace is made from: a run folder, or a cluster's answer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec

from fabriclab.core.units import US
from fabriclab.model.readings import Series
from fabriclab.model.series import widened
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.messages import Observed
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.rules import diagnose
from fabriclab.orchestrator.diagnosis.view import View
from fabriclab.orchestrator.records.folder import FAULTS, RESULT, read_document, read_observation
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.run.observe import INJECTED

Figure = Annotated[float, msgspec.Meta(ge=0, le=1e24)]


class _Error(msgspec.Struct):
    type: str
    message: str


class RankTrack(msgspec.Struct):
    rank: int
    device: str
    time_us: Figure
    error: _Error | None
    job: str | None = None


class _Job(msgspec.Struct):
    name: str
    steps_us: list[Figure]


class _Flow(msgspec.Struct):
    src: int
    dst: int
    start_us: Figure
    end_us: Figure | None
    job: str | None = None


class _Event(msgspec.Struct):
    time_us: Figure
    event: str
    what: str


class _Ending(msgspec.Struct):
    """The part of a result that is shown."""

    ok: bool
    seed: int
    digest: str | None
    ranks: list[RankTrack]
    jobs: list[_Job]
    flows: list[_Flow]
    warnings: list[str]
    burst: int | str


class _FaultLog(msgspec.Struct):
    timeline: list[_Event] = []
    struck: list[str] = []


# A name, a start, and an end unless it had none.
Span = tuple[str, int, int | None]


@dataclass
class Subject:
    observation: Observation
    # None while the job runs.
    ending: _Ending | None
    # When a fault began or was over, which of the two, and the fault.
    faults: list[tuple[int, str, str]]
    struck: set[str]

    @classmethod
    def of_folder(cls, folder: Path) -> Subject:
        observation = read_observation(folder)
        log = read_document(folder, FAULTS, _FaultLog) if (folder / FAULTS).exists() else _FaultLog()
        faults = [
            (round(each.time_us * US), each.event, each.what)
            for each in log.timeline
            if each.event in INJECTED
        ]
        return cls(observation, read_document(folder, RESULT, _Ending), faults, set(log.struck))

    @classmethod
    def of_cluster(cls, seen: Observed) -> Subject:
        ending = msgspec.convert(as_json(values.unpack(seen.result)), _Ending) if seen.result else None
        return cls(seen.observation, ending, seen.faults, set(seen.struck))

    @cached_property
    def view(self) -> View:
        return View(self.observation)

    @cached_property
    def findings(self) -> list[Finding]:
        return diagnose(self.observation)

    @cached_property
    def series(self) -> list[Series]:
        """Every life's, all in slots of one width."""
        own = [life.reading.series for life in self.observation.lives if life.reading.series]
        interval = max((each.interval for each in own), default=0)
        return [widened(each, interval) for each in own]

    @cached_property
    def spans(self) -> dict[str, list[Span]]:
        """By xPU, in their order: its first collectives, and the flows that it sent."""
        ranks = self.ending.ranks if self.ending else []
        spans: dict[str, list[Span]] = {rank.device: [] for rank in ranks}
        for life in self.observation.lives:
            if life.reading.rank:
                spans.setdefault(life.name, []).extend(life.reading.rank.calls)
        device_of = {(rank.job, rank.rank): rank.device for rank in ranks}
        for flow in self.ending.flows if self.ending else ():
            if sender := device_of.get((flow.job, flow.src)):
                end = None if flow.end_us is None else round(flow.end_us * US)
                spans[sender].append(("put", round(flow.start_us * US), end))
        return dict(sorted(spans.items(), key=lambda each: (len(each[0]), each[0])))

    @cached_property
    def ranks(self) -> dict[str, RankTrack]:
        """By xPU."""
        return {rank.device: rank for rank in self.ending.ranks} if self.ending else {}

    def rank_name(self, xpu: str) -> str:
        rank = self.ranks.get(xpu)
        return xpu if rank is None else f"rank {rank.rank}" + f" of {rank.job}" * bool(rank.job)

    def load(self, channel: int) -> float:
        """The share of the run for which that direction was busy, at its planned rate."""
        view = self.view
        return min(
            1.0, view.ports[channel].sent_bytes * 8e12 / view.planned_rate(channel) / max(1, view.time)
        )
