"""Runs the phases of one collective call as flows.

The messages of an exchange each get their fair rate. To start each at its sender's own time would take a
solution for every rank. So an exchange is started only once its last sender is ready, but each message is
dated back to when its own sender was, and is credited with what it would have sent since.

A ring, a chain, a pipeline or a pass through the engines is one stream, however many rounds or segments it
has. The timeline says how long it takes on an idle fabric, and the stream is held to that pace. If other
traffic or a fault makes the stream end later, all its ranks are that much later too.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable

import numpy as np

from fabriclab.flow.router import Routed
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases.phase import (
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
        for phase in phases:
            if isinstance(phase, Setup):
                self._timeline.follow([phase])
            elif isinstance(phase, Together):
                await self._together(phase)
            elif isinstance(phase, Pipeline):
                await self._pipeline(phase)
            elif not len(phase.flows.sizes):
                continue
            elif isinstance(phase, Exchange):
                await self._exchange(phase)
            else:
                await _Paced(self._traffic, self._engines, self._timeline, phase).run()

    async def _together(self, phase: Together) -> None:
        branches = [self._timeline.branch() for _ in phase.branches]
        runners = [PhaseRunner(self._traffic, self._engines, branch) for branch in branches]
        await asyncio.gather(*map(PhaseRunner.run, runners, phase.branches))
        for branch in branches:
            self._timeline.wait_for(branch)

    async def _exchange(self, phase: Exchange) -> None:
        flows = phase.flows
        starts = self._timeline.starts_of(phase)
        await self._traffic.until(starts.max())
        sent = await self._traffic.messages(flows.senders, flows.receivers, flows.totals, starts)
        self._timeline.end_exchange(
            phase, sent.ends, delays=sent.arrivals - sent.ends, latencies=sent.routed.latencies
        )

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
        self._wait = engines.take_turn(self._start, timeline.time_in_engines([phase]))
        # What the phase would come to on the routes that it last had.
        self._alone = self._before
        self._stream = traffic.stream(flows, self._start, self._least_time)

    @property
    def share_done(self) -> float:
        return float(1 - self._stream.left[0] / self._stream.amounts[0])

    def _least_time(self, _: Routed) -> float:
        self._alone = self._before.trial()
        self._alone.follow([self._phase])
        return self._alone.last_byte + self._wait - self._start

    async def run(self) -> None:
        await self._traffic.run(self._stream)
        delay = self._stream.ends[0] - self._alone.last_byte
        self._timeline.move_on_to(self._alone.later_by(delay, changed_since=self._before.times()))
