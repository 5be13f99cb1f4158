"""The fabric as flows find it at present: what each channel can carry, and the routes that are in use."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.link.fec import frame_loss
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of, channel_count, channels_of, reverse_of
from fabriclab.model.host_bursts import DESCRIPTOR_BYTES
from fabriclab.model.management import Notice, SetHostLink, SetSpeed
from fabriclab.model.routes import Routing
from fabriclab.model.settings import (
    FabricPlan,
    HostSettings,
    LinkLayer,
    LinkSettings,
    PathChoice,
    SwitchSettings,
    TransportSettings,
)
from fabriclab.model.speeds import Speeds
from fabriclab.model.ways import views_of
from fabriclab.model.wiring import Wiring
from fabriclab.numerics.dtypes import Array
from fabriclab.transport.congestion.choice import wants_marks
from fabriclab.transport.receiver import frames_per_ack

# A link that loses this share of its full frames counts as passing none of them.
_HOPELESS_LOSS = 0.999
# The longest payload that passes a channel which passes nothing, not even an acknowledgement.
NOTHING = -1


def bytes_per_ps(bits_per_second: float) -> float:
    return bits_per_second / (8 * SECOND)


def wire_rate(link: LinkSettings) -> float:
    """The rate at which the bytes of frames cross, headers included."""
    return bytes_per_ps(link.usable_rate) * link.flit_share


class _Figures(NamedTuple):
    """Those of one channel, which `FlowNetwork` keeps as arrays by channel."""

    rate: float
    latency: float = 0
    byte_time: float = 0
    longest_payload: float = math.inf
    loss: float = 0
    ack_share: float = 0
    wire_bytes_per_payload: float = 1


@functools.lru_cache(maxsize=1024)
def _figures_of_cable(link: LinkSettings, transport: TransportSettings, pipeline: int) -> _Figures:
    byte_time = 1 / wire_rate(link)
    lost_to_bit_errors = frame_loss(link.fec, link.ber, transport.full_frame) if link.ber else 0
    loss = 1 - (1 - link.loss) * (1 - link.corrupt) * (1 - lost_to_bit_errors)
    longest_payload = link.mtu or math.inf
    if loss >= _HOPELESS_LOSS:
        longest_payload = NOTHING
        loss = 0
    # A frame that is lost takes the wire again. Link retry also replays all that was sent after it.
    frames_wasted = 1.0
    if link.retry:
        frames_wasted += 1 + 2 * link.flight / (transport.full_frame * byte_time)
    sends_per_frame = 1 + frames_wasted * loss / (1 - loss)
    rate = wire_rate(link) * transport.mtu / transport.full_frame / sends_per_frame
    return _Figures(
        rate=rate,
        wire_bytes_per_payload=bytes_per_ps(link.usable_rate) / rate,
        latency=link.flight + link.jitter / 2 + pipeline + transport.header * byte_time,
        byte_time=byte_time,
        longest_payload=longest_payload,
        loss=0 if link.retry else loss,
        ack_share=transport.header / (frames_per_ack(transport) * transport.full_frame),
    )


def _figures_of_host_link(link: HostSettings) -> _Figures:
    rate = bytes_per_ps(link.rate)
    return _Figures(rate=rate, latency=link.latency + DESCRIPTOR_BYTES / rate, byte_time=1 / rate)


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
        link_layer_of: Callable[[int], LinkLayer | None],
    ) -> None:
        self._link_layer_of = link_layer_of
        self.wiring = wiring
        self.fabric = fabric
        self.planned_links = links
        self.planned_routing = routing
        self.links = list(links)
        self.switches = dict(switches)
        self.have_switches_changed = False
        self.speeds = Speeds()
        # By channel.
        self.host_links = dict(host_links)
        # These four are by network, as its manager last gave them out.
        self.routings = [routing for _ in fabric.networks]
        self.engines = [fabric.engines for _ in fabric.networks]
        self.give_ups = [network.transport.give_up for network in fabric.networks]
        self._connectivity = [network.connectivity for network in fabric.networks]
        self._look_at_ways()
        # The first changes with any link or route. The second also does when a connection leaves its path.
        self.state = 0
        self.version = 0
        self.dark: set[int] = set()
        self.stalled: set[int] = set()
        self._lengthened: set[int] = set()
        # By device number. A device may be paused for several reasons at once.
        self.dead: set[int] = set()
        self.pauses: Counter[int] = Counter()
        # The switches that have restarted. Their engines answer nobody until the next generation.
        self.lost_engines: set[int] = set()

        # Neither has a limit. The first pads rows, and a flow crosses the second once for each relay.
        self.unlimited_channel, self.relay_channel = channels_of(wiring.cables + wiring.nic_count)
        real_channels = channel_count(wiring.cables + wiring.nic_count)
        figures = [*map(self._figures, range(real_channels)), _Figures(math.inf), _Figures(math.inf)]
        self._table = np.array(figures, order="F")
        # The rest are by channel. This is the payload that it carries while it works.
        self.rates = self._table[:, 0]
        # The time that an empty frame takes, and what each byte of payload adds.
        self.latencies = self._table[:, 1]
        self.byte_times = self._table[:, 2]
        self.longest_payloads = self._table[:, 3]
        # The share of frames that the transport has to send again.
        self.losses = self._table[:, 4]
        # The part of its rate that a channel gives to acknowledgements, for each part that the reverse has.
        self.ack_shares = self._table[:, 5]
        # With headers, flits and the frames that are sent again.
        self.wire_bytes_per_payload = self._table[:, 6]
        self.is_paused = np.zeros(len(figures), bool)
        self.capacities = np.where(self.longest_payloads == NOTHING, 0, self.rates)

        # These are by address. An engine has no host link, and so has the unlimited channel for it.
        self.network_of = np.array([wiring.network_of(address) for address in range(len(wiring.names))])
        no_host_link = (self.unlimited_channel, self.unlimited_channel)
        host_channels = [*map(wiring.host_channels, wiring.nics), *(no_host_link for _ in wiring.switches)]
        self.from_host, self.to_host = np.array(host_channels).T
        self.channels_from = functools.cache(wiring.channels_from)

    def transport_at(self, address: int) -> TransportSettings:
        return self.fabric.networks[self.wiring.network_of(address)].transport

    @functools.cached_property
    def receivers(self) -> Array:
        """By channel of a cable."""
        return np.fromiter(map(self.wiring.receiver, range(self.wiring.channels)), np.int64)

    @functools.cached_property
    def in_ports(self) -> Array:
        """By channel of a cable, the number of the port at which it ends."""
        ports = np.zeros(self.wiring.channels, np.int64)
        for address in self.wiring.switches:
            incoming = [reverse_of(channel) for channel in self.wiring.channels_from(address)]
            ports[incoming] = range(len(incoming))
        return ports

    @property
    def paused_addresses(self) -> list[int]:
        return [self.wiring.address_of(device) for device in self.pauses if not self.wiring.is_xpu(device)]

    def broken_cables(self, network: int) -> list[int]:
        """Those of a network that do not pass its full frames at present."""
        mtu = self.fabric.networks[network].transport.mtu
        channels = np.flatnonzero((self.longest_payloads < mtu) | self.is_paused).tolist()
        cables = sorted(set(map(cable_of, channels)))
        return [cable for cable in cables if self.wiring.network_of_cable(cable) == network]

    def lengthened_cables(self, network: int) -> list[int]:
        """Those of a network that a fault has made longer."""
        cables = sorted(set(map(cable_of, self._lengthened)))
        return [cable for cable in cables if self.wiring.network_of_cable(cable) == network]

    def rates_that_marks_reveal(self, network: int, routing: Routing) -> dict[int, int]:
        """By channel, if sprayed connections are told of congestion and the paths may be unlike.

        Such a connection leaves the paths on which its frames are marked or trimmed, and so comes to use each
        by what it can carry.
        """
        transport = self.fabric.networks[network].transport
        is_told = transport.path.trims or wants_marks(transport.congestion)
        if not (transport.paths is PathChoice.SPRAY and transport.path.switches_choose and is_told):
            return {}
        wiring = self.wiring
        channels = [
            channel for cable in wiring.cables_in(NetworkId(network)) for channel in channels_of(cable)
        ]
        rates = {channel: self.links[channel].usable_rate for channel in channels}
        trunks = [each for each in channels if wiring.is_switch(min(wiring.ends(cable_of(each))))]
        return rates if routing.avoids_cables or len({rates[each] for each in trunks}) > 1 else {}

    # Changes.

    def set_link(self, channel: int, settings: LinkSettings) -> None:
        self.links[channel] = settings
        if settings.flight > self.planned_links[channel].flight:
            self._lengthened.add(channel)
        else:
            self._lengthened.discard(channel)
        self._update([channel, reverse_of(channel)])

    def set_link_up(self, channel: int, is_up: bool) -> None:
        if is_up:
            self.dark.discard(channel)
        else:
            self.dark.add(channel)
        self._update([channel])

    def set_host_link(self, command: SetHostLink) -> None:
        self.host_links[command.channel] = command.settings
        if command.is_stalled:
            self.stalled.add(command.channel)
        else:
            self.stalled.discard(command.channel)
        self._update([command.channel])

    def set_switch(self, device: int, settings: SwitchSettings) -> None:
        self.switches[self.wiring.address_of(device)] = settings
        self.have_switches_changed = True
        self._update(self._channels_at(device))

    def set_speed(self, xpu: int, now: int, command: SetSpeed) -> None:
        self.speeds.set(xpu, now, command.speed, command.until)
        # No rate changes, but work that is replayed from memory includes computing.
        self.version += 1

    def kill(self, device: int) -> None:
        self.dead.add(device)
        self._update(self._channels_at(device))

    def revive(self, device: int) -> None:
        self.dead.remove(device)
        self.lost_engines.add(self.wiring.address_of(device))
        self._update(self._channels_at(device))

    def pause(self, device: int) -> None:
        self.pauses[device] += 1
        self._update(self._channels_at(device))

    def resume(self, device: int) -> None:
        self.pauses -= Counter([device])
        self._update(self._channels_at(device))

    def learn(self, notice: Notice) -> None:
        network = notice.network
        self.routings[network] = self.planned_routing.under(notice.costs, notice.rates)
        self.engines[network] = notice.engines
        self.give_ups[network] = max(self.give_ups[network], notice.least_give_up)
        self._connectivity[network] = notice.connectivity
        if notice.generation is not None:
            self.lost_engines.difference_update(self.wiring.switches_in(network))
        self.lost_engines.difference_update(notice.fresh_engines)
        self._look_at_ways()
        self._update([])

    def _look_at_ways(self) -> None:
        self.connectivity = [each for each in self._connectivity if each]
        planned = [network.connectivity for network in self.fabric.networks if network.connectivity]
        self.ways = views_of(self.connectivity, planned, self.fabric.domain_of)

    def _channels_at(self, device: int) -> list[int]:
        """Both directions of each of its cables, or of an xPU's host links."""
        wiring = self.wiring
        if wiring.is_xpu(device):
            return [channel for nic in wiring.nics_of(device) for channel in wiring.host_channels(nic)]
        cables = wiring.cables_at(wiring.address_of(device))
        return [channel for cable in cables for channel in channels_of(cable)]

    def _update(self, channels: Iterable[int]) -> None:
        wiring = self.wiring
        for channel in channels:
            self._table[channel] = self._figures(channel)
            if wiring.is_host_channel(channel):
                xpu = wiring.xpu_of(wiring.nic_at(channel))
                is_stopped = channel in self.stalled or xpu in self.pauses
            else:
                ends = [wiring.device_number(address) for address in wiring.ends(cable_of(channel))]
                if channel in self.dark or not self.dead.isdisjoint(ends):
                    self.longest_payloads[channel] = NOTHING
                self.is_paused[channel] = any(end in self.pauses for end in ends)
                is_stopped = self.is_paused[channel] or self.longest_payloads[channel] == NOTHING
            self.capacities[channel] = 0 if is_stopped else self.rates[channel]
        self.state += 1
        self.version += 1

    def _figures(self, channel: int) -> _Figures:
        if host_link := self.host_links.get(channel):
            return _figures_of_host_link(host_link)
        far = self.wiring.receiver(channel)
        pipeline = self.switches[far].latency if far in self.switches else 0
        link = self.links[channel]
        figures = _figures_of_cable(link, self.transport_at(far), pipeline)
        # The usual credits and replay buffers are sized for the planned cable, and do not hold that back.
        back = reverse_of(channel)
        is_as_planned = link is self.planned_links[channel] and self.links[back] is self.planned_links[back]
        if link.credits or link.replay_buffer or not is_as_planned:
            return self._held_by_link_layer(channel, figures)
        return figures

    def _held_by_link_layer(self, channel: int, figures: _Figures) -> _Figures:
        """In each RTT of its cable, a port sends no more than its credits and its replay buffer hold."""
        layer = self._link_layer_of(channel)
        if layer is None or not (layer.credits or layer.replay_buffer):
            return figures
        ends = self.wiring.ends(cable_of(channel))
        transport = self.transport_at(ends[0])
        pipelines = sum(self.switches[end].latency for end in ends if end in self.switches)
        flights = self.links[channel].flight + self.links[reverse_of(channel)].flight
        round_trip = pipelines + flights + transport.full_frame * figures.byte_time
        frames = max(1, min(filter(None, (layer.credits, layer.replay_buffer))) // transport.full_frame)
        return figures._replace(rate=min(figures.rate, frames * transport.mtu / round_trip))
