"""A job's checker, and each xPU's part in it. The xPU's services and calls report to that part."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fabriclab.model.races import Findings
from fabriclab.nodes.races.judge import Judge
from fabriclab.nodes.races.local import LocalAccesses
from fabriclab.nodes.races.order import Point
from fabriclab.nodes.races.remote import RemoteAccesses, Windows
from fabriclab.nodes.races.sites import Sites
from fabriclab.numerics.dtypes import Array


@dataclass(slots=True)
class _Meeting:
    """One collective call."""

    starts: list[Point] = field(default_factory=list)
    left: int = 0


@dataclass(slots=True)
class _Message:
    # What its receiver learns.
    sent: list[Point]
    # What its sender learns once the send has ended, if that waits for the `recv`.
    ends: list[Point] | None


class JobChecker:
    def __init__(self, members: Sequence[int]) -> None:
        self.findings = Findings()
        self.judge = Judge(len(members), self.findings)
        self.sites = Sites()
        self.windows = Windows()
        self.meetings: dict[Hashable, _Meeting] = {}
        # By sender, receiver and number: the program's own messages that have not been received.
        self.messages: dict[tuple[int, int, int], _Message] = {}
        # A rank that has yet to start knows nothing, and keeps the others' accesses from being forgotten.
        self._unstarted = {xpu: RankChecker(self, xpu, rank) for rank, xpu in enumerate(members)}

    def start_rank(self, address: int, rank: int) -> RankChecker:
        return self._unstarted.pop(address, None) or RankChecker(self, address, rank)

    def finish(self) -> Findings:
        self.judge.finish()
        return self.findings


class RankChecker:
    def __init__(self, job: JobChecker, address: int, rank: int) -> None:
        self.findings = job.findings
        self.local = LocalAccesses(job.judge, job.sites, rank)
        self.remote = RemoteAccesses(job.judge, self.local, job.windows, address)
        self._job = job
        self._address = address

    def open_window(self, key: int, array: Array) -> None:
        self.local.open(self._job.windows.exposures[self._address, key], array)

    def close_window(self, key: int) -> None:
        self.local.close(self._job.windows.exposures.pop((self._address, key)))

    def waited(self, key: int, index: int, value: Any, comparison: str, goal: Any) -> None:
        # Another task may have freed the window in the same instant.
        if window := self._job.windows.exposures.get((self._address, key)):
            self.local.waited(window, index, value, comparison, goal)

    @contextlib.contextmanager
    def meeting(self, key: Hashable, size: int | None) -> Iterator[None]:
        """What is inside returns only once all have come to it. With no size, spares may still `join`."""
        self._job.judge.keep_up()
        sources = self.local.take_sources()
        meeting = self._job.meetings.setdefault(key, _Meeting())
        meeting.starts.append(self.local.publish())
        try:
            yield
            self._leave(meeting, sources)
        finally:
            meeting.left += 1
            if meeting.left == size:
                del self._job.meetings[key]

    def join(self, key: Hashable) -> None:
        self._leave(self._job.meetings.setdefault(key, _Meeting()), [])

    def _leave(self, meeting: _Meeting, sources: list[Point]) -> None:
        # The first to leave joins the starts, so that the others need not.
        if len(meeting.starts) > 1:
            meeting.starts = [self._job.judge.order.point(meeting.starts)]
        self.local.learn(*meeting.starts, *sources)

    def sent(self, peer: int, number: int, done: asyncio.Future[Any], *, is_rendezvous: bool) -> None:
        self._job.judge.keep_up()
        sources = self.local.take_sources()
        message = _Message([self.local.publish(), *sources], sources if is_rendezvous else None)
        self._job.messages[self._address, peer, number] = message
        self.remote.ends_with(done, sources)

    def matched(self, peer: int, number: int) -> None:
        """A `recv` asks for the data of a rendezvous."""
        message = self._job.messages.get((peer, self._address, number))
        if message and message.ends is not None:
            message.ends.append(self.local.publish())

    def received(self, peer: int, number: int) -> None:
        if message := self._job.messages.pop((peer, self._address, number), None):
            self.local.learn(*message.sent)

    def end(self, *, has_died: bool = False) -> None:
        self.local.is_over = True
        actor = self.local.actor

        def note() -> None:
            actor.has_ended = True
            actor.is_dead = actor.is_dead or has_died

        self._job.judge.in_turn(note)
