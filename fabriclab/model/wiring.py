"""Which devices there are, and how they are cabled.

NICs and switches have addresses: NIC i has i, and the switches follow. Cable c has two channels,
2c from its first end and 2c + 1 from its second.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Literal

from fabriclab.model.discovery import End
from fabriclab.model.names import Names

# An inner one joins a NIC to the router on its own chip, and so is no cable.
Role = Literal["uplinks", "scale_up", "inner"]


class Wiring:
    def __init__(self, xpus: int, switches: Iterable[str]) -> None:
        self.xpus = xpus
        self.names = [*(f"nic{index}" for index in range(xpus)), *switches]
        self.addresses = {name.lower(): address for address, name in enumerate(self.names)}
        # Per channel: its sender, and its place among parallel cables.
        self._senders: list[int] = []
        self._parallel_index: list[int] = []
        # Per address: the channels that it sends on, by neighbour.
        self.neighbours: list[dict[int, list[int]]] = [{} for _ in self.names]
        # Of the cables that take other settings than `links`.
        self.roles: dict[int, Role] = {}
        # How many of the last xPUs are held in reserve.
        self.spares = 0
        # By xPU, for shapes where its first switch does not say which others are near it.
        self.domains: list[int] | None = None

    def add_cable(self, first: int, second: int, role: Role | None = None) -> None:
        if role:
            self.roles[self.cables] = role
        for sender, receiver in ((first, second), (second, first)):
            parallel = self.neighbours[sender].setdefault(receiver, [])
            self._parallel_index.append(len(parallel))
            parallel.append(len(self._senders))
            self._senders.append(sender)

    def recabled(self, senders: Mapping[int, int], without: Collection[int] = ()) -> Wiring:
        """With other senders on some channels. Cables keep their numbers unless some are left out."""
        if not senders and not without:
            return self
        other = Wiring(self.xpus, self.names[self.xpus :])
        other.spares = self.spares
        other.domains = self.domains
        for cable in range(self.cables):
            if cable not in without:
                first, second = (
                    senders.get(each, self._senders[each]) for each in (2 * cable, 2 * cable + 1)
                )
                other.add_cable(first, second, self.roles.get(cable))
        return other

    @cached_property
    def by_address(self) -> Names:
        return Names(self.names)

    @cached_property
    def by_device_number(self) -> Names:
        return Names(map(self.device_name, range(self.devices)))

    @property
    def switches(self) -> range:
        return range(self.xpus, len(self.names))

    @property
    def channels(self) -> int:
        return len(self._senders)

    @property
    def cables(self) -> int:
        return self.channels // 2

    @property
    def devices(self) -> int:
        return self.xpus + len(self.names)

    @property
    def domain_of(self) -> list[int]:
        """xPUs with the same number are near each other: in one host, leaf or row."""
        return self.domains or [next(iter(near), 0) for near in self.neighbours[: self.xpus]]

    @property
    def has_scale_up(self) -> bool:
        return "scale_up" in self.roles.values()

    def is_nic(self, address: int) -> bool:
        return address < self.xpus

    def is_switch(self, address: int) -> bool:
        return address >= self.xpus

    def is_xpu(self, device: int) -> bool:
        """Of a device's number, which is no address: an xPU has its NIC's."""
        return device < self.xpus

    def is_same_as(self, other: Wiring) -> bool:
        return (self.names, self._senders) == (other.names, other._senders)

    def sender(self, channel: int) -> int:
        return self._senders[channel]

    def receiver(self, channel: int) -> int:
        return self._senders[channel ^ 1]

    def channels_from(self, address: int) -> list[int]:
        """In the order of the device's ports."""
        return [channel for parallel in self.neighbours[address].values() for channel in parallel]

    def sockets(self) -> list[End]:
        """By channel, the port that sends on it."""
        ends = {
            channel: End(address, port)
            for address in range(len(self.names))
            for port, channel in enumerate(self.channels_from(address))
        }
        return [ends[channel] for channel in range(self.channels)]

    def near_channel(self, cable: int) -> int:
        """The one from the end with the lower address: the NIC's, or the lower tier's."""
        return min(2 * cable, 2 * cable + 1, key=self.sender)

    def device_number(self, address: int) -> int:
        """xPUs come first among devices, then NICs and switches by address."""
        return self.xpus + address

    def devices_at(self, address: int) -> list[int]:
        """A switch, or an xPU and its NIC."""
        return (
            [address, self.device_number(address)] if address < self.xpus else [self.device_number(address)]
        )

    def address_of(self, device: int) -> int:
        return device if device < self.xpus else device - self.xpus

    def with_partners(self, devices: Iterable[int]) -> set[int]:
        return {each for device in devices for each in self.devices_at(self.address_of(device))}

    def device_name(self, number: int) -> str:
        return f"xpu{number}" if number < self.xpus else self.names[number - self.xpus]

    def ends(self, cable: int) -> tuple[int, int]:
        return self._senders[2 * cable], self._senders[2 * cable + 1]

    def cable_name(self, cable: int) -> str:
        return self.channel_name(2 * cable).replace("->", "-")

    def channel_name(self, channel: int, *, exactly: bool = False) -> str:
        """As a pattern, the first of parallel cables needs its index, which it has only if `exactly`."""
        name = f"{self.names[self.sender(channel)]}->{self.names[self.receiver(channel)]}"
        index = self._parallel_index[channel]
        return (
            f"{name}:{index}"
            if index or (exactly and len(self.neighbours[self.sender(channel)][self.receiver(channel)]) > 1)
            else name
        )
