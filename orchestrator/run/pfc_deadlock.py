"""Finds ports that flow control holds back in a circle, each waiting for the next."""

from __future__ import annotations

from fabriclab.model.channels import cable_of
from fabriclab.model.management import HeldBack
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.control.timeline import EventKind


class PfcDeadlockDetector:
    def __init__(self, wiring: Wiring, control_queue: ControlQueue, memory: int) -> None:
        """A report counts for `memory` picoseconds."""
        # For the errors that follow.
        self.found: list[str] = []
        self._wiring = wiring
        self._control_queue = control_queue
        self._memory = memory
        self._waits: dict[int, dict[int, int]] = {}

    def hear(self, report: HeldBack) -> None:
        wiring = self._wiring
        start = report.address
        if report.gave_queue_up:
            self._control_queue.note(
                EventKind.WATCHDOG,
                f"{wiring.channel_name(report.channel)} was held back, and drops its queue",
                report.time,
                wiring.cable_name(cable_of(report.channel)),
            )
            return
        self._waits.setdefault(start, {})[wiring.receiver(report.channel)] = report.time
        paths = [[start]]
        seen = set()
        for path in paths:
            for far in [
                far
                for far, time in self._waits.get(path[-1], {}).items()
                if time >= report.time - self._memory
            ]:
                if far == start:
                    circle = " -> ".join(wiring.names[each] for each in [*path, far])
                    self.found[:] = [f"flow control pauses {circle} in a cycle"]
                    self._control_queue.note(
                        EventKind.DEADLOCK, self.found[0], report.time, wiring.names[start]
                    )
                    return
                if far not in seen:
                    seen.add(far)
                    paths.append([*path, far])
