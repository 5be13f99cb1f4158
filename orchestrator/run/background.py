"""Holds the background jobs while the foreground is idle, so that they cannot hide a hang.

A hang is found when the fabric has nothing left to do, and a background job would keep it busy for ever. So
the foreground's devices are polled. If none is busy and none has sent a byte between two polls, the
background programs are held. The fabric then drains as it would without them. They are released as soon as a
foreground program runs again.
"""

from __future__ import annotations

from fabriclab.core.units import US
from fabriclab.model.tenancy import Hold
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.runtime.protocol import Pulse, TakePulse

_POLL_INTERVAL = 50 * US


class BackgroundJobs:
    def __init__(self, control_plane: ControlPlane) -> None:
        # The xPUs whose programs are being held.
        self.held: set[int] = set()
        self._control_plane = control_plane
        self._rank_table = control_plane.rank_table
        # The foreground's bytes on the wire at the last poll. It is None if the foreground was busy.
        self._last_wire_bytes: int | None = None
        if self._running():
            self._schedule_poll()

    @property
    def are_all_that_runs(self) -> bool:
        rank_table = self._rank_table
        return (
            bool(rank_table.background)
            and not rank_table.all_ended
            and rank_table.background.issuperset(rank_table.running())
        )

    def on_foreground_ran(self) -> None:
        self._last_wire_bytes = None
        if self.held:
            self._send_to_held(Hold(held=False))
            self.held = set()
            self._schedule_poll()

    def _running(self) -> list[int]:
        return [xpu for xpu in self._rank_table.running() if xpu in self._rank_table.background]

    def _schedule_poll(self) -> None:
        control_queue = self._control_plane.control_queue
        control_queue.at(control_queue.now + _POLL_INTERVAL, Phase.AUDIT, self._poll)

    def _poll(self) -> None:
        wire_bytes = self._wire_bytes_of_idle_foreground()
        if wire_bytes is not None and wire_bytes == self._last_wire_bytes:
            self.held = set(self._running())
            self._send_to_held(Hold(held=True))
        elif self._running():
            self._schedule_poll()
        self._last_wire_bytes = wire_bytes

    def _wire_bytes_of_idle_foreground(self) -> int | None:
        """All that the foreground's devices have sent so far, or None if one of them is busy."""
        wiring = self._control_plane.wiring
        xpus = [xpu for xpu in self._rank_table.rank_of if xpu not in self._rank_table.background]
        devices = [device for xpu in xpus for device in wiring.node_of(xpu)]
        pulses = self._control_plane.clock.ask_all(TakePulse(devices), Pulse)
        if any(pulse.is_busy for pulse in pulses):
            return None
        return sum(pulse.wire_bytes for pulse in pulses)

    def _send_to_held(self, command: Hold) -> None:
        for xpu in sorted(self.held.difference(self._rank_table.ended)):
            self._control_plane.devices.order(xpu, command)
