"""The engine is an endpoint of the transport, so whatever the wires do, each message acts exactly once."""

from __future__ import annotations

from fabriclab.core import offload
from fabriclab.core.device import Context
from fabriclab.core.frames import joined
from fabriclab.core.offload import Combine, Fetched, Pull, Register, Route, Spread, Tree
from fabriclab.core.settings import Routes
from fabriclab.switchd.engine.glitches import Glitches
from fabriclab.switchd.engine.multicast import Multicast
from fabriclab.switchd.engine.pulls import Pulls
from fabriclab.switchd.engine.reductions import Reductions
from fabriclab.switchd.engine.slots import Slots
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.lane import Lanes


class Engine:
    def __init__(self, context: Context, lanes: list[Lanes], routes: Routes, slots: int) -> None:
        # A peer that is given up on needs nothing here: the manager hears of it, and starts a generation.
        self.endpoint = Endpoint(context, lanes, [], routes, self._on_message, lambda _: None)
        self.glitches = Glitches(context)
        self._context = context
        self._total_slots = slots
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets everything, and releases no partial sum. The hosts finish what was under way."""
        context, endpoint = self._context, self.endpoint
        endpoint.drop_engine_connections()
        self.slots = Slots(self._total_slots)
        self.groups: dict[int, Tree] = {}
        self._reductions = Reductions(context, endpoint, self.slots, self.glitches)
        self._pulls = Pulls(context, endpoint, self.slots, self.glitches)
        self._multicast = Multicast(context, endpoint)

    def held(self) -> dict[str, int]:
        return {
            "slots": self.slots.total - self.slots.free,
            "reductions": len(self._reductions.active),
            "frames": self._multicast.held + self.endpoint.frames_held(),
        }

    def _on_message(self, peer: int, descriptor: bytes, parts: list[memoryview]) -> None:
        message, payload = offload.decode(descriptor), joined(parts)
        if isinstance(message, Spread):
            self._multicast.spread(self._tree(message.route), message.copy, payload)
        elif isinstance(message, Fetched):
            self._pulls.on_fetched(message, payload)
        elif isinstance(message, Pull):
            self._pulls.pull(peer, message, self._tree(message.route))
        elif isinstance(message, Combine):
            self._pulls.combine(peer, message)
        elif not isinstance(message, Register):
            self._reductions.on_message(peer, message, payload)
        elif message.tree:
            self.groups[message.address] = message.tree
        else:
            self.groups.pop(message.address, None)

    def _tree(self, route: Route) -> Tree:
        return route if isinstance(route, Tree) else self.groups[route]
