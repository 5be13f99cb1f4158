"""A switch's choice among equally good ports: ECMP, pinned or sprayed, as the frame's entropy says."""

from __future__ import annotations

from fabriclab.core.rng import stable_hash
from fabriclab.model.frames import Frame
from fabriclab.model.readings import EcmpSpread
from fabriclab.model.settings import FabricPlan, SwitchPlan

_FLOWS_REMEMBERED = 2**16

# The ports among which it chooses.
_Group = tuple[int, ...]
# A source, a destination and an entropy, with the group.
_Flow = tuple[int, int, int, _Group]


class LoadBalancer:
    def __init__(self, plan: SwitchPlan, fabric: FabricPlan) -> None:
        self._plan = plan
        seed = plan.settings.hash_seed
        self._hash_seed = stable_hash(fabric.seed, plan.name) if seed is None else seed
        # Saves hashing every frame.
        self._port_of_flow: dict[_Flow, int] = {}
        # How many flows ECMP has put on each port of a group.
        self._flow_counts: dict[_Group, list[int]] = {}
        # By class and group.
        self._spray_turns: dict[tuple[int, _Group], int] = {}

    def choose(self, frame: Frame, group: _Group, in_port: int) -> int:
        if frame.entropy > 0:
            flow = (frame.src, frame.dst, frame.entropy, group)
            return self._port_of_flow[flow] if flow in self._port_of_flow else self._hash(flow)
        if frame.entropy < 0:
            moves = -1 - frame.entropy
            return group[(in_port + moves) % len(group)]
        # Each class is sprayed in turns of its own. Otherwise data and acknowledgements that alternate
        # would each keep to half of the ports.
        key = (frame.traffic_class, group)
        turn = self._spray_turns.get(key, self._plan.address) + 1
        self._spray_turns[key] = turn
        return group[turn % len(group)]

    def _hash(self, flow: _Flow) -> int:
        src, dst, entropy, group = flow
        place = stable_hash(self._hash_seed, src, dst, entropy) % len(group)
        self._flow_counts.setdefault(group, [0] * len(group))[place] += 1
        if len(self._port_of_flow) == _FLOWS_REMEMBERED:
            self._port_of_flow.clear()
        self._port_of_flow[flow] = group[place]
        return group[place]

    def spreads(self) -> list[EcmpSpread]:
        ports = self._plan.ports
        return [
            EcmpSpread(channels=tuple(ports[index].channel for index in group), flows=counts.copy())
            for group, counts in self._flow_counts.items()
        ]
