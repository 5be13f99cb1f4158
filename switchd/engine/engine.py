"""A switch's engine: a partition for each job that uses it, and the slots that they share or reserve."""

from __future__ import annotations

from fabriclab.model.device import Context
from fabriclab.model.frames import Frame
from fabriclab.model.settings import Routes
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.partition import Partition, key_of
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.scheduler import PortScheduler


class Engine:
    def __init__(
        self, context: Context, lanes: list[PortScheduler], routes: Routes, slots: int, rates: dict[int, int]
    ) -> None:
        self._rates = rates
        self.glitches = MiscomputeFault(context)
        self._context = context
        self._lanes = lanes
        self._routes = routes
        self._total_slots = slots
        self._partitions: dict[int, Partition] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets everything, and releases no partial sum. The hosts finish what was under way."""
        quotas = self._context.fabric.tenancy.reserved_slots.get(self._context.address, {})
        self._reserved = {key: Slots(count) for key, count in quotas.items()}
        # Those that no job has reserved.
        self.slots = Slots(self._total_slots - sum(quotas.values()))
        for key, partition in self._partitions.items():
            for reduction in partition.reductions.active.values():
                reduction.halt()
            partition.start_afresh(self._reserved.get(key, self.slots))

    def receive(self, frame: Frame, port: int) -> None:
        key = key_of(frame, self._context)
        if key not in self._partitions:
            slots = self._reserved.get(key, self.slots)
            self._partitions[key] = Partition(
                self._context, key, self._lanes, self._routes, slots, self.glitches, self._rates
            )
        self._partitions[key].endpoint.receive(frame, port)

    def reroute(self, routes: Routes) -> None:
        self._routes = routes
        for partition in self._partitions.values():
            partition.endpoint.reroute(routes)

    def held(self) -> dict[str, int]:
        return {
            "slots": sum(pool.total - pool.free for pool in (self.slots, *self._reserved.values())),
            "reductions": sum(len(each.reductions.active) for each in self._partitions.values()),
            "frames": sum(each.frames_held() for each in self._partitions.values()),
        }
