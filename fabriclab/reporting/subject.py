"""What a report or a trace is made from: a run folder, or a cluster's answer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from fabriclab.core.units import SECOND, US
from fabriclab.model.addresses import NetworkId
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
from fabriclab.orchestrator.results.tiers import Tiers
from fabriclab.orchestrator.run.observe import INJECTED

# A number from a file. The bounds refuse what a damaged file might hold and no chart could draw.
Figure = Annotated[float, msgspec.Meta(ge=0, le=1e24)]
_MOST_RANKS_SHOWN = 1024


class _Error(msgspec.Struct):
    type: str
    message: str


class RankTrack(msgspec.Struct):
    rank: int
    device: str
    time_us: Figure
    error: _Error | None
    job: str | None = None


class _TrainingStep(msgspec.Struct):
    step_us: Figure
    tokens_per_s: Figure
    compute_us: Figure
    imbalance_us: Figure
    bubble_us: Figure
    exposed_us: dict[str, Figure]
    bytes: dict[str, Figure]


class _TraceCalls(msgspec.Struct):
    collective: str
    calls: Figure
    bytes: Figure


class _TracePass(msgspec.Struct):
    name: str
    collectives: list[_TraceCalls]
    compute_us: Figure | None = None
    exposed_communication_us: Figure | None = None
    bubble_us: Figure | None = None


class _Job(msgspec.Struct):
    name: str
    steps_us: list[Figure]
    computing_is_free: bool = False
    llm: _TrainingStep | None = None
    trace: _TracePass | None = None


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
    caveats: list[str] = []


class _FaultLog(msgspec.Struct):
    timeline: list[_Event] = []
    struck: list[str] = []


class Span(NamedTuple):
    """A call or a flow of one rank."""

    name: str
    start: int
    # None if it never ended.
    end: int | None


@dataclass
class Subject:
    observation: Observation
    # None while the job runs.
    ending: _Ending | None
    # For each start or end of a fault: its time, which of the two it is, and the fault.
    faults: list[tuple[int, str, str]]
    # The names of the cables and devices that faults have hit.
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

    @property
    def has_frames(self) -> bool:
        return self.observation.fidelity.has_frames

    @cached_property
    def tiers(self) -> Tiers:
        return Tiers(self.observation)

    @cached_property
    def findings(self) -> list[Finding]:
        return diagnose(self.observation)

    @cached_property
    def series(self) -> list[Series]:
        """The series of every device, and of each life of a restarted one, all in slots of one width."""
        own = [life.reading.series for life in self.observation.lives if life.reading.series]
        interval = max((each.interval for each in own), default=0)
        return [widened(each, interval) for each in own]

    def series_in(self, network: NetworkId) -> list[Series]:
        """Those of `series` that are of this network's devices."""
        names = [life.name for life in self.observation.lives if life.reading.series]
        network_of = self.observation.plan.network_of
        return [each for name, each in zip(names, self.series, strict=True) if network_of(name) is network]

    @cached_property
    def spans(self) -> dict[str, list[Span]]:
        """Each xPU's first collectives, and the flows that it sent. The xPUs are in numerical order."""
        ranks = self.ending.ranks if self.ending else []
        spans: dict[str, list[Span]] = {rank.device: [] for rank in ranks}
        for life in self.observation.lives:
            if life.reading.rank:
                spans.setdefault(life.name, []).extend(Span(*call) for call in life.reading.rank.calls)
        device_of = {(rank.job, rank.rank): rank.device for rank in ranks}
        for flow in self.ending.flows if self.ending else ():
            if sender := device_of.get((flow.job, flow.src)):
                end = None if flow.end_us is None else round(flow.end_us * US)
                spans[sender].append(Span("put", round(flow.start_us * US), end))
        return {xpu: spans[xpu] for xpu in sorted(spans, key=lambda name: (len(name), name))}

    @cached_property
    def shown_spans(self) -> dict[str, list[Span]]:
        """Those of `spans` that a chart or a trace has room for, spread evenly over the xPUs."""
        xpus = list(self.spans)
        stepping = []
        if not self.has_frames:
            # Flows make no calls, so only an xPU with puts or its job's steps has anything to show.
            stepping = [xpu for xpu in xpus if self.steps_of(xpu)]
            xpus = [xpu for xpu in xpus if self.spans[xpu]] or xpus[:1]
        stride = max(1, math.ceil(len(xpus) / _MOST_RANKS_SHOWN))
        shown = {*stepping, *xpus[::stride]}
        return {xpu: spans for xpu, spans in self.spans.items() if xpu in shown}

    def steps_of(self, xpu: str) -> list[Span]:
        return [Span("step", start, end) for life in self.view.lives[xpu] for start, end in life.steps]

    @cached_property
    def ranks(self) -> dict[str, RankTrack]:
        """By xPU."""
        return {rank.device: rank for rank in self.ending.ranks} if self.ending else {}

    def rank_name(self, xpu: str) -> str:
        rank = self.ranks.get(xpu)
        if rank is None:
            return xpu
        return f"rank {rank.rank} of {rank.job}" if rank.job else f"rank {rank.rank}"

    def end_of(self, xpu: str) -> int:
        """When its rank ended, or the time so far if the job is still running."""
        rank = self.ranks.get(xpu)
        return round(rank.time_us * US) if rank else self.observation.time

    def load(self, channel: int) -> float:
        """The share of the run for which that direction was busy, at its planned rate."""
        view = self.view
        sent_bits = view.ports[channel].sent_bytes * 8
        busy_ps = sent_bits * float(SECOND) / view.planned_rate(channel)
        return min(1.0, busy_ps / max(1, view.time))
