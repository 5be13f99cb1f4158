"""One job's part of an engine. It is an endpoint of the transport, so each message acts exactly once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fabriclab.model import offload
from fabriclab.model.device import Context
from fabriclab.model.frames import Frame, joined
from fabriclab.model.offload import Combine, Fetched, MulticastFrame, Pull, Register, Route, Tree
from fabriclab.model.settings import Routes
from fabriclab.model.tenancy import NO_KEY
from fabriclab.switchd.engine.miscompute import MiscomputeFault
from fabriclab.switchd.engine.multicast import EngineMulticast
from fabriclab.switchd.engine.pulls import EnginePulls
from fabriclab.switchd.engine.reductions import EngineReductions
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.scheduler import PortScheduler

# Between engines, a frame carries its partition key above the generation in its epoch.
_KEY_SHIFT = 32


def key_of(frame: Frame, context: Context) -> int:
    if frame.src < context.fabric.xpus:
        return context.fabric.tenancy.key(frame.src)
    # Adding 1 allows for `NO_GENERATION`.
    return (frame.epoch + 1) >> _KEY_SHIFT


class _JobsContext(Context):
    """The switch's own, but for the class in which it sends to other engines."""

    def __init__(self, whole: Context, key: int) -> None:
        self._whole = whole
        self._class = whole.fabric.tenancy.class_of[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def class_towards(self, peer: int) -> int:
        return self._whole.class_towards(peer) if peer < self._whole.fabric.xpus else self._class

    def timer_order(self) -> int:
        return self._whole.timer_order()


class _JobsEndpoint(Endpoint):
    key = NO_KEY

    def _epoch_with(self, peer: int) -> int:
        return super()._epoch_with(peer) + (
            self.key << _KEY_SHIFT if peer >= self._context.fabric.xpus else 0
        )

    def _is_stale(self, frame: Frame, peer: int) -> bool:
        return frame.epoch != self._epoch_with(peer)


class Partition:
    def __init__(
        self,
        context: Context,
        key: int,
        lanes: list[PortScheduler],
        routes: Routes,
        slots: Slots,
        glitches: MiscomputeFault,
        rates: dict[int, int],
    ) -> None:
        own = context if key == NO_KEY else _JobsContext(context, key)
        # A peer that is given up on needs nothing here: the manager hears of it, and starts a generation.
        self.endpoint = _JobsEndpoint(own, lanes, [], routes, self._on_message, lambda _: None)
        self.endpoint.key = self._key = key
        self._context = context
        self._glitches = glitches
        self._rates = rates
        self.start_afresh(slots)

    def start_afresh(self, slots: Slots) -> None:
        context = self._context
        endpoint = self.endpoint
        endpoint.drop_engine_connections()
        self.groups: dict[int, Tree] = {}
        self.reductions = EngineReductions(context, endpoint, slots, self._glitches, self._rates)
        self._pulls = EnginePulls(context, endpoint, slots, self._glitches)
        self._multicast = EngineMulticast(context, endpoint)

    def frames_held(self) -> int:
        return self._multicast.held + self.endpoint.frames_held()

    def _on_message(self, peer: int, descriptor: bytes, parts: list[memoryview]) -> None:
        message = offload.decode(descriptor)
        payload = joined(parts)
        if self._key != NO_KEY and self._names_strangers(message):
            self._context.counters.partition_refusals += 1
        elif isinstance(message, MulticastFrame):
            self._multicast.spread(self._tree(message.route), message.copy, payload)
        elif isinstance(message, Fetched):
            self._pulls.on_fetched(message, payload)
        elif isinstance(message, Pull):
            self._pulls.pull(peer, message, self._tree(message.route))
        elif isinstance(message, Combine):
            self._pulls.combine(peer, message)
        elif not isinstance(message, Register):
            self.reductions.on_message(peer, message, payload)
        elif message.tree:
            self.groups[message.address] = message.tree
        else:
            self.groups.pop(message.address, None)

    def _names_strangers(self, message: offload.Message) -> bool:
        """An xPU takes an engine's word, so the engine must not read or write for another job's."""
        named: list[int] = []
        if isinstance(message, Combine):
            named = [term.member for term in message.terms]
        elif isinstance(message, MulticastFrame | Pull):
            if not isinstance(message.route, Tree) and message.route not in self.groups:
                return True
            named = list(_members(self._tree(message.route)))
        return any(self._context.fabric.tenancy.key(xpu) != self._key for xpu in named)

    def _tree(self, route: Route) -> Tree:
        return route if isinstance(route, Tree) else self.groups[route]


def _members(tree: Tree) -> Iterator[int]:
    for child in tree.children:
        yield from _members(child) if isinstance(child, Tree) else (child,)
