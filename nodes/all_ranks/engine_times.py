"""How long data takes through the engines of an idle fabric.

Three things can set its rate: the links, the adders, which take a share `reduce_efficiency` of a port's rate,
and the slots. A frame holds a slot for a round trip, so the slots are a window. Adders and slots are not
channels of the fabric, so a job's calls share them here, by taking turns.
"""

from __future__ import annotations

import copy
import math
from typing import Self

import numpy as np

from fabriclab.flow.network import FlowNetwork, wire_rate
from fabriclab.nodes.all_ranks.traffic import Costs
from fabriclab.nodes.collectives.phases.phase import EngineUse, InEngines, PullHop, TreeHop
from fabriclab.numerics.dtypes import Array


class EngineTimes:
    def __init__(self, network: FlowNetwork, partition_key: int) -> None:
        """It must be made before any fault, since an adder keeps the rate that it was built with."""
        self._network = network
        self._fabric = network.fabric
        self._planned_links = list(network.links)
        self._partition_key = partition_key
        self._payload_rates: dict[int, dict[int, float]] = {}
        # By xPU, since calls of different xPUs use different ports of the engines.
        self._free_at = np.zeros(network.fabric.xpus)

    def idle_copy(self) -> Self:
        """The same engines, for calls that take no turns with those of this one."""
        twin = copy.copy(self)
        twin._free_at = np.zeros_like(self._free_at)
        return twin

    def take_turn(self, senders: Array, start: float, busy: float) -> float:
        """How long a call that needs the adders or slots for this long waits for the job's earlier calls."""
        if not busy:
            return 0
        xpus = senders[senders < len(self._free_at)]
        wait = max(0.0, float(self._free_at[xpus].max()) - start)
        self._free_at[xpus] = start + wait + busy
        return wait

    def busy(self, phase: InEngines, costs: Costs) -> Array:
        """By flow: how long the engine that it leads to needs for the phase."""
        if phase.use is EngineUse.MULTICAST:
            return np.zeros(len(phase.hops))
        in_slots = self._time_in_slots(phase, costs)
        if phase.use is EngineUse.PULL:
            return in_slots
        longer: Array = np.maximum(in_slots, self._time_in_adders(phase))
        return longer

    def latencies(self, phase: InEngines, costs: Costs) -> Array:
        """By group: how long the first frame takes to come out, with the round trip of a reduction's join."""
        through: Array = _by_hop(phase, costs.delays + costs.frame_times).sum(axis=1)
        if phase.use is not EngineUse.REDUCTION:
            return through
        joining: Array = _by_hop(phase, costs.latencies).sum(axis=1)
        if not phase.flows.sizes.any():
            return joining
        # The credit ends at the NIC, where the operands are waiting by then.
        with_join: Array = joining + through - self._both_host_links(phase)
        return with_join

    def _both_host_links(self, phase: InEngines) -> int:
        return self._fabric.networks[phase.network].tuning.host_latency

    def _holding_times(self, phase: InEngines, costs: Costs) -> Array:
        """By flow: how long a frame holds a slot of the engine that the flow leads to."""
        if phase.use is EngineUse.PULL:
            by_hop = _by_hop(phase, costs.delays + costs.frame_times)
            fetching: Array = by_hop[phase.groups, PullHop.FETCH] + by_hop[phase.groups, PullHop.OPERAND]
            return fetching
        # From when its credit leaves the engine until the operands of the farthest member are there.
        by_hop = _by_hop(phase, costs.latencies + costs.frame_times)
        in_leaves = by_hop[:, TreeHop.FROM_LEAF] + by_hop[:, TreeHop.TO_LEAF] - self._both_host_links(phase)
        in_roots = in_leaves + by_hop[:, TreeHop.FROM_ROOT] + by_hop[:, TreeHop.TO_ROOT]
        times: Array = np.where(
            phase.hops == TreeHop.TO_LEAF, in_leaves[phase.groups], in_roots[phase.groups]
        )
        return times

    def _time_in_slots(self, phase: InEngines, costs: Costs) -> Array:
        holding_times = self._holding_times(phase, costs)
        takes_slots = phase.slots_taken > 0
        engines, engine_of = np.unique(phase.flows.receivers[takes_slots], return_inverse=True)
        held = np.bincount(engine_of, (phase.slots_taken * holding_times)[takes_slots], len(engines))
        times = np.zeros(len(holding_times))
        times[takes_slots] = (held / [self._slots_in(engine) for engine in engines.tolist()])[engine_of]
        return times

    def _slots_in(self, engine: int) -> int:
        reserved = self._fabric.tenancy.reserved_slots.get(engine, {})
        unreserved = self._network.switches[engine].reduce_slots - sum(reserved.values())
        return max(1, reserved.get(self._partition_key, unreserved))

    def _time_in_adders(self, phase: InEngines) -> Array:
        """Reductions that come from one neighbour share its rate."""
        flows = phase.flows
        times = np.zeros(len(flows.sizes))
        were_built_fast = self._fabric.networks[phase.network].tuning.engine_efficiency in (None, 1)
        if were_built_fast and not self._network.have_switches_changed:
            return times
        is_operand = phase.slots_taken > 0
        addresses = int(flows.senders.max()) + 1
        keys = flows.receivers[is_operand] * addresses + flows.senders[is_operand]
        pairs, pair_of = np.unique(keys, return_inverse=True)
        rates = [self._adding_rate(*divmod(pair, addresses)) for pair in pairs.tolist()]
        times[is_operand] = (np.bincount(pair_of, flows.totals[is_operand], len(pairs)) / rates)[pair_of]
        return times

    def _adding_rate(self, engine: int, neighbour: int) -> float:
        """`neighbour` is an xPU or another engine."""
        efficiency = self._network.switches[engine].reduce_efficiency
        if efficiency == 1:
            return math.inf
        if engine not in self._payload_rates:
            wiring = self._network.wiring
            transport = self._fabric.networks[wiring.network_of(engine)].transport
            rates = self._payload_rates.setdefault(engine, {})
            for channel in wiring.channels_from(engine):
                far = wiring.receiver(channel)
                end = far if wiring.is_switch(far) else wiring.xpu_of(far)
                payload_rate = wire_rate(self._planned_links[channel]) * transport.mtu / transport.full_frame
                rates[end] = min(payload_rate, rates.get(end, math.inf))
        return efficiency * self._payload_rates[engine][neighbour]


def _by_hop(phase: InEngines, times: Array) -> Array:
    """By group and hop: the longest of these times, which are by flow."""
    longest = np.zeros((phase.groups.max() + 1, max(len(TreeHop), len(PullHop))))
    np.maximum.at(longest, (phase.groups, phase.hops), times)
    return longest
