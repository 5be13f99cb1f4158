"""The settings of each direction of each host link, as planned and under faults."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fabriclab.model.settings import HostLinkPlan, HostSettings, ReceivingRates
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.tuning import kernel_latency


class HostLinks:
    def __init__(self, topology: Topology, cable_rates: Sequence[int]) -> None:
        """`cable_rates` has the rate of each NIC's cables together."""
        self.cable_rates = cable_rates
        self._topology = topology
        self._wiring = topology.wiring
        # These two are by network.
        self._kernel_latencies = [kernel_latency(topology, each) for each in self._wiring.network_ids]
        self.planned_receivers = [self.receivers_in(each, changes={}) for each in self._wiring.network_ids]
        # By channel, the changes of each fault that names it.
        self._fault_changes: dict[int, list[Mapping[str, Any]]] = defaultdict(list)
        for fault in topology.faults:
            for channel in fault.host_channels:
                self._fault_changes[channel].append(fault.changes)

    def settings(self, channel: int, changes: Mapping[str, Any] | None = None) -> HostSettings:
        """The keys under `host`, then the channel's overrides, and then these changes of faults."""
        nic = self._wiring.nic_at(channel)
        network = self._wiring.network_of(nic)
        keys = self._topology.keys_of(network).host
        own = {**self._topology.host_overrides.get(channel, {}), **(changes or {})}
        latency = own.get("delay", keys.latency)
        usual_load_latency = keys.latency // 2 if keys.load_latency is None else keys.load_latency
        # Loads cross the same wires, so they gain or lose as much as DMA does.
        load_latency = max(0, usual_load_latency + latency - keys.latency)
        kernel = self._kernel_latencies[network]
        return HostSettings(
            rate=own.get("rate") or keys.rate or self.cable_rates[nic],
            latency=latency + kernel,
            load_latency=load_latency + kernel,
        )

    def receivers_in(self, network: int, changes: Mapping[int, Mapping[str, Any]]) -> ReceivingRates:
        """`changes` are those of the faults that are in force, by channel."""
        rates = []
        for nic in self._wiring.nics_in(network):
            _, to_xpu = self._wiring.host_channels(nic)
            rates.append(self.settings(to_xpu, changes.get(to_xpu)).rate)
        ((usual, _),) = Counter(rates).most_common(1)
        others = {xpu: rate for xpu, rate in enumerate(rates) if rate != usual}
        return ReceivingRates(usual=usual, fastest=max(rates), others=others)

    def plan(self, channel: int) -> HostLinkPlan:
        nic = self._wiring.nic_at(channel)
        settings = self.settings(channel)
        return HostLinkPlan(
            name=self._wiring.channel_name(channel),
            channel=channel,
            settings=settings,
            cable_rate=self.cable_rates[nic],
            receivers=self.planned_receivers[self._wiring.network_of(nic)]
            if self.is_slow_sender(channel, settings)
            else None,
        )

    def is_slow_sender(self, channel: int, settings: HostSettings) -> bool:
        """Whether the channel leads to a NIC whose cables could run ahead of it."""
        nic = self._wiring.nic_at(channel)
        to_nic, _ = self._wiring.host_channels(nic)
        return channel == to_nic and settings.rate < self.cable_rates[nic]

    def lookahead(self, channel: int, *, with_loads: bool) -> int:
        """It holds under every fault, and under any mix of them, since only one delay is ever in force."""
        variants = [self.settings(channel, each) for each in (None, *self._fault_changes.get(channel, ()))]
        latencies = [each.latency for each in variants]
        if with_loads:
            latencies += [each.load_latency for each in variants]
        # Even the smallest message takes a picosecond to send.
        return min(latencies) + 1
