"""A link's MTU: the sending port discards each frame with a longer payload, and counts it as a giant.

That happens before the frame takes any credit or a place in the replay buffer, so link retry does not bring
it back, and the short frames behind it are not held up. Only payload counts, as it does for `transport.mtu`,
so equal figures fit whatever headers and telemetry add.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import EVERY_ABILITY

if TYPE_CHECKING:
    from fabriclab.link.port import Scheduler


class MtuFilter:
    """It stands between a port and its scheduler, and only while the link's MTU is below the transport's."""

    def __init__(self, context: NetworkContext, scheduler: Scheduler, mtu: int, reading: PortReading) -> None:
        self._context = context
        self._transport = context.network.transport
        self._scheduler = scheduler
        self._mtu = mtu
        self._reading = reading

    def pull(self, held_back: int = 0) -> Frame | None:
        while frame := self._scheduler.pull(held_back):
            if self._longest_payload(frame) <= self._mtu:
                return frame
            self._context.counters.giants += frame.count
            self._reading.giants += frame.count
            self._context.debug("frame above the MTU", size=frame.size)
        return None

    def pending(self) -> bool:
        return self._scheduler.pending()

    def _longest_payload(self, frame: Frame) -> int:
        if frame.checked_class:
            # A path check is padded to the length of the frames that it asks about.
            return frame.size - self._transport.header
        if not frame.is_data:
            return 0
        if frame.count == 1:
            return len(frame.payload)
        # A burst starts with a full frame, at the MTU that its two ends have agreed on.
        abilities = self._context.fabric.abilities
        limits = (abilities.get(end, EVERY_ABILITY).mtu for end in (frame.src, frame.dst))
        return min([self._transport.mtu, *filter(None, limits)])
