"""The queues in front of one port, on a switch whose ports share one buffer."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.link.buffer_pool import BufferPool
from fabriclab.link.flow_control import RxFlowControl
from fabriclab.link.port import Port
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.settings import SwitchSettings
from fabriclab.switchd.egress import Egress, QueueEntry


class SharedEgress(Egress):
    """Every queued frame is charged to the pool, whether it came over a lossy link or a lossless one."""

    def __init__(
        self,
        context: NetworkContext,
        settings: SwitchSettings,
        port: Port,
        *,
        ecn: tuple[int, ...],
        draw: Callable[[], float],
        pool: BufferPool,
    ) -> None:
        super().__init__(context, settings, port, ecn=ecn, draw=draw)
        self._pool = pool

    def admit(self, frame: Frame, ingress: RxFlowControl | None) -> bool:
        pool = self._pool
        # With an alpha above 1, the threshold alone would let in a frame that is larger than what is free.
        self._limit = pool.threshold if frame.size <= pool.free else 0
        number = frame.traffic_class
        before = self.queued_bytes[number]
        is_admitted = super().admit(frame, ingress)
        # A trimmed frame adds nothing to this class. Its header has been charged by a call of its own.
        pool.used += self.queued_bytes[number] - before
        return is_admitted

    def _bytes_beside(self, queued: int) -> int:
        return self._pool.used

    def _dequeue(self, number: int) -> QueueEntry:
        # The room is freed first, since the frame's ingress goes by it when it decides to end a pause.
        frame, _, _ = self._queues[number][0]
        self._pool.used -= frame.size
        return super()._dequeue(number)
