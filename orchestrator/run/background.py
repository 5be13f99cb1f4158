"""Keeps background jobs from counting as work.

They would keep the fabric busy for ever, so a foreground job that is stuck would never be found out. Once the
foreground has done nothing for a while, and has nothing under way, their programs are held. The fabric then
drains as it would without them, and they go on if a foreground program runs again.
"""

from __future__ import annotations

from fabriclab.core.units import US
from fabriclab.model.tenancy import Hold
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.runtime.protocol import Pulse, TakePulse

_PATIENCE = 50 * US


class Background:
    def __init__(self, fabric: ControlPlane) -> None:
        self.held: set[int] = set()
        self._fabric = fabric
        self._rank_table = fabric.rank_table
        self._last_pulse: int | None = None
        if self._running():
            self._look_later()

    def _running(self) -> list[int]:
        return [xpu for xpu in self._rank_table.running() if xpu in self._rank_table.background]

    @property
    def is_all_that_runs(self) -> bool:
        rank_table = self._rank_table
        return (
            bool(rank_table.background)
            and not rank_table.all_ended
            and rank_table.background.issuperset(rank_table.running())
        )

    def on_foreground_ran(self) -> None:
        self._last_pulse = None
        if self.held:
            self._order(False)
            self.held = set()
            self._look_later()

    def _look_later(self) -> None:
        self._fabric.control_queue.at(self._fabric.control_queue.now + _PATIENCE, Phase.AUDIT, self._look)

    def _look(self) -> None:
        fabric = self._fabric
        rank_table = self._rank_table
        xpus = [xpu for xpu in rank_table.rank_of if xpu not in rank_table.background]
        devices = [device for xpu in xpus for device in fabric.wiring.devices_at(xpu)]
        answers = fabric.clock.ask_all(TakePulse(devices), Pulse)
        pulse = None if any(each.is_busy for each in answers) else sum(each.wire_bytes for each in answers)
        if pulse is not None and pulse == self._last_pulse:
            self.held = set(self._running())
            self._order(True)
        elif self._running():
            self._look_later()
        self._last_pulse = pulse

    def _order(self, held: bool) -> None:
        for xpu in sorted(self.held.difference(self._rank_table.ended)):
            self._fabric.devices.order(xpu, Hold(held))
