"""A switch's choice among equally good ports: ECMP or pinned, as the frame's entropy says.

A frame with no entropy is left to the switch. That sprays it in turn or by weight, or routes it adaptively.
"""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.model.hashing import hash_seed_of, hashed_place, pinned_place
from fabriclab.model.readings import EcmpSpread
from fabriclab.model.settings import PathChoice, Routes, SwitchPlan
from fabriclab.switchd.egress import Egress

_FLOWS_REMEMBERED = 2**16

# The ports among which it chooses.
_Group = tuple[int, ...]
# A source, a destination and an entropy, with the group.
_Flow = tuple[int, int, int, _Group]


class LoadBalancer:
    def __init__(self, context: NetworkContext, plan: SwitchPlan, egresses: Sequence[Egress]) -> None:
        self._context = context
        self._plan = plan
        self._egresses = egresses
        self._hash_seed = hash_seed_of(context.fabric.seed, plan.name, plan.settings.hash_seed)
        # Saves hashing every frame.
        self._port_of_flow: dict[_Flow, int] = {}
        # How many flows ECMP has put on each port of a group.
        self._flow_counts: dict[_Group, list[int]] = {}
        # By class and group.
        self._spray_turns: dict[tuple[int, _Group], int] = {}

    def reroute(self, routes: Routes) -> None:
        """Called when the manager has given the switch a new table."""

    def choose(self, frame: Frame, group: _Group, in_port: int) -> int:
        if frame.entropy > 0:
            flow = (frame.src, frame.dst, frame.entropy, group)
            return self._port_of_flow[flow] if flow in self._port_of_flow else self._hash(flow)
        if frame.entropy < 0:
            return group[pinned_place(frame.entropy, in_port, len(group))]
        # Each class is sprayed in turns of its own. Otherwise data and acknowledgements that alternate
        # would each keep to half of the ports.
        key = (frame.traffic_class, group)
        turn = self._spray_turns.get(key, self._plan.address) + 1
        self._spray_turns[key] = turn
        return group[turn % len(group)]

    def _hash(self, flow: _Flow) -> int:
        src, dst, entropy, group = flow
        place = hashed_place(self._hash_seed, src, dst, entropy, len(group), self._hash_weights(dst, group))
        self._flow_counts.setdefault(group, [0] * len(group))[place] += 1
        if len(self._port_of_flow) == _FLOWS_REMEMBERED:
            self._port_of_flow.clear()
        self._port_of_flow[flow] = group[place]
        return group[place]

    def _hash_weights(self, destination: int, group: _Group) -> tuple[int, ...]:
        return ()

    def spreads(self) -> list[EcmpSpread]:
        ports = self._plan.ports
        return [
            EcmpSpread(channels=tuple(ports[index].channel for index in group), flows=counts.copy())
            for group, counts in self._flow_counts.items()
        ]


class AdaptiveBalancer(LoadBalancer):
    """Gives each frame to the port that will be empty first. It sees only this switch's own queues."""

    def choose(self, frame: Frame, group: _Group, in_port: int) -> int:
        if frame.entropy:
            return super().choose(frame, group, in_port)
        waits = [self._egresses[port].time_to_empty() for port in group]
        least = min(waits)
        # Ties take turns, or all the switches of a tier would start on the same port.
        key = (frame.traffic_class, group)
        turn = self._spray_turns.get(key, self._plan.address) + 1
        while waits[turn % len(group)] != least:
            turn += 1
        self._spray_turns[key] = turn
        return group[turn % len(group)]


class WeightedBalancer(LoadBalancer):
    """Shares out sprayed bytes, and hashed flows as in WCMP, by the weights in the forwarding table."""

    def __init__(self, context: NetworkContext, plan: SwitchPlan, egresses: Sequence[Egress]) -> None:
        super().__init__(context, plan, egresses)
        self._routes = plan.routes
        # By class, group and weights: how far each port is behind its share, as in smooth round-robin.
        self._deficits: dict[tuple[int, _Group, tuple[int, ...]], list[int]] = {}
        # The groups in which flows were not meant to spread evenly, so that diagnosis leaves them alone.
        self._uneven_groups: set[tuple[int, ...]] = set()

    def reroute(self, routes: Routes) -> None:
        before = self._routes
        if routes.site_weights != before.site_weights or routes.direct_weights != before.direct_weights:
            self._port_of_flow.clear()
        self._routes = routes

    def choose(self, frame: Frame, group: _Group, in_port: int) -> int:
        weights = self._routes.weights_towards(frame.dst, self._context.site_of)
        if frame.entropy or not weights:
            return super().choose(frame, group, in_port)
        deficits = self._deficits.setdefault((frame.traffic_class, group, weights), [0] * len(group))
        for place, weight in enumerate(weights):
            deficits[place] += weight * frame.size
        place = deficits.index(max(deficits))
        deficits[place] -= sum(weights) * frame.size
        return group[place]

    def _hash_weights(self, destination: int, group: _Group) -> tuple[int, ...]:
        weights = self._routes.weights_towards(destination, self._context.site_of)
        if weights:
            self._uneven_groups.add(tuple(self._plan.ports[port].channel for port in group))
        return weights

    def spreads(self) -> list[EcmpSpread]:
        return [spread for spread in super().spreads() if spread.channels not in self._uneven_groups]


def balancer_for(context: NetworkContext, plan: SwitchPlan, egresses: Sequence[Egress]) -> LoadBalancer:
    kinds = {PathChoice.ADAPTIVE: AdaptiveBalancer, PathChoice.WEIGHTED: WeightedBalancer}
    return kinds.get(context.network.transport.paths, LoadBalancer)(context, plan, egresses)
