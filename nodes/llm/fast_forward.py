"""Times the calls of a job that makes the same few calls thousands of times.

Each different call is rehearsed once for each state of the fabric, which gives its time and the load on every
channel. From then on it is only *counted*: it ends that much later, and its bytes are added to the channels.
Counted calls that are in flight together, and have channels in common, share those by max-min fairness, each
as one stream that weighs as much as its flows. The job keeps its own clock, which runs ahead of the fabric's
as far as the next fault.

When the fabric changes, each counted call goes on with the share that it has left, under a new rehearsal.
A call is *played* as real flows if counting cannot be right:

    - if some of its flows would stand still, so that timeouts, repairs and the managers decide its time;
    - if it has a channel in common with a call that is being played;
    - if there is another job, whose flows may come at any time.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fabriclab.core.units import NEVER
from fabriclab.flow.fair_share import fill
from fabriclab.model.management import MANAGEMENT_LATENCY
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.llm.rehearsal import Call, Profile, Rehearsal

# The fabric's clock catches up after this many events, so that progress and loads over time can be read.
_EVENTS_AHEAD = 500
_COMPANIES_KEPT = 10_000


@dataclass(eq=False, slots=True)
class _Flight:
    """A call that has started and not ended."""

    call: Call
    on_end: Callable[[], None]
    # The share that it had left at the time `since`.
    since: int
    left: float = 1
    # Its pace, as a share of that in its rehearsal.
    speed: float = 1
    # The number of the event that ends it.
    ending: int | None = None


class _Computing(NamedTuple):
    xpus: frozenset[int]
    start: int
    # Its time at full speed.
    work: int
    on_end: Callable[[], None]


class FastForward:
    def __init__(self, ranks: AllRanks) -> None:
        self.now = ranks.now
        self._ranks = ranks
        self._fluid = ranks.traffic.fluid
        self._rehearsal = None if ranks.has_company else Rehearsal(ranks)
        # A heap of times and numbers, and the action of each event that has not been called off.
        self._events: list[tuple[int, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._speeds_of_xpus = self._fluid.network.speeds
        # By the number of the event that ends it.
        self._computing: dict[int, _Computing] = {}
        self._counted: dict[_Flight, Profile] = {}
        self._played: dict[asyncio.Task[None], _Flight] = {}
        # By profile, how many calls' worth of bytes the channels have not yet been told of.
        self._unbooked: defaultdict[Profile, float] = defaultdict(float)
        # The rest hold for this version of the fabric.
        self._version = self._fluid.network.version
        self._profiles: dict[Call, Profile | None] = {}
        self._speeds: dict[tuple[Profile, ...], list[float]] = {}
        self._streams: dict[Profile, tuple[int, float]] = {}

    def after(self, duration: int, action: Callable[[], None]) -> int:
        """Gives the event's number."""
        number = next(self._numbers)
        heapq.heappush(self._events, (self.now + duration, number))
        self._actions[number] = action
        return number

    def compute(self, xpus: frozenset[int], work: int, on_end: Callable[[], None]) -> None:
        """These xPUs compute side by side, until the slowest has ended."""
        self._plan_end(_Computing(xpus, self.now, work, on_end))

    def _plan_end(self, computing: _Computing) -> None:
        xpus, start, work, on_end = computing
        end = start + work
        for xpu, pace in self._speeds_of_xpus.paces.items():
            if xpu in xpus:
                end = max(end, pace.end_of(start, work))

        def finish() -> None:
            del self._computing[number]
            on_end()

        number = self.after(max(0, end - self.now), finish)
        self._computing[number] = computing

    def start(self, call: Call, on_end: Callable[[], None]) -> None:
        """Calls that are the same must be the same object."""
        self._place(_Flight(call, on_end, since=self.now))

    async def run(self, begin: Callable[[], None]) -> None:
        """Calls `begin` at the fabric's present time, and returns once all that follows from it has ended."""
        self.now = self._ranks.now
        self.after(0, begin)
        try:
            while self._actions or self._played:
                self._follow_the_fabric()
                self._run_events()
                if not self._played:
                    await self._ranks.traffic.until(self.now)
                self._book_loads()
                await self._wait()
        finally:
            for task in self._played:
                task.cancel()

    # The two clocks.

    def _next_time(self) -> int:
        events = self._events
        while events and events[0][1] not in self._actions:
            heapq.heappop(events)
        return events[0][0] if events else NEVER

    def _run_events(self) -> None:
        fabric_now = self._ranks.now
        horizon = self._ranks.undisturbed_until()
        for done in itertools.count():
            time = self._next_time()
            may_run_ahead = not self._played and done < _EVENTS_AHEAD and time < min(horizon, NEVER)
            if time > fabric_now and not may_run_ahead:
                return
            _, number = heapq.heappop(self._events)
            self.now = max(self.now, time)
            self._actions.pop(number)()

    async def _wait(self) -> None:
        """Until the next event, the end of a played call, or the first moment when the fabric may change."""
        ranks = self._ranks
        until = self._next_time()
        if self._counted:
            # A horizon that is not ahead means that the orchestrator has news to take in first.
            horizon = ranks.undisturbed_until()
            until = min(until, horizon if horizon > ranks.now else ranks.now + MANAGEMENT_LATENCY)
        # The sleep also ends when an xPU's speed changes.
        if self._played:
            sleep = asyncio.ensure_future(self._speeds_of_xpus.sleep(until - ranks.now))
            try:
                await asyncio.wait([*self._played, sleep], return_when=asyncio.FIRST_COMPLETED)
            finally:
                sleep.cancel()
        elif ranks.now < until < NEVER:
            await self._speeds_of_xpus.sleep(until - ranks.now)
        self.now = max(self.now, ranks.now)
        for task in [each for each in self._played if each.done()]:
            task.result()
            self.after(0, self._played.pop(task).on_end)

    def _follow_the_fabric(self) -> None:
        if self._version == self._fluid.network.version:
            return
        self._version = self._fluid.network.version
        self._profiles = {}
        self._speeds = {}
        self._streams = {}
        if self._speeds_of_xpus.paces:
            for number in list(self._computing):
                del self._actions[number]
                self._plan_end(self._computing.pop(number))
        flights = list(self._counted)
        for flight in flights:
            self._withdraw(flight)
        for flight in flights:
            self._place(flight)

    def _book_loads(self) -> None:
        for profile, calls in self._unbooked.items():
            self._fluid.carried[profile.channels] += calls * profile.loads
        self._unbooked.clear()

    # Counting and playing.

    def _profile_of(self, call: Call) -> Profile | None:
        if self._rehearsal is None:
            return None
        if call not in self._profiles:
            self._profiles[call] = self._rehearsal.profile(call)
        return self._profiles[call]

    def _place(self, flight: _Flight) -> None:
        profile = self._profile_of(flight.call)
        if profile is None or any(self._may_meet(profile, each) for each in self._played.values()):
            self._play(flight)
            return
        self._counted[flight] = profile
        self._share(self._company_of(flight))

    def _may_meet(self, profile: Profile, played: _Flight) -> bool:
        """A call that stands still has no profile, so it may be anywhere."""
        other = self._profile_of(played.call)
        return other is None or profile.meets(other)

    def _play(self, flight: _Flight) -> None:
        start = self.now

        async def play() -> None:
            await self._ranks.traffic.until(start)
            await flight.call(self._ranks, flight.left)

        self._played[asyncio.ensure_future(play())] = flight
        for other in list(self._counted):
            if other in self._counted and self._may_meet(self._counted[other], flight):
                self._withdraw(other)
                self._play(other)

    def _settle(self, flight: _Flight) -> None:
        """Moves a counted call on to the present."""
        profile = self._counted[flight]
        done = min(flight.left, flight.speed * (self.now - flight.since) / profile.duration)
        self._unbooked[profile] += done
        flight.left -= done
        flight.since = self.now

    def _withdraw(self, flight: _Flight) -> None:
        self._settle(flight)
        self._call_off(flight)
        del self._counted[flight]

    def _call_off(self, flight: _Flight) -> None:
        if flight.ending is not None:
            self._actions.pop(flight.ending, None)
        flight.ending = None

    def _end(self, flight: _Flight) -> None:
        company = self._company_of(flight)[1:]
        self._withdraw(flight)
        self._share(company)
        flight.on_end()

    # Sharing channels.

    def _company_of(self, flight: _Flight) -> list[_Flight]:
        """It and the counted calls that it meets, or that those meet."""
        counted = self._counted
        company = [flight]
        for member in company:
            meets = counted[member].meets
            company += [each for each, profile in counted.items() if each not in company and meets(profile)]
        return company

    def _share(self, company: list[_Flight]) -> None:
        for flight, speed in zip(company, self._speeds_of(company), strict=True):
            if flight.ending is not None and speed == flight.speed:
                continue
            self._settle(flight)
            self._call_off(flight)
            flight.speed = speed
            if speed:
                duration = math.ceil(flight.left * self._counted[flight].duration / speed)
                flight.ending = self.after(duration, partial(self._end, flight))

    def _speeds_of(self, company: list[_Flight]) -> list[float]:
        if len(company) <= 1:
            return [1.0] * len(company)
        profiles = tuple(self._counted[flight] for flight in company)
        if profiles not in self._speeds:
            if len(self._speeds) > _COMPANIES_KEPT:
                self._speeds.clear()
            segments, limits = map(np.array, zip(*map(self._stream_of, profiles), strict=True))
            crossings = self._fluid.segments.crossings(segments[:, None])
            capacities = self._fluid.network.capacities[crossings.channels]
            self._speeds[profiles] = (fill(crossings, crossings.rows, capacities, limits) / limits).tolist()
        return self._speeds[profiles]

    def _stream_of(self, profile: Profile) -> tuple[int, float]:
        """The call as one flow to the solver: its segment, and the rate of each of its own flows alone."""
        if profile not in self._streams:
            flows = profile.loads / profile.duration / profile.flow_rate
            shares = dict(zip(profile.channels.tolist(), flows.tolist(), strict=True))
            self._streams[profile] = (self._fluid.segments.number(shares), profile.flow_rate)
        return self._streams[profile]
