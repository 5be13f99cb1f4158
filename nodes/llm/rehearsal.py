"""Solves one call on an idle copy of the fabric, with the links and routes that the real one has now.

The copy has its own clock and its own flows, so the call takes none of the run's time and meets no other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

from fabriclab.core.events import TIMER, EventQueue, Timer, first_order
from fabriclab.core.units import NEVER
from fabriclab.flow.connections import NO_CONNECTION
from fabriclab.flow.fluid import Fluid
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.numerics.dtypes import Array

# Makes a call on these ranks, with this share of its bytes, and returns once the last rank has ended it.
Call = Callable[[AllRanks, float], Awaitable[None]]


@dataclass(eq=False)
class Profile:
    """What a call comes to if nothing else is in the fabric."""

    duration: int
    # The channels that it crosses, in order, and the payload that each carries for it.
    channels: Array
    loads: Array
    # Those of the channels that have a limit, and so can be fought over.
    limited: Array
    # The mean rate of its flows on its fullest channel. Flows share a channel, and calls do not, so a call
    # of many slow flows gets more of one than a call of a few fast ones.
    flow_rate: float
    _meets: dict[Profile, bool] = field(default_factory=dict)

    def meets(self, other: Profile) -> bool:
        """Whether the two have a channel in common."""
        if other not in self._meets:
            self._meets[other] = bool(np.isin(self.limited, other.limited, kind="table").any())
        return self._meets[other]


class Rehearsal:
    def __init__(self, ranks: AllRanks) -> None:
        real = ranks.traffic.fluid
        # The router knows which paths the job's connections have left.
        self._fluid = Fluid(real.network, routed_as=real)
        self._queue = EventQueue()
        self._loop = VirtualLoop(self._queue, Timer(self._queue, first_order(TIMER, 0), lambda: None))  # type: ignore[abstract]
        self._ranks = ranks.on(self._fluid)
        # By channel, the time for which each flow of the call has crossed it, added up.
        self._flow_time = np.zeros_like(self._fluid.carried)

    def profile(self, call: Call) -> Profile | None:
        """None if some of its flows would stand still. Only a real call can time out or await a repair."""
        fluid = self._fluid
        start = fluid.now
        fluid.carried.fill(0)
        self._flow_time.fill(0)

        async def run() -> None:
            await call(self._ranks, 1)

        task = self._loop.create_task(run())
        if not self._finish(task):
            self._loop.cancel_tasks()
            self._run_coroutines()
            # The engines would keep the next call waiting for the turn of this one.
            self._ranks = self._ranks.on(fluid)
            return None
        task.result()
        channels = np.flatnonzero(fluid.carried)
        loads = fluid.carried[channels]
        capacities = fluid.network.capacities[channels]
        fullest = channels[np.argmax(loads / capacities)]
        return Profile(
            duration=max(1, fluid.now - start),
            channels=channels,
            loads=loads,
            limited=channels[np.isfinite(capacities)],
            flow_rate=fluid.carried[fullest] / max(1, self._flow_time[fullest]),
        )

    def _finish(self, task: asyncio.Task[None]) -> bool:
        fluid = self._fluid
        self._run_coroutines()
        while not task.done():
            # Flows behind a stalled host link never end, though the call's own timers would tick on.
            is_stalled = fluid.next_change >= NEVER and bool(fluid.transfers)
            due = min(fluid.next_change, fluid.now if self._loop.has_ready() else self._queue.next_due)
            is_silent = any(np.any(each.routed.silent != NO_CONNECTION) for each in fluid.transfers)
            if is_stalled or is_silent or due >= NEVER:
                return False
            fluid.add_flow_time(self._flow_time, due - fluid.now)
            self._queue.now = due
            fluid.advance(due)
            self._queue.run_before(due + 1)
            self._run_coroutines()
        return True

    def _run_coroutines(self) -> None:
        with self._loop.as_running_loop():
            while self._loop.has_ready():
                self._loop.run_round()
