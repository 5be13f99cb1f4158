"""One job's part of an engine. It is an endpoint of the transport, so each message acts exactly once."""

from __future__ import annotations

from typing import Any, assert_never

from fabriclab.core.payload import Payload, joined
from fabriclab.model import offload
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.offload import Combine, Fetched, MulticastFrame, Pull, Register, Route, Tree
from fabriclab.model.settings import FabricPlan, Routes
from fabriclab.model.tenancy import NO_KEY
from fabriclab.model.trees import members_of
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.multicast import EngineMulticast
from fabriclab.switchd.engine.pulls import EnginePulls
from fabriclab.switchd.engine.reductions import EngineReductions
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.scheduler import PortScheduler

# Between engines, a frame's epoch has the partition key above the generation.
_KEY_SHIFT = 32


def partition_key_of(frame: Frame, fabric: FabricPlan) -> int:
    if fabric.is_nic(frame.src):
        return fabric.tenancy.key(fabric.xpu_of(frame.src))
    # Adding 1 allows for `NO_GENERATION`, which is -1.
    return (frame.epoch + 1) >> _KEY_SHIFT


class _PartitionContext(NetworkContext):
    """The switch's own context, except that it sends to other engines in the job's class."""

    def __init__(self, switch: NetworkContext, key: int) -> None:
        self._switch = switch
        self._class = switch.fabric.tenancy.class_of[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._switch, name)

    def class_towards(self, peer: int) -> int:
        return self._class if self._switch.fabric.is_switch(peer) else self._switch.class_towards(peer)

    def timer_order(self) -> int:
        return self._switch.timer_order()


class _PartitionEndpoint(Endpoint):
    key = NO_KEY

    def _epoch_with(self, peer: int) -> int:
        generation = super()._epoch_with(peer)
        if self._context.fabric.is_switch(peer):
            return (self.key << _KEY_SHIFT) + generation
        return generation


class Partition:
    def __init__(
        self,
        context: NetworkContext,
        key: int,
        *,
        schedulers: list[PortScheduler],
        routes: Routes,
        slots: Slots,
        miscompute: MiscomputeFault,
        adding_rates: dict[int, int],
    ) -> None:
        self.endpoint = _PartitionEndpoint(
            context if key == NO_KEY else _PartitionContext(context, key),
            schedulers=schedulers,
            port_rates=[],
            routes=routes,
            on_message=self._on_message,
            # The manager hears of a peer that is given up on, and starts a generation.
            on_unreachable=lambda peer: None,
        )
        self.endpoint.key = key
        self._key = key
        self._context = context
        self._miscompute = miscompute
        self._adding_rates = adding_rates
        self.start_afresh(slots)

    def start_afresh(self, slots: Slots) -> None:
        context = self._context
        endpoint = self.endpoint
        endpoint.start_generation()
        # The trees that have been registered, by their groups' addresses.
        self.groups: dict[int, Tree] = {}
        self.reductions = EngineReductions(context, endpoint, slots, self._miscompute, self._adding_rates)
        self._pulls = EnginePulls(context, endpoint, slots, self._miscompute)
        self._multicast = EngineMulticast(context, endpoint)

    def frames_held(self) -> int:
        return self._multicast.frames_held + self.endpoint.frames_held()

    def _on_message(self, peer: int, descriptor: bytes, parts: list[Payload]) -> None:
        message = offload.decode_for_engine(descriptor)
        payload = joined(parts)
        if self._key != NO_KEY and self._reaches_another_job(message):
            self._context.counters.partition_refusals += 1
        elif isinstance(message, offload.ReductionMessage):
            self.reductions.on_message(peer, message, payload)
        elif isinstance(message, MulticastFrame):
            self._multicast.spread(self._tree(message.route), message.copy, payload)
        elif isinstance(message, Fetched):
            self._pulls.on_fetched(message, payload)
        elif isinstance(message, Pull):
            self._pulls.pull(peer, message, self._tree(message.route))
        elif isinstance(message, Combine):
            self._pulls.combine(peer, message)
        elif isinstance(message, Register):
            self._register(message)
        else:
            assert_never(message)

    def _register(self, message: Register) -> None:
        if message.tree:
            self.groups[message.address] = message.tree
        else:
            self.groups.pop(message.address, None)

    def _reaches_another_job(self, message: offload.ForEngine) -> bool:
        """An xPU trusts its engines, so an engine must not read or write one on behalf of another job."""
        if isinstance(message, Combine):
            nics = [term.member for term in message.terms]
        elif isinstance(message, MulticastFrame | Pull):
            if not isinstance(message.route, Tree) and message.route not in self.groups:
                return True
            nics = members_of(self._tree(message.route))
        else:
            return False
        fabric = self._context.fabric
        return any(fabric.tenancy.key(fabric.xpu_of(nic)) != self._key for nic in nics)

    def _tree(self, route: Route) -> Tree:
        return route if isinstance(route, Tree) else self.groups[route]
