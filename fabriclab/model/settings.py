"""What a device is told about itself: checked figures, in picoseconds, bytes and bits per second."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from enum import StrEnum
from typing import Any

import msgspec

from fabriclab.core.units import wire_time
from fabriclab.model.addresses import Addresses, NetworkId
from fabriclab.model.burst_sizes import BurstSizes
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.nccl import NcclSettings
from fabriclab.model.path_map import PathFigures, PathMap
from fabriclab.model.telemetry import Watched
from fabriclab.model.tenancy import Tenancy
from fabriclab.model.ways import Connectivity

# A default window has this many more, for the frames that wait for one acknowledgement.
SPARE_WINDOW_FRAMES = 10
MAX_WINDOW_FRAMES = 16_384
# The reordering that a sender allows for at first: in RTTs where frames take several paths, and otherwise the
# RTT divided by this.
_MULTIPATH_REORDER_RTTS = 2
_ONE_PATH_REORDER_DIVISOR = 4
# The value of `transport.congestion` that turns congestion control off.
NO_CONTROLLER = "none"


class Fec(StrEnum):
    """Forward error correction: a Reed-Solomon code, by its symbols in a codeword."""

    NONE = "none"
    RS272 = "rs272"
    RS544 = "rs544"


class FlowControl(StrEnum):
    NONE = "none"
    PFC = "pfc"
    CREDITS = "credits"


class PathChoice(StrEnum):
    """How a connection's frames choose among equally good paths."""

    SPRAY = "spray"
    ECMP = "ecmp"
    PINNED = "pinned"
    ADAPTIVE = "adaptive"
    WEIGHTED = "weighted"

    @property
    def is_by_frame(self) -> bool:
        """Whether each frame may take another path, and so overtake the one before."""
        return self not in (PathChoice.ECMP, PathChoice.PINNED)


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
    # In millimetres. It, the optics and the FEC are already counted in `delay` and `latency`.
    length: int | None = None
    optics: str | None = None
    fec: Fec = Fec.NONE
    ber: float = 0.0
    latency: int = 0
    retry: bool = False
    flow_control: FlowControl = FlowControl.NONE
    # In bytes. None is for as much as the cable needs.
    replay_buffer: int | None = None
    headroom: int | None = None
    credits: int | None = None
    storm: bool = False
    efficiency: float = 1.0
    flit: int = 0
    flit_overhead: int = 0
    # At bring-up: the best rate that locks, 0 for none or None for any; and the chance that an attempt fails.
    training: int | None = None
    training_failure: float = 0.0
    # The longest payload that it carries, or 0 for any.
    mtu: int = 0

    @property
    def usable_rate(self) -> int:
        return self.rate if self.efficiency == 1 else round(self.rate * self.efficiency)

    @property
    def flit_share(self) -> float:
        """The share of the wire that flits leave for frames."""
        return 1 - self.flit_overhead / self.flit if self.flit else 1

    @property
    def flight(self) -> int:
        """From when a bit leaves until the far end has it."""
        return self.delay + self.latency


class LinkLayer(msgspec.Struct, frozen=True):
    """The sizes in force on one direction of a cable that retries or controls its flow."""

    # The cable's own RTT.
    rtt_ps: int
    # Each is 0 if its mechanism is off.
    replay_buffer: int
    credits: int
    pause_above: int
    headroom: int
    # What can arrive after a pause is sent, which `headroom` ought to hold.
    headroom_needed: int


class HostSettings(msgspec.Struct, frozen=True):
    """One direction of the link between an xPU and one of its NICs."""

    rate: int
    latency: int
    # For loads and stores, which skip the DMA engine.
    load_latency: int


class ReceivingRates(msgspec.Struct, frozen=True):
    """The rates of one network's host links towards their xPUs."""

    usual: int
    fastest: int
    # By xPU.
    others: dict[int, int]


class SoftwareCosts(msgspec.Struct, frozen=True):
    """What a collective library takes beyond the wires."""

    call: int = 0
    step: int = 0
    offload: int = 0
    # It is 0 if few bytes cost as much as many.
    small_rate: int = 0

    def of(self, cost: int, size: int) -> int:
        """What `step` or `offload` comes to for `size` bytes.

        For few bytes it is about the time that they take at `small_rate`, and for many it nears `cost`.
        """
        if not (cost and self.small_rate):
            return cost
        as_small = wire_time(size, self.small_rate)
        return cost * as_small // (cost + as_small)


class Tuning(msgspec.Struct, frozen=True):
    """What the choice of an algorithm knows of the fabric."""

    # That of the slowest engine. None if using the engines has no price, in software or in rate.
    engine_efficiency: float | None = None
    # What the host links of its two ends add to a message.
    host_latency: int = 0
    has_step_cost: bool = False


