"""All the ranks of a job as one. Its calls are those of `Xpu`, but take sizes where those take arrays.

A call returns once the last rank has ended it. A rank that ended it sooner still starts the next one sooner.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from fabriclab.core.errors import TimeLimit
from fabriclab.flow.fluid import Fluid
from fabriclab.nodes.all_ranks.calls import LikeGroups
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.puts import Puts
from fabriclab.nodes.all_ranks.repeats import Repeats
from fabriclab.nodes.all_ranks.subgroups import Groups, Shared, send_between_xpus
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import BARRIER
from fabriclab.nodes.collectives.phases.phase import Flows
from fabriclab.nodes.collectives.phases.tokens import Tokens
from fabriclab.nodes.services.base.steps import MAX_TIMED_STEPS
from fabriclab.numerics.dtypes import Array

# A lone rank may have nothing to send, and its endless job would then stop the clock for good.
_MOST_STEPS_IN_AN_INSTANT = 50_000


class AllRanks:
    def __init__(
        self,
        traffic: Traffic,
        members: Sequence[int],
        *,
        on_step: Callable[[int], None],
        undisturbed_until: Callable[[], int],
    ) -> None:
        """`undisturbed_until` gives a time before which no fault or other job can touch this one."""
        fabric = traffic.fabric
        self.traffic = traffic
        self.size = len(members)
        self.seed = fabric.seed
        # By rank.
        self.xpus = np.array(members)
        # Each step lasts as long as it took its slowest rank, and ends with the last rank.
        self.steps: list[tuple[int, int] | None] = []
        # The collectives that were called, each with the algorithm that ran it.
        self.algorithms: set[tuple[str, str]] = set()
        self.undisturbed_until = undisturbed_until
        self.latest_puts: Puts | None = None
        self._chooser = chooser_for(fabric, members)
        engines = EngineTimes(traffic.fluid.network, fabric.tenancy.key(members[0]))
        self._timeline = Timeline(traffic, engines)
        self._whole = LikeGroups(traffic, engines, self.xpus[None])
        self._shared = Shared(traffic, engines, self._timeline.trial(), self.algorithms)
        self._repeats = Repeats(traffic, self._timeline, self.xpus, undisturbed_until)
        self._on_step = on_step
        self._steps_ended = 0
        self._last_step_end = 0
        self._steps_in_an_instant = 0
        self._step_starts = np.zeros(self.size)

    @property
    def now(self) -> int:
        return self.traffic.now

    @property
    def has_company(self) -> bool:
        """Whether the run has another job."""
        return bool(self.traffic._barred)

    def on(self, fluid: Fluid) -> Self:
        """The same ranks on a copy of the fabric, for calls on parts of the job and for nothing else."""
        twin = copy.copy(self)
        twin.traffic = Traffic(fluid, self.traffic._barred)
        twin._shared = self._shared._replace(traffic=twin.traffic, engines=self._shared.engines.idle_copy())
        return twin

    @property
    def ready(self) -> Array:
        """By rank: when it ended its latest call."""
        ready: Array = self._timeline.ready[self.xpus]
        return ready

    def start_step(self, at: int | None = None) -> None:
        """Starts each rank's clock, at its own time or at the given one."""
        self._step_starts = self.ready if at is None else np.full(self.size, at)

    def step(self) -> None:
        self._steps_ended += 1
        self._steps_in_an_instant = self._steps_in_an_instant + 1 if self.now == self._last_step_end else 0
        self._last_step_end = self.now
        if self._steps_in_an_instant > _MOST_STEPS_IN_AN_INSTANT:
            raise TimeLimit("the job's steps let no virtual time pass; give it more ranks, or fewer steps")
        if self._steps_ended <= MAX_TIMED_STEPS:
            longest = round((self.ready - self._step_starts).max())
            self.steps.append((max(0, self.now - longest), self.now))
        self.start_step()
        self._on_step(self._steps_ended)

    async def compute(self, durations: float | Array) -> None:
        """One duration for all ranks, or one for each."""
        self._timeline.ready[self.xpus] = await self.traffic.compute(self.xpus, self.ready, durations)

    async def wait_until(self, times: float | Array) -> None:
        """One time for all ranks, or one for each."""
        self._timeline.ready[self.xpus] += np.maximum(0, times - self.ready)
        await self._catch_up(self._timeline)

    async def _catch_up(self, timeline: Timeline) -> None:
        await self.traffic.until(timeline.ready[self.xpus].max())

    async def repeatable(self, key: Hashable, work: Callable[[], Awaitable[Array | None]]) -> Array | None:
        """Runs work that is the same whenever the key is, or replays it. It may return times."""
        return await self._repeats.run(key, work)

    # Collectives.

    async def collective(
        self,
        kind: Collective,
        size: int,
        algo: str | None,
        *,
        dtype: str = "uint8",
        op: str = "sum",
        root: int = 0,
        tokens: Tokens | None = None,
    ) -> None:
        """`size` is the whole buffer in bytes. A dispatch or a combine also takes `tokens`."""
        algo = self._note_algorithm(kind, size, algo)
        call = self._whole.call(size, algo, dtype=dtype, op=op, root=root)
        await self._whole.run(self._timeline, kind, algo, replace(call, tokens=tokens) if tokens else call)

    def start_collective(
        self, kind: Collective, size: int, algo: str | None, *, dtype: str
    ) -> asyncio.Future[Timeline]:
        """The ranks go on at once, until they `wait_for` it."""
        algo = self._note_algorithm(kind, size, algo)
        branch = self._timeline.branch()

        async def run() -> Timeline:
            await self._whole.run(branch, kind, algo, self._whole.call(size, algo, dtype=dtype))
            return branch

        return asyncio.ensure_future(run())

    async def wait_for(self, started: Iterable[asyncio.Future[Timeline]]) -> None:
        for branch in await asyncio.gather(*started):
            self._timeline.wait_for(branch)

    async def untimed_barrier(self) -> None:
        """It is not one of the job's own calls, so the result does not list it."""
        algo = self._chooser.choose(BARRIER, 0)
        await self._whole.run(self._timeline, BARRIER, algo, self._whole.call(0, algo))

    def _note_algorithm(self, kind: Collective, size: int, algo: str | None) -> str:
        algo = self._chooser.choose(kind, 0 if kind.is_uneven else size, algo)
        self.algorithms.add((kind.name, algo))
        return algo

    # Parts of the job. These calls leave the ranks' clocks alone, so the caller ends with `wait_until`.

    def groups(self, ranks_by_group: Array) -> Groups:
        """Equal groups of different ranks, which make their calls side by side. Keep it for further calls."""
        return Groups(self._shared, self.xpus[ranks_by_group])

    async def sends(self, senders: Array, receivers: Array, sizes: float | Array, starts: Array) -> Array:
        """Between different ranks. Gives when each has arrived, and returns once the last has."""
        sizes = np.broadcast_to(sizes, len(senders)).astype(float)
        flows = Flows(self.xpus[senders], self.xpus[receivers], sizes, np.ones(len(sizes)))
        return await send_between_xpus(self._shared, flows, starts.astype(float))

    # Puts.

    async def puts(self, senders: Array, receivers: Array, sizes: Array, starts: Array) -> Array:
        """Between ranks. Gives the time at which each put has returned, which is when its reply is back."""
        flows = Flows(self.xpus[senders], self.xpus[receivers], sizes.astype(float), np.ones(len(sizes)))
        puts = Puts(self.traffic, flows, starts.astype(float))
        self.latest_puts = puts
        await self.traffic.run(puts.messages)
        ends = puts.ends.astype(np.int64)
        np.maximum.at(self._timeline.ready, flows.receivers, puts.messages.arrivals)
        np.maximum.at(self._timeline.ready, flows.senders, ends)
        await self._catch_up(self._timeline)
        return ends
