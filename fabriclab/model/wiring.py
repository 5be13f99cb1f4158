"""Which devices there are, and how they are cabled.

Two numberings are in use, and only this package does arithmetic on them:

- An *address* is where frames are sent. `addresses` says in what order NICs and switches get theirs.
- A *device number* covers everything that can be a process: first the xPUs, and then the NICs and switches in
  the order of their addresses.

`channels` says how cables and their directions are numbered.

A fabric with two networks is one wiring too. No cable joins the two, and only the xPUs are on both.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from fabriclab.model.addresses import Addresses, NetworkId
from fabriclab.model.channels import cable_of, channels_of, reverse_of
from fabriclab.model.discovery import End
from fabriclab.model.names import Names


class CableRole(enum.StrEnum):
    """What sets a cable apart from the ordinary ones, which take the settings under `links`."""

    # Between two tiers of switches.
    UPLINKS = "uplinks"
    # Between the xPUs of one host.
    SCALE_UP = "scale_up"
    # Between a NIC and the router on its own chip. Nobody buys, trains or miswires such a cable.
    INNER = "inner"


class Wiring(Addresses):
    """A shape lays the cables with `add_cable`. Once a topology is loaded, its wiring does not change."""

    def __init__(
        self,
        xpus: int,
        switches: Iterable[str],
        *,
        spares: int = 0,
        domains: list[int] | None = None,
        servers: list[int] | None = None,
        scale_up_switches: int | None = None,
    ) -> None:
        """The last `spares` xPUs are held in reserve. `domains` overrides the default of `domain_of`.

        `scale_up_switches` adds a second network, which has that many of the first `switches`.
        """
        prefixes = ("nic",) if scale_up_switches is None else ("nic", "upnic")
        self.xpus = xpus
        self.spares = spares
        self.nic_count = xpus * len(prefixes)
        self.first_scale_out_switch = self.nic_count + (scale_up_switches or 0)
        # By xPU, the number of its server. None for a fabric that has no servers.
        self.server_of = servers
        self.inner_domain_of = None
        # Whether xPUs pass data on for each other. They do if there are two networks, or if the one network
        # has no path between some of them.
        self.has_relays = self.has_two_networks
        # The name of each NIC and switch, by address.
        self.names = [*(f"{prefix}{index}" for prefix in prefixes for index in range(xpus)), *switches]
        self.addresses = {name.lower(): address for address, name in enumerate(self.names)}
        # For each address, the channels that it sends on, grouped by the neighbour that they lead to.
        self.neighbours: list[dict[int, list[int]]] = [{} for _ in self.names]
        # By cable. Ordinary cables have no entry.
        self.roles: dict[int, CableRole] = {}
        self._domains = domains
        # For each channel, its sender and its index among the parallel channels to the same neighbour.
        self._senders: list[int] = []
        self._parallel_index: list[int] = []
        self._cables_by_network: list[list[int]] = [[] for _ in NetworkId]

    def add_cable(self, first: int, second: int, role: CableRole | None = None) -> None:
        if role:
            self.roles[self.cables] = role
        self._cables_by_network[self.network_of(first)].append(self.cables)
        for sender, receiver in ((first, second), (second, first)):
            parallel = self.neighbours[sender].setdefault(receiver, [])
            self._parallel_index.append(len(parallel))
            parallel.append(len(self._senders))
            self._senders.append(sender)

    def recabled(self, senders: Mapping[int, int], without: Collection[int] = ()) -> Wiring:
        """A copy with other senders on some channels. Cables keep their numbers unless some are left out."""
        if not senders and not without:
            return self
        other = Wiring(
            self.xpus,
            self.switch_names,
            spares=self.spares,
            domains=self._domains,
            servers=self.server_of,
            scale_up_switches=len(self.switches_in(NetworkId.SCALE_UP)) if self.has_two_networks else None,
        )
        other.has_relays = self.has_relays
        other.inner_domain_of = self.inner_domain_of
        for cable in range(self.cables):
            if cable not in without:
                first, second = (senders.get(each, self._senders[each]) for each in channels_of(cable))
                other.add_cable(first, second, self.roles.get(cable))
        return other

    def is_same_as(self, other: Wiring) -> bool:
        return self.names == other.names and self._senders == other._senders

    # Addresses and device numbers.

    @property
    def nics(self) -> range:
        """The addresses of the NICs of all networks."""
        return range(self.nic_count)

    @property
    def switches(self) -> range:
        """The addresses of the switches of all networks."""
        return range(self.nic_count, len(self.names))

    def switches_in(self, network: NetworkId) -> range:
        if network is NetworkId.SCALE_UP:
            return range(self.nic_count, self.first_scale_out_switch)
        return range(self.first_scale_out_switch, len(self.names))

    def addresses_in(self, network: NetworkId) -> list[int]:
        return [*self.nics_in(network), *self.switches_in(network)]

    @property
    def devices(self) -> int:
        return self.xpus + len(self.names)

    def is_xpu(self, device: int) -> bool:
        """Takes a device number, since an address cannot tell an xPU from its NIC."""
        return device < self.xpus

    def is_spare(self, address: int) -> bool:
        return self.is_nic(address) and self.xpu_of(address) >= self.xpus - self.spares

    def device_number(self, address: int) -> int:
        """The number of the NIC or switch at this address. An xPU's number is its index."""
        return self.xpus + address

    def address_of(self, device: int) -> int:
        """An xPU has the address of its scale-out NIC."""
        return device if self.is_xpu(device) else device - self.xpus

    def addresses_of(self, devices: Iterable[int]) -> set[int]:
        """The addresses of these devices. An xPU stands for all its NICs."""
        with_partners = self.with_partners(devices)
        return {self.address_of(device) for device in with_partners if not self.is_xpu(device)}

    def node_of(self, xpu: int) -> list[int]:
        """The device numbers of this xPU and its NICs."""
        return [xpu, *map(self.device_number, self.nics_of(xpu))]

    def dying_with(self, device: int) -> list[int]:
        """This device and those that cannot outlive it: an xPU's NICs, and the xPU of an only NIC."""
        address = self.address_of(device)
        is_only_nic = self.is_nic(address) and not self.has_two_networks
        return self.node_of(address) if self.is_xpu(device) or is_only_nic else [device]

    def with_partners(self, devices: Iterable[int]) -> set[int]:
        """These devices, and those that die with them."""
        return {each for device in devices for each in self.dying_with(device)}

    @cached_property
    def servers(self) -> list[list[int]]:
        """The device numbers of each server: its xPUs, their NICs, and the switches inside it."""
        if self.server_of is None:
            return []
        servers: list[list[int]] = [[] for _ in range(max(self.server_of) + 1)]
        for xpu, server in enumerate(self.server_of):
            servers[server] += self.node_of(xpu)
        for switch in self.switches:
            served = {self.server_of[xpu] for xpu in self._xpus_scaled_up_by(switch)}
            if len(served) == 1:
                servers[served.pop()].append(self.device_number(switch))
        return servers

    @cached_property
    def xpus_by_server(self) -> list[list[int]]:
        return [list(filter(self.is_xpu, devices)) for devices in self.servers]

    def _xpus_scaled_up_by(self, switch: int) -> list[int]:
        """The xPUs whose scale-up cables end at this switch."""
        is_scale_up = self.network_of(switch) is NetworkId.SCALE_UP
        return [
            self.xpu_of(far)
            for far, channels in self.neighbours[switch].items()
            if self.is_nic(far)
            and (is_scale_up or self.roles.get(cable_of(channels[0])) is CableRole.SCALE_UP)
        ]

    @cached_property
    def domain_of(self) -> list[int]:  # type: ignore[override]
        """By default, the xPUs of a domain are those with the same first switch."""
        return self._domains or [next(iter(self.neighbours[nic]), 0) for nic in self.nics]

    # Cables and channels.

    @property
    def channels(self) -> int:
        return len(self._senders)

    @property
    def cables(self) -> int:
        return self.channels // 2

    @property
    def has_scale_up(self) -> bool:
        """Whether the xPUs of a domain have faster cables among themselves, in a network or within one."""
        return self.has_two_networks or CableRole.SCALE_UP in self.roles.values()

    def network_of_cable(self, cable: int) -> NetworkId:
        there, _ = channels_of(cable)
        return self.network_of(self._senders[there])

    def cables_in(self, network: NetworkId) -> list[int]:
        return list(self._cables_by_network[network])

    def is_inner(self, cable: int) -> bool:
        return self.roles.get(cable) is CableRole.INNER

    def sender(self, channel: int) -> int:
        return self._senders[channel]

    def receiver(self, channel: int) -> int:
        return self._senders[reverse_of(channel)]

    def ends(self, cable: int) -> tuple[int, int]:
        """The addresses at the cable's first and second end."""
        there, back = channels_of(cable)
        return self._senders[there], self._senders[back]

    def channels_from(self, address: int) -> list[int]:
        """The channels that this NIC or switch sends on, in the order of its ports."""
        return [channel for parallel in self.neighbours[address].values() for channel in parallel]

    def cables_at(self, address: int) -> list[int]:
        """The cables of this NIC or switch, in the order of its ports."""
        return [cable_of(channel) for channel in self.channels_from(address)]

    def upward_channel(self, cable: int) -> int:
        """The channel from the end with the lower address, which is a NIC or a switch of the lower tier."""
        return min(channels_of(cable), key=self.sender)

    def host_channels(self, nic: int) -> tuple[int, int]:
        """The channel to this NIC from its xPU, and the one back."""
        return channels_of(self.cables + nic)

    def is_host_channel(self, channel: int) -> bool:
        return channel >= self.channels

    def nic_at(self, host_channel: int) -> int:
        """The address of the NIC whose host link has this channel."""
        return cable_of(host_channel) - self.cables

    def sending_ports(self) -> list[End]:
        """By channel, the port that sends on it."""
        ports = {
            channel: End(address, port)
            for address in range(len(self.names))
            for port, channel in enumerate(self.channels_from(address))
        }
        return [ports[channel] for channel in range(self.channels)]

    # Names.

    @property
    def switch_names(self) -> list[str]:
        return self.names[self.nic_count :]

    @cached_property
    def by_address(self) -> Names:
        return Names(self.names)

    @cached_property
    def by_device_number(self) -> Names:
        return Names(map(self.device_name, range(self.devices)))

    @cached_property
    def by_server(self) -> Names:
        return Names(f"host{number}" for number in range(len(self.servers)))

    def device_name(self, device: int) -> str:
        return f"xpu{device}" if self.is_xpu(device) else self.names[self.address_of(device)]

    def cable_name(self, cable: int, *, exactly: bool = False) -> str:
        there, _ = channels_of(cable)
        return self.channel_name(there, exactly=exactly).replace("->", "-")

    def host_link_name(self, nic: int) -> str:
        return f"xpu{self.xpu_of(nic)}-{self.names[nic]}"

    def channel_name(self, channel: int, *, exactly: bool = False) -> str:
        """Such as `nic0->sw0`, or `nic0->sw0:1` for the second of parallel channels.

        As a pattern, a name with no index matches all the parallel ones, so `exactly` gives the first `:0`.
        """
        if self.is_host_channel(channel):
            nic = self.nic_at(channel)
            to_nic, _ = self.host_channels(nic)
            ends = [self.device_name(self.xpu_of(nic)), self.names[nic]]
            return "->".join(ends if channel == to_nic else reversed(ends))
        sender = self.sender(channel)
        receiver = self.receiver(channel)
        name = f"{self.names[sender]}->{self.names[receiver]}"
        index = self._parallel_index[channel]
        if index or (exactly and len(self.neighbours[sender][receiver]) > 1):
            return f"{name}:{index}"
        return name
