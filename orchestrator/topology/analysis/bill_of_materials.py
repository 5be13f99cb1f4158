"""The bill of materials, and what it comes to in power, cost and failures."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fabriclab.core import PACKAGE
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of
from fabriclab.orchestrator.files.validation import Model, validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.analysis.cabling import attachments_of, cables_of
from fabriclab.orchestrator.topology.keys.optics import optics_named
from fabriclab.orchestrator.topology.loading.load import Topology

# The figures in ports.yaml and optics.yaml are for a port or cable of this rate, and scale with the rate.
_REFERENCE_RATE = 800e9


class _Port(Model):
    watts: float
    cost: float


@functools.cache
def _port(owner: str) -> _Port:
    return validate(_Port, read_yaml(PACKAGE / "orchestrator/topology/analysis/ports.yaml").part(owner))


@dataclass(frozen=True)
class DeviceGroup:
    """Devices that are alike. `ports` and `Gbps` are those of one; `watts` and `cost` are of all."""

    count: int
    ports: int
    Gbps: float
    watts: float
    cost: float


@dataclass(frozen=True)
class CableGroup:
    """Cables that are alike. Without optics they have no figures."""

    count: int
    optics: str | None
    Gbps: float
    watts: float | None = None
    cost: float | None = None
    failures_per_year: float | None = None


@dataclass(frozen=True)
class Totals:
    """A total is None if a part has no figure, since a sum without it would pass for the whole."""

    watts: float | None
    cost: float | None
    failures_per_year: float | None


@dataclass(frozen=True)
class Bill:
    nics: list[DeviceGroup]
    routers: list[DeviceGroup]
    switches: list[DeviceGroup]
    cables: list[CableGroup]

    @property
    def unpriced_cables(self) -> int:
        return sum(each.count for each in self.cables if not each.optics)

    @property
    def optics(self) -> Totals | None:
        """The totals of the cables that name their optics."""
        fitted = [each for each in self.cables if each.optics]
        return _totals([], fitted) if fitted else None

    @property
    def total(self) -> Totals:
        return _totals([*self.nics, *self.routers, *self.switches], self.cables)


def bill_of(topology: Topology, network: NetworkId | None = None) -> Bill:
    """That of one network, or by default of all."""
    wiring = topology.wiring
    ports = [0] * len(wiring.names)
    rates = [0] * len(wiring.names)
    kinds: Counter[tuple[str | None, int]] = Counter()
    for cable in cables_of(wiring, network):
        there, back = topology.links_of(cable)
        # Parts are bought for the faster direction.
        rate = max(there.rate, back.rate)
        kinds[there.optics or back.optics or None, rate] += 1
        for end in wiring.ends(cable):
            ports[end] += 1
            rates[end] += rate

    def devices(addresses: Iterable[int], port: _Port) -> list[DeviceGroup]:
        groups = []
        wanted = (address for address in addresses if network in (None, wiring.network_of(address)))
        alike = Counter((ports[address], rates[address]) for address in wanted)
        for (port_count, rate), count in alike.most_common():
            scale = count * rate / _REFERENCE_RATE
            watts = port.watts * scale
            cost = port.cost * scale
            groups.append(DeviceGroup(count=count, ports=port_count, Gbps=rate / 1e9, watts=watts, cost=cost))
        return groups

    on_an_xpu = set(attachments_of(wiring))
    return Bill(
        nics=devices((nic for nic in wiring.nics if nic in on_an_xpu), _port("xpu")),
        routers=devices((each for each in wiring.switches if each in on_an_xpu), _port("xpu")),
        switches=devices((each for each in wiring.switches if each not in on_an_xpu), _port("switch")),
        cables=[_cable_group(count, optics, rate) for (optics, rate), count in kinds.most_common()],
    )


def cabled_rate(topology: Topology, xpus: Sequence[int]) -> float:
    """What one of these xPUs can send on all its cables, on average, in bits a second."""
    wiring = topology.wiring
    attachments = attachments_of(wiring)
    nics = [nic for xpu in xpus for nic in wiring.nics_of(xpu)]
    channels = [channel for nic in nics for channel in wiring.channels_from(attachments[nic])]
    total = sum(topology.links[each].rate for each in channels if not wiring.is_inner(cable_of(each)))
    return total / len(xpus)


def _cable_group(count: int, optics_name: str | None, rate: int) -> CableGroup:
    if not optics_name:
        return CableGroup(count=count, optics=None, Gbps=rate / 1e9)
    optics = optics_named(optics_name)
    scale = count * rate / _REFERENCE_RATE
    return CableGroup(
        count=count,
        optics=optics_name,
        Gbps=rate / 1e9,
        watts=optics.watts * scale,
        cost=optics.cost * scale,
        failures_per_year=optics.failures_per_year * count,
    )


def _totals(devices: list[DeviceGroup], cables: list[CableGroup]) -> Totals:
    parts: list[DeviceGroup | CableGroup] = [*devices, *cables]
    return Totals(
        watts=_sum([each.watts for each in parts]),
        cost=_sum([each.cost for each in parts]),
        failures_per_year=_sum([each.failures_per_year for each in cables]),
    )


def _sum(figures: list[float | None]) -> float | None:
    return None if None in figures else round(math.fsum(filter(None, figures)), 12)