class SwitchSettings(msgspec.Struct, frozen=True):
    latency: int
    reduce_slots: int
    # The bytes of each queue. They do not count if the queues share one buffer, with `alpha` as its factor.
    buffer: int = 0
    shared_buffer: int = 0
    alpha: float = 1.0
    # Left out, these follow from the transport, the ports and the seed. () is for no marking.
    ecn: tuple[int, ...] | None = None
    ecn_probability: float = 1.0
    trim: bool = False
    pause_above: int | None = None
    hash_seed: int | None = None
    reduce_efficiency: float = 1.0

    def queue_limit(self, congested: int = 1) -> int:
        """The bytes that each queue can hold while this many are full."""
        if not self.shared_buffer:
            return self.buffer
        return max(1, int(self.alpha * self.shared_buffer / (1 + congested * self.alpha)))


class TrafficClass(msgspec.Struct, frozen=True):
    priority: int
    weight: int


class UserController(msgspec.Struct, frozen=True):
    """A user's file with a congestion controller."""

    path: str
    source: str


class Amount(msgspec.Struct, frozen=True):
    """In a controller's units or, if it is relative, in base RTTs or shares of the line rate."""

    value: float
    is_relative: bool


class GivenConstant(msgspec.Struct, frozen=True):
    """A constant of a built-in congestion controller that the topology sets."""

    controller: str
    name: str
    amount: Amount


