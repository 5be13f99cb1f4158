"""Moves traffic off the parts that operators drain, and back on to them, with no frame lost or resent.

New routes alone would not do that. A frame on its new path could overtake one on the old, and the receiver
would take the gap for a loss. So a *move* has these steps, which begin `manager.converge` after the request.

1. The connections whose paths will change are *held*. They send nothing new, and the others carry on.
2. Once all that they have in flight is acknowledged, one notice gives every device its new routes and ends
   the hold. A drained cable is made expensive and is not removed, so it still serves if nothing else can.
3. What was bound to the old state ends there: the collectives that any member had begun keep their reduction
   trees, and the parcels that a NIC already had keep their ways. No engine is emptied.
4. A part is *empty* once that work has ended, and nothing is queued for it, on its cables or awaited over it.

The manager learns all this by polling the devices for their `Load`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

from fabriclab.core.units import format_time
from fabriclab.model.channels import cable_of
from fabriclab.model.load import Load
from fabriclab.model.management import MANAGEMENT_LATENCY, EndHold, HoldConnections
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.faults.drain_state import DrainStates
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.manager.manager import Manager
from fabriclab.orchestrator.manager.route_walks import RouteWalks
from fabriclab.orchestrator.topology.faults.drained_parts import (
    DrainedPart,
    cables_in,
    channels_in,
    last_resorts,
)

# A hold ends anyway when none of its frames has arrived for this many base RTTs, as over a black hole.
_PATIENCE_RTTS = 16
# Polls grow further apart, to this share of the wait so far, so that a long wait costs few of them.
_POLL_SHARE = 8


@dataclass
class _Hold:
    parts: list[DrainedPart]
    # The connections that are held, as the addresses of their two ends.
    connections: set[tuple[int, int]]
    began: int
    in_flight: int
    progressed_at: int


class Draining:
    """There is one for each network."""

    def __init__(
        self,
        manager: Manager,
        drains: DrainStates,
        *,
        wiring: Wiring,
        round_trip: int,
        control_queue: ManagerLife,
        links: LinkStates,
        devices: Devices,
    ) -> None:
        self._manager = manager
        self._network = manager.settings.network
        self._drains = drains
        self._wiring = wiring
        self._patience = _PATIENCE_RTTS * round_trip
        self._control_queue = control_queue
        self._links = links
        self._devices = devices
        # The parts that the routes avoid, and those of them that are empty or are the only way left.
        self._avoided: list[DrainedPart] = []
        self._empty: set[DrainedPart] = set()
        self._needed: dict[DrainedPart, tuple[int, int]] = {}
        self._is_move_queued = False
        self._hold: _Hold | None = None
        # The poll that will look for empty parts next.
        self._next_look: Callable[[], None] | None = None

    @property
    def has_work(self) -> bool:
        """Held connections have no timer running, and their ranks must not be taken for deadlocked."""
        return self._hold is not None

    def _wanted(self) -> list[DrainedPart]:
        network_of = self._wiring.network_of_cable
        return [part for part in self._drains.parts if network_of(min(part.cables)) is self._network]

    def _at(self, time: int, action: Callable[[], None]) -> None:
        # This phase is the last, so the manager's other notices of the same instant have gone out.
        self._control_queue.at(time, Phase.AUDIT, action)

    def _next_poll(self, began: int) -> int:
        now = self._control_queue.now
        return now + max(MANAGEMENT_LATENCY, (now - began) // _POLL_SHARE)

    # Moving.

    def on_request(self) -> None:
        """Requests that come before the next move begins are all served by that move."""
        now = self._control_queue.now
        self._at(now, self._tell_of_empty_parts)
        if not self._is_move_queued and not self._hold and set(self._wanted()) != set(self._avoided):
            self._is_move_queued = True
            self._at(self._manager.next_notice_at, self._begin_move)

    def _begin_move(self) -> None:
        now = self._control_queue.now
        parts = self._wanted()
        ready_at = self._return_known_at(set(self._avoided).difference(parts))
        if ready_at > now:
            self._at(ready_at, self._begin_move)
            return
        self._is_move_queued = False
        if set(parts) == set(self._avoided):
            return
        load = self._devices.poll(channels=(), network=self._network)
        old = RouteWalks(self._wiring, self._manager.routing_around(cables_in(self._avoided)))
        new = self._manager.routing_around(cables_in(parts))
        moving = {pair for pair in load.in_flight if old.differs_in(new, *pair)}
        in_flight = sum(load.in_flight[pair] for pair in moving)
        if not in_flight and not load.is_paused:
            self._move(parts, load)
            return
        unmoved: dict[int, list[int]] = {}
        for address, peer in sorted(load.in_flight.keys() - moving):
            unmoved.setdefault(address, []).append(peer)
        for address in self._wiring.addresses_in(self._network):
            command = HoldConnections(except_to=frozenset(unmoved.get(address, ())))
            self._devices.order(self._wiring.device_number(address), command)
        self._hold = _Hold(parts, moving, began=now, in_flight=in_flight, progressed_at=now)
        self._at(self._next_poll(now), self._review_hold)

    def on_manager_death(self) -> None:
        """A hold lapses, as a lease would, and the move begins again once the manager is back."""
        if self._hold:
            self._hold = None
            self._control_queue.cancel(self._review_hold)
            for address in self._wiring.addresses_in(self._network):
                self._devices.order(self._wiring.device_number(address), EndHold())
            self.on_request()

    def _return_known_at(self, returning: Iterable[DrainedPart]) -> int:
        """A part that has just been repaired goes back into use only once all devices know that it is up."""
        lit_at = max(map(self._links.lit_at, cables_in(returning)), default=0)
        if not lit_at:
            return 0
        settings = self._manager.settings
        # A manager that was dead hears of the repair only as it restarts.
        _, restarted_at = self._control_queue.latest_outage or (0, 0)
        return max(lit_at + settings.detect, restarted_at or 0) + settings.converge

    def _review_hold(self) -> None:
        hold = self._hold
        assert hold
        now = self._control_queue.now
        load = self._devices.poll(channels=(), network=self._network)
        in_flight = sum(load.in_flight.get(pair, 0) for pair in hold.connections)
        if in_flight < hold.in_flight:
            hold.in_flight = in_flight
            hold.progressed_at = now
        if (in_flight or load.is_paused) and now - hold.progressed_at < self._patience:
            self._at(self._next_poll(hold.began), self._review_hold)
            return
        self._hold = None
        self._move(hold.parts, load, held_for=now - hold.began)
        self.on_request()

    def _move(self, parts: list[DrainedPart], load: Load, held_for: int = 0) -> None:
        before = self._avoided
        self._avoided = parts
        self._empty.intersection_update(parts)
        self._manager.emptied = cables_in(self._empty)
        how = f" (traffic was held for {format_time(held_for)})" if held_for else ""
        for kind, named, others in ((EventKind.DRAINED, parts, before), (EventKind.UNDRAINED, before, parts)):
            for part in named:
                if part not in others:
                    self._control_queue.note(kind, f"{part.name}{how}", where=part.name)
        self._manager.move_routes(cables_in(parts), load.collectives)

    # Watching the drained parts.

    def on_routes(self) -> None:
        """Called after each of the manager's notices, since any may send traffic on to a part or off it."""
        if not (self._avoided or self._needed):
            return
        needed = self._last_resorts()
        for part, (first, second) in needed.items():
            if part not in self._needed:
                what = f"{part.name} is drained, but is the only way left from xpu{first} to xpu{second}"
                self._control_queue.note(EventKind.NEEDED, what, where=part.name)
        self._needed = needed
        self._empty.difference_update(needed)
        self._manager.emptied = cables_in(self._empty)
        now = self._control_queue.now
        self._at(now, self._tell_of_empty_parts)
        if self._emptying() and self._manager.is_before_the_job:
            self._note_empty(self._emptying())
        self._look_later(now, quiet=())

    def _last_resorts(self) -> dict[DrainedPart, tuple[int, int]]:
        elsewhere = [part for part in self._drains.parts if part not in self._wanted()]
        needed = last_resorts([*self._avoided, *elsewhere], self._drains.reach_without)
        return {part: pair for part, pair in needed.items() if part in self._avoided}

    def _emptying(self) -> list[DrainedPart]:
        return [part for part in self._avoided if part not in self._empty and part not in self._needed]

    def _look_later(self, since: int, quiet: Collection[DrainedPart]) -> None:
        if self._next_look:
            self._control_queue.cancel(self._next_look)
            self._next_look = None
        if self._emptying():
            self._next_look = partial(self._look, since, quiet)
            self._at(self._next_poll(since), self._next_look)

    def _look(self, since: int, were_quiet: Collection[DrainedPart]) -> None:
        """A part must be quiet at two polls in a row, since a message may be on a host link at one."""
        self._next_look = None
        quiet = self._quiet_among(self._emptying())
        self._note_empty([part for part in quiet if part in were_quiet])
        self._look_later(since, quiet)
        self._tell_of_empty_parts()

    def _quiet_among(self, parts: list[DrainedPart]) -> list[DrainedPart]:
        load = self._devices.poll(channels=channels_in(parts), network=self._network)
        if load.is_finishing or load.is_paused:
            return []
        walks = RouteWalks(self._wiring, self._manager.routing_around(cables_in(self._avoided)))
        busy = set(map(cable_of, load.busy_channels))
        for pair in load.busy_connections:
            busy |= walks.cables_between(*pair)
        return [part for part in parts if busy.isdisjoint(part.cables)]

    def _note_empty(self, parts: list[DrainedPart]) -> None:
        self._empty.update(parts)
        self._manager.emptied = cables_in(self._empty)
        for part in parts:
            self._control_queue.note(EventKind.EMPTY, part.name, where=part.name)

    def _tell_of_empty_parts(self) -> None:
        """A part that a move is about to put back is empty, but is not safe to touch."""
        for part in self._wanted():
            is_returning = self._hold is not None and part not in self._hold.parts
            self._drains.note(part, is_empty=part in self._empty and not is_returning)
        for action in self._drains.take_due_actions():
            action()
