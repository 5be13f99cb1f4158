"""What a device is told about itself: checked figures, in picoseconds, bytes and bits per second."""

from __future__ import annotations

import msgspec


class LinkSettings(msgspec.Struct, frozen=True):
    """One direction of a cable."""

    rate: int
    delay: int
    jitter: int = 0
    loss: float = 0.0
    corrupt: float = 0.0
    duplicate: float = 0.0
    reorder: float = 0.0
    retrain: int = 0


class HostSettings(msgspec.Struct, frozen=True):
    """The link between an xPU and its NIC."""

    rate: int
    latency: int
    # For loads and stores, which skip the DMA engine.
    load_latency: int


class SwitchSettings(msgspec.Struct, frozen=True):
    latency: int
    buffer: int
    reduce_slots: int


class TransportSettings(msgspec.Struct, frozen=True):
    mtu: int
    header: int
    # Frames that a connection may have unacknowledged.
    window: int
    give_up: int
    # The longest round trip on an idle fabric.
    round_trip: int
    # How much later a frame must have been sent for its arrival to show that an earlier one was lost.
    reorder_allowance: int
    # Whether a frame's entropy can change its path.
    switches_choose: bool


class Routes(msgspec.Struct, frozen=True):
    """A forwarding table. Addresses that hang off the same switches share a site, and so an entry."""

    direct: dict[int, tuple[int, ...]]
    by_site: list[tuple[int, ...]]


class ManagerSettings(msgspec.Struct, frozen=True):
    detect: int
    converge: int
    damping: int


class PortPlan(msgspec.Struct, frozen=True):
    """One end of a cable. Channels come in pairs: a port that sends on `c` receives on `c ^ 1`."""

    name: str
    channel: int
    settings: LinkSettings
    # The pipeline of the device at each end. It is added to a frame's flight, which saves an event per hop.
    near_latency: int
    far_latency: int


class DevicePlan(msgspec.Struct, frozen=True):
    name: str
    # Its place among all devices.
    number: int
    # Where frames for it are sent. An xPU shares its NIC's, which is the xPU's index.
    address: int


class XpuPlan(DevicePlan, frozen=True, tag="xpu"):
    host_channel: int
    host: HostSettings


class NicPlan(DevicePlan, frozen=True, tag="nic"):
    host_channel: int
    host: HostSettings
    ports: list[PortPlan]
    routes: Routes


class SwitchPlan(DevicePlan, frozen=True, tag="switch"):
    settings: SwitchSettings
    ports: list[PortPlan]
    routes: Routes


class EngineMap(msgspec.Struct, frozen=True):
    """The switches that have an engine. A spine is one that no NIC is cabled to."""

    of_nic: list[tuple[int, ...]]
    below_spine: dict[int, tuple[int, ...]]


class FabricPlan(msgspec.Struct, frozen=True):
    """What all devices are told alike."""

    seed: int
    transport: TransportSettings
    # Addresses below this are NICs', and the rest are switches'.
    xpus: int
    # By address.
    site_of: list[int]
    engines: EngineMap
