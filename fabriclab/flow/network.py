"""The fabric as flows find it at present: what each channel can carry, and the routes that are in use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.link.fec import frame_loss
from fabriclab.model.channels import channel_count, reverse_of
from fabriclab.model.management import Notice, SetHostLink
from fabriclab.model.routes import Routing
from fabriclab.model.settings import FabricPlan, HostSettings, LinkSettings, SwitchSettings, TransportSettings
from fabriclab.model.ways import Ways
from fabriclab.model.wiring import Wiring
from fabriclab.transport.receiver import frames_per_ack


def bytes_per_ps(bits_per_second: float) -> float:
    return bits_per_second / (8 * SECOND)


def wire_rate(link: LinkSettings) -> float:
    """The rate at which the bytes of frames cross, headers included."""
    in_flits = 1 - link.flit_overhead / link.flit if link.flit else 1
    return bytes_per_ps(link.usable_rate) * in_flits


class FlowNetwork:
    """Channels are numbered as in the wiring. Those of host links follow, and then two that no cable has."""

    def __init__(
        self,
        wiring: Wiring,
        fabric: FabricPlan,
        *,
        links: Sequence[LinkSettings],
        switches: Mapping[int, SwitchSettings],
        host_links: Mapping[int, HostSettings],
        routing: Routing,
    ) -> None:
        self.wiring = wiring
        self.fabric = fabric
        self.links = list(links)
        self.switches = switches
        # By channel.
        self.host_links = dict(host_links)
        # These two are by network, as its manager last gave them out.
        self.routings = [routing for _ in fabric.networks]
        self.engines = [fabric.engines for _ in fabric.networks]
        self._connectivity = [network.connectivity for network in fabric.networks]
        self._look_at_ways()
        # It changes with anything that could change a flow's path or rate.
        self.version = 0
        self.dark: set[int] = set()
        self._stalled: set[int] = set()
        # By device number: how many reasons it has to be doing nothing, such as its death and pauses.
        self._stopped: dict[int, int] = {}

        real_channels = channel_count(wiring.cables + wiring.nic_count)
        self.unlimited_channel = real_channels
        self.dead_channel = real_channels + 1
        self.capacities = np.zeros(real_channels + 2)
        self.capacities[self.unlimited_channel] = np.inf
        # The part of its rate that a channel takes from the reverse one, for acknowledgements.
        self.ack_shares = np.zeros(len(self.capacities))
        self._payload_rates: dict[tuple[LinkSettings, int], float] = {}
        for channel in range(real_channels):
            self.capacities[channel] = self._capacity(channel)
        shares = [
            each.transport.header / (frames_per_ack(each.transport) * each.transport.full_frame)
            for each in fabric.networks
        ]
        self.ack_shares[: wiring.channels] = [
            shares[wiring.network_of(wiring.sender(channel))] for channel in range(wiring.channels)
        ]

    def transport_at(self, address: int) -> TransportSettings:
        return self.fabric.networks[self.wiring.network_of(address)].transport

    # Changes.

    def set_link(self, channel: int, settings: LinkSettings) -> None:
        self.links[channel] = settings
        self._update([channel])

    def set_link_up(self, channel: int, is_up: bool) -> None:
        if is_up:
            self.dark.discard(channel)
        else:
            self.dark.add(channel)
        self._update([channel])

    def set_host_link(self, command: SetHostLink) -> None:
        self.host_links[command.channel] = command.settings
        if command.is_stalled:
            self._stalled.add(command.channel)
        else:
            self._stalled.discard(command.channel)
        self._update([command.channel])

    def stop_device(self, device: int) -> None:
        self._stopped[device] = self._stopped.get(device, 0) + 1
        self._update(self._channels_of(device))

    def resume_device(self, device: int) -> None:
        self._stopped[device] -= 1
        self._update(self._channels_of(device))

    def learn(self, notice: Notice) -> None:
        self.routings[notice.network] = Routing(self.wiring, notice.costs, notice.rates)
        self.engines[notice.network] = notice.engines
        self._connectivity[notice.network] = notice.connectivity
        self._look_at_ways()
        self.version += 1

    def _look_at_ways(self) -> None:
        """The ways that are open, and then those of the plan, in which a flow waits if none is."""
        planned = [network.connectivity for network in self.fabric.networks]
        views = (self._connectivity, planned) if self.wiring.has_relays else ()
        self.ways = [Ways([each for each in view if each], self.fabric.domain_of) for view in views]

    def _channels_of(self, device: int) -> list[int]:
        wiring = self.wiring
        if wiring.is_xpu(device):
            return [channel for nic in wiring.nics_of(device) for channel in wiring.host_channels(nic)]
        return wiring.channels_from(wiring.address_of(device))

    def _update(self, channels: Sequence[int]) -> None:
        for channel in channels:
            for direction in (channel, reverse_of(channel)):
                self.capacities[direction] = self._capacity(direction)
        self.version += 1

    # What a channel can carry.

    def _capacity(self, channel: int) -> float:
        wiring = self.wiring
        if channel in self.host_links:
            is_stopped = self._stopped.get(wiring.xpu_of(wiring.nic_at(channel))) or channel in self._stalled
            return 0 if is_stopped else bytes_per_ps(self.host_links[channel].rate)
        sender = wiring.sender(channel)
        network = wiring.network_of(sender)
        if self.dark or self._stopped:
            ends = (wiring.device_number(sender), wiring.device_number(wiring.receiver(channel)))
            if not self.dark.isdisjoint((channel, reverse_of(channel))) or any(map(self._stopped.get, ends)):
                return 0
        # Nothing is sent for long in one direction unless acknowledgements come back in the other.
        if not self._payload_rate(self.links[reverse_of(channel)], network):
            return 0
        return self._payload_rate(self.links[channel], network)

    def _payload_rate(self, link: LinkSettings, network: int) -> float:
        """A frame that is lost is sent again, and so takes the wire twice. No other cost counts."""
        if (link, network) not in self._payload_rates:
            transport = self.fabric.networks[network].transport
            lost_to_bit_errors = frame_loss(link.fec, link.ber, transport.full_frame) if link.ber else 0
            arriving = (1 - link.loss) * (1 - link.corrupt) * (1 - lost_to_bit_errors)
            payload_share = transport.mtu / transport.full_frame
            self._payload_rates[link, network] = wire_rate(link) * payload_share * arriving
        return self._payload_rates[link, network]
