"""Under `transport.burst: auto`, keeps a connection to single frames while it contends with others.

Where a controller reacts to marks or delay, or flows hold each other back around a cycle of lossless links,
single frames decide the outcome. There a connection starts frame by frame, and doubles its bursts for as long
as it meets no queue. The first sign of one takes it back to single frames.

This belongs to the simulation, and not to the NIC that is simulated.
"""

from __future__ import annotations

from fabriclab.model.settings import TransportSettings

# Bursts double once this many windows have been acknowledged with no sign of a queue.
_WINDOWS_TO_DOUBLE = 2
# An RTT above this many base RTTs, and what bursts themselves add, shows a queue.
_QUEUED_RTTS = 2


class BurstGovernor:
    def __init__(self, settings: TransportSettings, window: int) -> None:
        # The most frames that may move as one.
        self.allowed = 1
        self._settings = settings
        self._frames_to_double = _WINDOWS_TO_DOUBLE * window
        self._quiet_frames = 0
        self._frame_time = settings.frame_time

    def on_acknowledged(self, frames: int) -> None:
        self._quiet_frames += frames
        if self._quiet_frames >= self._frames_to_double:
            self._quiet_frames = 0
            self.allowed = min(2 * self.allowed, self._settings.burst)

    def on_rtt(self, rtt_ps: int) -> None:
        # A burst is acknowledged once it is whole, and the answer may wait behind another on each cable.
        own_delay = (self._settings.path.cables + 1) * self.allowed * self._frame_time
        if rtt_ps > _QUEUED_RTTS * self._settings.rtt_ps + own_delay:
            self.on_contention()

    def on_contention(self) -> None:
        self.allowed = 1
        self._quiet_frames = 0
