"""A switch's engine: a partition for each job that uses it, and the slots that they share or reserve.

A slot holds one chunk of a reduction until every member's operand has come. Slots are few, so the engine
hands them out as credit, and a member sends a chunk only once that has a slot. No operand is ever dropped or
queued for want of one. The engine is an endpoint of the reliable transport, so each operand arrives exactly
once, and needs no bitmap against duplicates. A slot keeps the operands apart and adds them in the tree's
order, so the order of their arrival cannot change a result's bits.

An engine holds nothing that cannot be lost, and never recovers state. When a switch restarts or the trees
must change, the manager starts a new generation, which every device learns of in the same instant. Each
engine then forgets all its work and releases no partial sum, and the hosts finish what was under way (see
`nodes.services.offload.host_fallback`).

The generation is the epoch of every connection with an engine, so a frame of an older one is refused, however
long it was delayed. A restarted switch has no generation until the manager gives it one. So the operands of
two different tries can never meet in one slot.
"""

from __future__ import annotations

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.settings import Routes, SwitchPlan, TransportSettings
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.partition import Partition, partition_key_of
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.scheduler import PortScheduler


class Engine:
    def __init__(self, context: NetworkContext, plan: SwitchPlan, schedulers: list[PortScheduler]) -> None:
        self.miscompute = MiscomputeFault(context)
        self._context = context
        self._schedulers = schedulers
        self._routes = plan.routes
        self._total_slots = plan.settings.reduce_slots
        self._adding_rates = _adding_rates(plan, context.network.transport)
        # By partition key.
        self._partitions: dict[int, Partition] = {}
        # As in `HoldConnections`, for a partition that is made during a hold.
        self._unheld: frozenset[int] | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets everything, for a new generation."""
        quotas = self._context.fabric.tenancy.reserved_slots.get(self._context.address, {})
        self._reserved = {key: Slots(count) for key, count in quotas.items()}
        # The slots that no job has reserved.
        self.slots = Slots(self._total_slots - sum(quotas.values()))
        for key, partition in self._partitions.items():
            partition.reductions.halt()
            partition.start_afresh(self._slots_for(key))

    def reconfigure(self, plan: SwitchPlan) -> None:
        """Reductions that are under way share the rates, and so go on at the new ones."""
        self._adding_rates.clear()
        self._adding_rates.update(_adding_rates(plan, self._context.network.transport))

    def _slots_for(self, key: int) -> Slots:
        return self._reserved.get(key, self.slots)

    def receive(self, frame: Frame, port: int) -> None:
        key = partition_key_of(frame, self._context.fabric)
        if key not in self._partitions:
            self._partitions[key] = Partition(
                self._context,
                key,
                schedulers=self._schedulers,
                routes=self._routes,
                slots=self._slots_for(key),
                miscompute=self.miscompute,
                adding_rates=self._adding_rates,
            )
            if self._unheld is not None:
                self._partitions[key].endpoint.hold(self._unheld)
        self._partitions[key].endpoint.receive(frame, port)

    def reroute(self, routes: Routes) -> None:
        self._routes = routes
        for partition in self._partitions.values():
            partition.endpoint.reroute(routes)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [partition.endpoint for partition in self._partitions.values()]

    def hold(self, except_to: frozenset[int]) -> None:
        self._unheld = except_to
        for endpoint in self.endpoints:
            endpoint.hold(except_to)

    def release(self) -> None:
        self._unheld = None
        for endpoint in self.endpoints:
            endpoint.release()

    def held(self) -> dict[str, int]:
        partitions = self._partitions.values()
        return {
            "slots": sum(pool.total - pool.free for pool in (self.slots, *self._reserved.values())),
            "reductions": sum(len(partition.reductions.active) for partition in partitions),
            "frames": sum(partition.frames_held() for partition in partitions),
        }


def _adding_rates(plan: SwitchPlan, transport: TransportSettings) -> dict[int, int]:
    """By neighbour: the rate at which the engine adds its operands. Empty if adding takes no time.

    That rate is a share of the payload that the neighbour's slowest port brings.
    """
    efficiency = plan.settings.reduce_efficiency
    if efficiency == 1:
        return {}
    rates: dict[int, int] = {}
    for port in plan.ports:
        link = port.settings
        frame_rate = link.usable_rate * link.flit_share
        rate = max(1, round(efficiency * frame_rate * transport.mtu / transport.full_frame))
        rates[port.far_address] = min(rate, rates.get(port.far_address, rate))
    return rates
