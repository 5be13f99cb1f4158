"""Detects a PFC deadlock: a cycle of devices in which flow control holds each back for the next.

A port that has been held back for long reports that. Each report is an edge in a wait-for graph, from the
port's device to the device at the far end. A breadth-first search then looks for a cycle through that edge.
"""

from __future__ import annotations

from collections import deque

from fabriclab.model.channels import cable_of
from fabriclab.model.management import HeldBack
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.control.timeline import EventKind


class PfcDeadlockDetector:
    def __init__(self, wiring: Wiring, control_queue: ControlQueue, report_lifetime_ps: int) -> None:
        # The latest cycle in words, if there has been one. The errors that follow from it quote this.
        self.found: str | None = None
        self._wiring = wiring
        self._control_queue = control_queue
        self._report_lifetime_ps = report_lifetime_ps
        # When each device last reported being held back by each neighbour, by their addresses.
        self._waits_for: dict[int, dict[int, int]] = {}

    def on_held_back(self, report: HeldBack) -> None:
        wiring = self._wiring
        if report.gave_queue_up:
            self._control_queue.note(
                EventKind.WATCHDOG,
                f"{wiring.channel_name(report.channel)} was held back, and drops its queue",
                report.time,
                wiring.cable_name(cable_of(report.channel)),
            )
            return
        self._waits_for.setdefault(report.address, {})[wiring.receiver(report.channel)] = report.time
        if cycle := self._cycle_through(report.address, since=report.time - self._report_lifetime_ps):
            names = [wiring.names[address] for address in cycle]
            self.found = f"flow control pauses {' -> '.join(names)} in a cycle"
            self._control_queue.note(EventKind.DEADLOCK, self.found, report.time, names[0])

    def _cycle_through(self, start: int, since: int) -> list[int] | None:
        """The shortest cycle from `start` back to it, made of the edges that were reported since then."""
        paths = deque([[start]])
        seen = set()
        while paths:
            path = paths.popleft()
            for neighbour, reported_at in self._waits_for.get(path[-1], {}).items():
                if reported_at < since or neighbour in seen:
                    continue
                if neighbour == start:
                    return [*path, start]
                seen.add(neighbour)
                paths.append([*path, neighbour])
        return None
