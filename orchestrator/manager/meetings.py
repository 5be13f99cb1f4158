"""The manager's part in `init_process_group`, by which a script's ranks find each other's xPUs.

A script may number its ranks as it likes, and may start a new world of fewer ranks at any time. So a rank
cannot work out whose xPU has which number. Each tells the manager the place at which it meets, its number and
the world's size. Once every number has come, all get the same list. A place stands for a port, a file or a
store, but the exchange crosses the management network, so its outcome never depends on wall time.

A timeout must not hide a cause. It is an action of the control queue, which does not count as work, so the
fabric can drain and the hang analysis can free a rank that the others are waiting for.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

from fabriclab.core.errors import CollectiveMismatch, FabricError, PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.core.units import format_time
from fabriclab.core.wording import count
from fabriclab.model.management import MANAGEMENT_LATENCY, GoesOnWithout, Met, WantsMeeting
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase
from fabriclab.orchestrator.control.timeline import EventKind


class Meetings:
    def __init__(
        self,
        rank_table: RankTable,
        control_queue: ControlQueue,
        devices: Devices,
        is_known_dead: Callable[[int], bool],
    ) -> None:
        self._rank_table = rank_table
        self._control_queue = control_queue
        self._devices = devices
        self._is_known_dead = is_known_dead
        # By xPU.
        self._waiting: dict[int, WantsMeeting] = {}
        self._world_numbers = itertools.count()

    def note_ask(self, request: WantsMeeting) -> None:
        self._waiting[request.address] = request
        due = max(request.deadline, self._control_queue.now)
        self._control_queue.at(due, Phase.PLANNING, partial(self._time_out, request))

    def note_going_on(self, report: GoesOnWithout) -> None:
        """Killed ranks that a script has left behind do not fail its job, as after a `shrink`."""
        rank_table = self._rank_table
        if not report.is_certain and not rank_table.killed.issuperset(report.left_out):
            return
        if lost := rank_table.killed.intersection(report.left_out) - rank_table.excused:
            rank_table.excused.update(lost)
            what = f"to {count(report.size, 'rank')}, without {name_ranks(rank_table.ranks(lost))}"
            self._control_queue.note(EventKind.SHRUNK, what, report.time)

    def review(self) -> None:
        """Answers each meeting that is whole, or never can be. Call it when a rank asks, ends or dies."""
        rank_table = self._rank_table
        by_meeting: dict[tuple[int, str, int], list[WantsMeeting]] = {}
        for xpu, request in list(self._waiting.items()):
            if xpu in rank_table.ended or xpu in rank_table.between_attempts:
                del self._waiting[xpu]
            else:
                by_meeting.setdefault(request.meeting, []).append(request)
        for requests in by_meeting.values():
            if error := self._clash_among(requests) or self._shortage_for(requests[0]):
                self._answer(requests, Met(failure=Failure.of(error)))
            elif len(requests) == requests[0].size:
                members = tuple(each.address for each in sorted(requests, key=lambda each: each.rank))
                self._answer(requests, Met(members=members, number=next(self._world_numbers)))

    @property
    def first_deadline(self) -> int | None:
        return min((each.deadline for each in self._waiting.values()), default=None)

    def await_first_timeout(self) -> bool:
        """Once nothing else can happen, the first timeout does. Says whether there is one."""
        if self._waiting:
            self._time_out(min(self._waiting.values(), key=lambda each: each.deadline))
            return True
        return False

    def _clash_among(self, requests: list[WantsMeeting]) -> FabricError | None:
        for request in requests:
            rivals = [each.address for each in requests if each.rank == request.rank]
            if len(rivals) > 1:
                return CollectiveMismatch(
                    f"the job's {name_ranks(self._rank_table.ranks(rivals))} all called {request.what}; "
                    "give each its own rank, and each world its own port, file or store"
                )
        return None

    def _shortage_for(self, request: WantsMeeting) -> FabricError | None:
        rank_table = self._rank_table
        gone = [xpu for xpu in request.members if self._has_gone(xpu)]
        if len(request.members) - len(gone) >= request.size:
            return None
        ranks = rank_table.ranks(gone)
        killed = [xpu for xpu in gone if xpu in rank_table.killed]
        why = f"but xpu{killed[0]} is dead" if killed else "whose script has ended"
        return PeerUnreachable(f"{request.what} depends on {name_ranks(ranks)}, {why}", ranks)

    def _has_gone(self, xpu: int) -> bool:
        """A rank that has failed is not counted, since its own error is about to stop the job."""
        rank_table = self._rank_table
        if xpu in rank_table.killed:
            return self._is_known_dead(xpu)
        end = rank_table.ended.get(xpu)
        return xpu in rank_table.between_attempts or (end is not None and end.failure is None)

    def _time_out(self, request: WantsMeeting) -> None:
        if self._waiting.get(request.address) is not request:
            return
        present = {xpu for xpu, each in self._waiting.items() if each.meeting == request.meeting}
        absent = self._rank_table.ranks(xpu for xpu in request.members if xpu not in present)
        waited = format_time(request.deadline - request.time)
        problem = (
            f"{request.what} timed out after {waited}; the job's {name_ranks(absent)} did not come there"
        )
        left = request.deadline - self._control_queue.now
        self._answer([request], Met(failure=Failure.of(PeerUnreachable(problem, absent))), delay=left)

    def _answer(self, requests: list[WantsMeeting], answer: Met, delay: int = 0) -> None:
        for request in requests:
            del self._waiting[request.address]
            self._devices.order(request.address, answer, max(delay, MANAGEMENT_LATENCY))
