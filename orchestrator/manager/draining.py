"""Moves traffic off the parts that operators drain, and back on to them."""

from __future__ import annotations

from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase
from fabriclab.orchestrator.faults.drain_state import DrainStates
from fabriclab.orchestrator.manager.managers import Managers


class Draining:
    def __init__(self, drains: DrainStates, managers: Managers, control_queue: ControlQueue) -> None:
        self._drains = drains
        self._managers = managers
        self._control_queue = control_queue
        drains.on_change = self._on_change

    def _on_change(self) -> None:
        parts = self._drains.parts
        for manager in self._managers:
            manager.link_view.set_drained(cable for part in parts for cable in part.cables)

        def note_empty() -> None:
            for part in set(parts).intersection(self._drains.parts):
                self._drains.note_empty(part, True)
            for action in self._drains.take_due_actions():
                action()

        empty_at = self._control_queue.now + 2 * self._managers.converge
        self._control_queue.at(empty_at, Phase.AUDIT, note_empty)