class TransportSettings(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """The transport's settings for one connection, or for the worst path between a job's xPUs."""

    mtu: int
    header: int
    path: PathFigures
    # Frames that a connection may have unacknowledged.
    window: int
    # The rate that `window` is meant for. 0 if the user has set it, and it is the same on every path.
    window_rate: int
    give_up: int
    go_back_n: bool
    paths: PathChoice
    congestion: str | UserController
    telemetry: bool
    least_timeout: int
    # How long flow control may hold a port back before the watchdog trips, and how long that then lasts.
    watchdog: int
    watchdog_restore: int
    bursts: BurstSizes = BurstSizes()
    # The queue pairs from one NIC to another.
    connections: int = 1
    constants: tuple[GivenConstant, ...] = ()

    @property
    def has_controller(self) -> bool:
        return self.congestion != NO_CONTROLLER

    @property
    def rtt_ps(self) -> int:
        """The base RTT: that of the idle fabric."""
        return self.path.rtt_ps

    @property
    def reorder_allowance(self) -> int:
        """How much later a frame must have been sent for its arrival to show that an earlier one was lost."""
        may_reorder = self.path.is_multipath and self.paths != PathChoice.ECMP
        if may_reorder:
            return _MULTIPATH_REORDER_RTTS * self.rtt_ps
        return self.rtt_ps // _ONE_PATH_REORDER_DIVISOR

    @property
    def frame_time(self) -> int:
        """How long a full frame lasts on the slowest cable."""
        return wire_time(self.full_frame, self.path.slowest_rate)

    @property
    def burst(self) -> int:
        """The most frames that move as one event from one NIC to another."""
        return self.bursts.largest

    @property
    def full_frame(self) -> int:
        """The bytes on the wire of a frame with a whole MTU."""
        return self.mtu + self.header

    @property
    def keeps_to_one_port(self) -> bool:
        return self.paths == PathChoice.ECMP or (self.paths == PathChoice.PINNED and self.go_back_n)

    def window_at(self, rate: int) -> int:
        """The window of a connection whose ports have this rate together. 0 stands for the fastest NIC's."""
        if not self.window_rate:
            return self.window
        return default_window(self.path, rate or self.window_rate, self.mtu, self.header)


def default_window(path: PathFigures, rate: int, mtu: int, header: int) -> int:
    """In frames: one and a half times the path's bandwidth-delay product."""
    # The time that a frame takes on a slow cable is no room for more frames, which would only queue there.
    rtt_ps = path.latency + path.cables * wire_time(mtu + 2 * header, path.fastest_rate)
    frames = 3 * rtt_ps // (2 * wire_time(mtu + header, rate))
    return min(frames + SPARE_WINDOW_FRAMES, MAX_WINDOW_FRAMES)


class Abilities(msgspec.Struct, frozen=True):
    """What a NIC's transport can do. None is for no limit."""

    mtu: int | None = None
    selective: bool = True
    spray: bool = True
    controllers: tuple[str, ...] | None = None


EVERY_ABILITY = Abilities()


class Routes(msgspec.Struct, frozen=True):
    """A forwarding table. Addresses that hang off the same switches share a site, and so an entry."""

    direct: dict[int, tuple[int, ...]]
    by_site: list[tuple[int, ...]]
    # Under weighted paths: what each port of an entry can carry, if they are not all alike.
    direct_weights: dict[int, tuple[int, ...]] = {}
    site_weights: dict[int, tuple[int, ...]] = {}

    def ports_towards(self, address: int, site_of: list[int]) -> tuple[int, ...]:
        return self.direct.get(address) or self.by_site[site_of[address]]

    def weights_towards(self, address: int, site_of: list[int]) -> tuple[int, ...]:
        """One for each of `ports_towards`, or none if those are all alike."""
        if address in self.direct:
            return self.direct_weights.get(address, ())
        return self.site_weights.get(site_of[address], ())


class ManagerSettings(msgspec.Struct, frozen=True):
    network: NetworkId
    detect: int
    converge: int
    damping: int
    xpus_in_use: tuple[int, ...]
    # A run of flows has no devices to hold them.
    sends_forwarding_tables: bool


class PortPlan(msgspec.Struct, frozen=True):
    """One end of a cable. It sends on `channel`, and receives on the reverse of that."""

    name: str
    channel: int
    far_address: int
    settings: LinkSettings
    # The pipeline of the device at each end. It is added to a frame's flight, which saves an event per hop.
    near_latency: int
    far_latency: int
    outgoing: LinkLayer | None
    incoming: LinkLayer | None
    # Kmin and Kmax of a switch's port that marks: the bytes of queue at which marking starts and is certain.
    ecn: tuple[int, ...] = ()


class DevicePlan(msgspec.Struct, frozen=True):
    name: str
    # Its place among all devices.
    number: int
    # Where frames for it are sent. For an xPU, its index.
    address: int


class HostLinkPlan(msgspec.Struct, frozen=True):
    """One end of a host link. It sends on `channel`, and receives on the reverse of that."""

    name: str
    channel: int
    settings: HostSettings
    # That of the NIC's cables together.
    cable_rate: int
    # Only an xPU whose host link is slower than those cables is told these.
    receivers: ReceivingRates | None = None


class XpuPlan(DevicePlan, frozen=True, tag="xpu"):
    # By network.
    host_links: list[HostLinkPlan]


class NicPlan(DevicePlan, frozen=True, tag="nic"):
    host_link: HostLinkPlan
    ports: list[PortPlan]
    routes: Routes


class SwitchPlan(DevicePlan, frozen=True, tag="switch"):
    settings: SwitchSettings
    ports: list[PortPlan]
    routes: Routes


class EngineMap(msgspec.Struct, frozen=True):
    """The switches that have an engine. A spine is one that no NIC is cabled to."""

    # By the NIC's address.
    of_nic: list[tuple[int, ...]]
    below_spine: dict[int, tuple[int, ...]]


class NetworkPlan(msgspec.Struct, frozen=True):
    """What all devices on one network are told alike."""

    id: NetworkId
    transport: TransportSettings
    # Between switches each class has this many virtual lanes, numbered on as further classes.
    lanes: int = 1
    software: SoftwareCosts = SoftwareCosts()
    tuning: Tuning = Tuning()
    # As planned. It is given only where xPUs relay, since otherwise they have no choice to make.
    connectivity: Connectivity | None = None


class FabricPlan(msgspec.Struct, Addresses, frozen=True, dict=True):
    """What all devices are told alike."""

    seed: int
    xpus: int
    nic_count: int
    first_scale_out_switch: int
    networks: list[NetworkPlan]
    path_map: PathMap
    # By address.
    site_of: list[int]
    engines: EngineMap
    # The classes of data, and the class of each NIC that is not in the first. Both networks have them all.
    classes: list[TrafficClass]
    class_of: dict[int, int]
    domain_of: list[int]
    # Whether the cables inside a domain are a faster fabric than the rest.
    has_scale_up: bool
    tenancy: Tenancy = Tenancy()
    # By address, for each NIC that the manager has heard to lack something.
    abilities: dict[int, Abilities] = {}
    # The xPUs of background jobs.
    background: frozenset[int] = frozenset()
    # These two are as in `Wiring`.
    server_of: list[int] | None = None
    inner_domain_of: list[int] | None = None
    fidelity: Fidelity = Fidelity.FULL
    nccl: NcclSettings | None = None
    watched: Watched | None = None

    @property
    def give_up(self) -> int:
        """The longest `transport.give_up` of any network."""
        return max(network.transport.give_up for network in self.networks)

    @functools.cached_property
    def worked_out(self) -> dict[Hashable, Any]:
        """A cache for what follows from this plan alone, which the devices of one process share."""
        return {}
