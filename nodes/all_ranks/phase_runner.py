"""Runs the phases of one collective call as flows.

The messages of exchanges each get their fair rate, as `exchanges.py` explains.

A ring, a chain, a pipeline or a pass through the engines is one stream, however many rounds or segments it
has. The timeline says how long it takes on an idle fabric, and the stream is held to that pace. If other
traffic or a fault makes the stream end later, all its ranks are that much later too.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Iterable

import numpy as np

from fabriclab.flow.router import Routed
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.exchanges import Exchanges
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases.phase import (
    Chain,
    Exchange,
    InEngines,
    Phase,
    Pipeline,
    Setup,
    Stage,
    Together,
    joined,
    transfers_in,
)


class PhaseRunner:
    def __init__(self, traffic: Traffic, engines: EngineTimes, timeline: Timeline) -> None:
        self._traffic = traffic
        self._engines = engines
        self._timeline = timeline

    async def run(self, phases: Iterable[Phase]) -> None:
        """Returns once the last byte has left. The timeline says when each rank has all that it waits for."""
        for are_exchanges, series in itertools.groupby(phases, lambda phase: isinstance(phase, Exchange)):
            if not are_exchanges:
                for phase in series:
                    await self._run_one(phase)
            elif exchanges := [each for each in transfers_in(series) if isinstance(each, Exchange)]:
                await Exchanges(exchanges, self._traffic, self._timeline).run()

    async def _run_one(self, phase: Phase) -> None:
        if isinstance(phase, Setup):
            self._timeline.follow([phase])
        elif isinstance(phase, Together):
            await self._together(phase)
        elif isinstance(phase, Pipeline):
            await self._pipeline(phase)
        elif len(phase.flows.sizes):
            await _Paced(self._traffic, self._engines, self._timeline, phase).run()

    async def _together(self, phase: Together) -> None:
        branches = [self._timeline.branch() for _ in phase.branches]
        runners = [PhaseRunner(self._traffic, self._engines, branch) for branch in branches]
        await asyncio.gather(*map(PhaseRunner.run, runners, phase.branches))
        for branch in branches:
            self._timeline.wait_for(branch)

    async def _pipeline(self, phase: Pipeline) -> None:
        """If engines start afresh, the xPUs finish the segments in flight, and the rest use what is left."""
        left = phase.segments
        abandoned = None
        while left:
            segments = left if abandoned is None else min(left, phase.window or left)
            part = _fixed(phase, phase.stages(abandoned), segments)
            transfers = list(transfers_in([part]))
            if not transfers:
                return
            networks = {each.network for each in transfers if isinstance(each, InEngines)}
            paced = _Paced(self._traffic, self._engines, self._timeline, part)
            abandoned = await self._traffic.in_engines(networks, paced.run())
            if abandoned is None:
                left -= segments
            else:
                left -= min(segments - 1, math.floor(segments * paced.share_done))
                np.maximum(self._timeline.ready, self._traffic.now, out=self._timeline.ready)


def _fixed(pipeline: Pipeline, stages: list[Stage], segments: int) -> Pipeline:
    """So many segments, which keep these stages whatever happens to the fabric."""
    return pipeline._replace(stages=lambda _: stages, segments=segments)


class _Paced:
    """One phase as a stream, at no more than the pace that it has on an idle fabric."""

    def __init__(self, traffic: Traffic, engines: EngineTimes, timeline: Timeline, phase: Phase) -> None:
        flows = joined(each.flows for each in transfers_in([phase]))
        self._traffic = traffic
        self._timeline = timeline
        self._phase = phase
        self._before = timeline.trial()
        self._start = timeline.first_start(flows)
        self._wait = engines.take_turn(flows.senders, self._start, timeline.time_in_engines([phase]))
        # What the phase would come to on the routes that it last had.
        self._alone = self._before
        self._stream = traffic.stream(flows, self._start, self._least_time)

    @property
    def share_done(self) -> float:
        return self._stream.share_done

    def _least_time(self, _: Routed) -> float:
        is_first = self._alone is self._before
        self._alone = self._before.trial()
        self._alone.follow([self._phase])
        least_time = self._alone.last_byte + self._wait - self._start
        if is_first and isinstance(self._phase, Chain):
            self._stream.starts_after = (self._alone.chain_starts - self._start) / max(1, least_time)
            self._stream.done_after = (self._alone.chain_arrivals - self._start) / max(1, least_time)
        return least_time

    async def run(self) -> None:
        await self._traffic.run(self._stream)
        delay = self._stream.ends[0] - self._alone.last_byte
        self._timeline.move_on_to(self._alone.later_by(delay, changed_since=self._before.times()))
        # The stream refers back to this object, so the two timelines would wait for the garbage collector.
        del self._before, self._alone
