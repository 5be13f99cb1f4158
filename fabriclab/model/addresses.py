"""The addresses of a fabric's one or two networks. No other module does arithmetic on them.

An address is where frames are sent. They are given out in this order:

1. The NICs of the scale-out network, so that `nic<i>` has address i, which is also the index of its xPU.
2. The NICs of the scale-up network, if there is one.
3. The switches of the scale-up network. They come before the others so that no address inside a server
   depends on the number of switches between servers.
4. The switches of the scale-out network.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable


class NetworkId(enum.IntEnum):
    """A fabric with one network has only the first. Lists that are by network are in this order."""

    SCALE_OUT = 0
    SCALE_UP = 1

    @property
    def title(self) -> str:
        return self.name.lower().replace("_", "-")


class Addresses:
    """The questions that both a wiring and a device's plan can answer."""

    __slots__ = ()

    xpus: int
    # The NICs of all networks.
    nic_count: int
    first_scale_out_switch: int
    # By xPU, a number that it shares with those near it: its scale-up domain, or its host, leaf or row.
    domain_of: list[int]
    # With two networks, what `domain_of` would be if the xPU's scale-up domain were the whole fabric.
    inner_domain_of: list[int] | None

    @property
    def network_ids(self) -> list[NetworkId]:
        return list(NetworkId)[: self.nic_count // self.xpus]

    @property
    def has_two_networks(self) -> bool:
        return self.nic_count > self.xpus

    def is_nic(self, address: int) -> bool:
        return address < self.nic_count

    def is_switch(self, address: int) -> bool:
        return address >= self.nic_count

    def network_of(self, address: int) -> NetworkId:
        is_scale_up = self.xpus <= address < self.first_scale_out_switch
        return NetworkId.SCALE_UP if is_scale_up else NetworkId.SCALE_OUT

    def network_among(self, xpus: Iterable[int]) -> NetworkId:
        """The scale-up network if all these xPUs are in one domain, and otherwise the scale-out one."""
        if self.has_two_networks and len({self.domain_of[xpu] for xpu in xpus}) == 1:
            return NetworkId.SCALE_UP
        return NetworkId.SCALE_OUT

    def domains_in(self, network: NetworkId) -> list[int]:
        """By xPU, the domains that a collective on this network may work inside first."""
        if network is NetworkId.SCALE_UP and self.inner_domain_of:
            return self.inner_domain_of
        return self.domain_of

    def nic_of(self, xpu: int, network: int) -> int:
        """The address of this xPU's NIC on that network."""
        return network * self.xpus + xpu

    def nics_of(self, xpu: int) -> range:
        """The addresses of this xPU's NICs, by network."""
        return range(xpu, self.nic_count, self.xpus)

    def nics_in(self, network: int) -> range:
        """The addresses of this network's NICs, by xPU."""
        return range(self.nic_of(0, network), self.nic_of(self.xpus, network))

    def xpu_of(self, nic: int) -> int:
        return nic % self.xpus
