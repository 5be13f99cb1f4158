"""Which devices there are, and how they are cabled.

Two numberings are in use, and only this package does arithmetic on them:

- An *address* is where frames are sent. The NIC of xPU i has address i, and the switches follow the NICs.
- A *device number* covers everything that can be a process: first the xPUs, and then the NICs and switches in
  the order of their addresses.

`channels` says how cables and their directions are numbered.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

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


class Wiring:
    """A shape lays the cables with `add_cable`. After that a wiring does not change."""

    def __init__(
        self, xpus: int, switches: Iterable[str], *, spares: int = 0, domains: list[int] | None = None
    ) -> None:
        """The last `spares` xPUs are held in reserve. `domains` overrides the default of `domain_of`."""
        self.xpus = xpus
        self.spares = spares
        # The name of each NIC and switch, by address.
        self.names = [*(f"nic{index}" for index in range(xpus)), *switches]
        self.addresses = {name.lower(): address for address, name in enumerate(self.names)}
        # For each address, the channels that it sends on, grouped by the neighbour that they lead to.
        self.neighbours: list[dict[int, list[int]]] = [{} for _ in self.names]
        # By cable. Ordinary cables have no entry.
        self.roles: dict[int, CableRole] = {}
        self._domains = domains
        # For each channel, its sender and its index among the parallel channels to the same neighbour.
        self._senders: list[int] = []
        self._parallel_index: list[int] = []

    def add_cable(self, first: int, second: int, role: CableRole | None = None) -> None:
        if role:
            self.roles[self.cables] = role
        for sender, receiver in ((first, second), (second, first)):
            parallel = self.neighbours[sender].setdefault(receiver, [])
            self._parallel_index.append(len(parallel))
            parallel.append(len(self._senders))
            self._senders.append(sender)

    def recabled(self, senders: Mapping[int, int], without: Collection[int] = ()) -> Wiring:
        """A copy with other senders on some channels. Cables keep their numbers unless some are left out."""
        if not senders and not without:
            return self
        other = Wiring(self.xpus, self.switch_names, spares=self.spares, domains=self._domains)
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
        """Their addresses, which are also the indices of their xPUs."""
        return range(self.xpus)

    @property
    def switches(self) -> range:
        """Their addresses."""
        return range(self.xpus, len(self.names))

    @property
    def devices(self) -> int:
        return self.xpus + len(self.names)

    def is_nic(self, address: int) -> bool:
        return address < self.xpus

    def is_switch(self, address: int) -> bool:
        return address >= self.xpus

    def is_xpu(self, device: int) -> bool:
        """Takes a device number, since an address cannot tell an xPU from its NIC."""
        return device < self.xpus

    def is_spare(self, address: int) -> bool:
        return self.xpus - self.spares <= address < self.xpus

    def device_number(self, address: int) -> int:
        """The number of the NIC or switch at this address. An xPU's number is its index."""
        return self.xpus + address

    def address_of(self, device: int) -> int:
        """An xPU has the address of its NIC."""
        return device if self.is_xpu(device) else device - self.xpus

    def devices_at(self, address: int) -> list[int]:
        """The numbers of an xPU and its NIC, or the number of a switch."""
        if self.is_nic(address):
            return [address, self.device_number(address)]
        return [self.device_number(address)]

    def with_partners(self, devices: Iterable[int]) -> set[int]:
        """These devices, the NIC of each xPU among them, and the xPU of each NIC."""
        return {each for device in devices for each in self.devices_at(self.address_of(device))}

    @property
    def domain_of(self) -> list[int]:
        """By xPU, a number that it shares with those near it. By default, those on the same first switch."""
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
        return CableRole.SCALE_UP in self.roles.values()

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

    def host_channels(self, xpu: int) -> tuple[int, int]:
        """The channel from this xPU to its NIC, and the one back."""
        return channels_of(self.cables + xpu)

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
        return self.names[self.xpus :]

    @cached_property
    def by_address(self) -> Names:
        return Names(self.names)

    @cached_property
    def by_device_number(self) -> Names:
        return Names(map(self.device_name, range(self.devices)))

    def device_name(self, device: int) -> str:
        return f"xpu{device}" if self.is_xpu(device) else self.names[self.address_of(device)]

    def cable_name(self, cable: int, *, exactly: bool = False) -> str:
        there, _ = channels_of(cable)
        return self.channel_name(there, exactly=exactly).replace("->", "-")

    def channel_name(self, channel: int, *, exactly: bool = False) -> str:
        """Such as `nic0->sw0`, or `nic0->sw0:1` for the second of parallel channels.

        As a pattern, a name with no index matches all the parallel ones, so `exactly` gives the first `:0`.
        """
        sender = self.sender(channel)
        receiver = self.receiver(channel)
        name = f"{self.names[sender]}->{self.names[receiver]}"
        index = self._parallel_index[channel]
        if index or (exactly and len(self.neighbours[sender][receiver]) > 1):
            return f"{name}:{index}"
        return name
