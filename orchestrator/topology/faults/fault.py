"""The base class of the kinds of fault. It holds every question that the rest of fabriclab asks of one."""

from __future__ import annotations

import abc
import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, assert_never

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import NEVER, format_time
from fabriclab.model.channels import channels_of
from fabriclab.model.discovery import End
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.keys import FaultKeys, WrittenFault, check_timing
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric
from fabriclab.orchestrator.topology.firmware.rollout_plan import RolloutPlan
from fabriclab.orchestrator.topology.keys.host_links import count_links, match_links
from fabriclab.orchestrator.topology.keys.kinds import Kind
from fabriclab.orchestrator.topology.keys.patterns import (
    link_parts,
    match_channels,
    match_devices,
    names_host_links,
    names_manager,
)


class Target(enum.Enum):
    """What the patterns of a kind of fault name."""

    LINKS = enum.auto()
    DEVICES = enum.auto()
    LINKS_OR_DEVICES = enum.auto()
    # The same, but `*` is every link and not every device.
    ANY_LINK_OR_DEVICES = enum.auto()

    def is_link(self, pattern: str) -> bool:
        match self:
            case Target.LINKS:
                return True
            case Target.DEVICES:
                return False
            case Target.LINKS_OR_DEVICES:
                return "-" in pattern
            case Target.ANY_LINK_OR_DEVICES:
                return "-" in pattern or link_parts(pattern) is not None
            case _:
                assert_never(self)


class Trigger(enum.Enum):
    """What makes a fault fire, once its time or step has come and armed it."""

    # Nothing more: it fires as it is armed.
    TIME = enum.auto()
    # A frame or a result reaching a device, which then reports `FaultFired`. So it needs a running job.
    TRAFFIC = enum.auto()
    # A random draw. The fault itself calls `Schedule.note_fired`.
    CHANCE = enum.auto()
    # A check of the fabric as it then is. The fault itself calls `Schedule.note_fired` or `note_refused`.
    CONSENT = enum.auto()


class Effect(enum.Enum):
    """What a fault does to a job, which decides where its recovery time is looked for."""

    OUTAGE = "takes a part out of use"
    SLOWDOWN = "leaves a part in use, but slow or lossy"
    MOMENT = "is over as soon as it has happened"


class CableState(enum.StrEnum):
    """What `fabriclab status` says of a cable."""

    UP = "up"
    DOWN = "down"
    DEGRADED = "degraded"
    BLACK_HOLE = "black hole"
    FLAPPING = "flapping"
    FAILING = "failing"
    DRAINING = "draining"
    DRAINED = "drained"


@dataclass
class StandingState:
    """What the standing faults have done to a fabric by the time of bring-up."""

    cut_channels: set[int] = field(default_factory=set)
    dead_addresses: set[int] = field(default_factory=set)
    # By channel, the faults whose `changes` are in force there, oldest first.
    changed_by: dict[int, list[Fault]] = field(default_factory=dict)


@dataclass(frozen=True)
class Fault(Kind):
    """A subclass is a kind of fault, and an instance is one fault, with its patterns resolved.

    A kind must give `key`, the four class variables that follow, `act` and `longest_outage`, and `undo` if it
    can last. `Kind` has `needs` and `takes`. Everything else has a default that suits most kinds.
    """

    # The description of its key in the JSON Schema.
    help: ClassVar[str]
    names: ClassVar[Target]
    # Whether it holds until something ends it: its `duration`, `until`, or `fabriclab fault --clear`.
    can_last: ClassVar[bool]
    effect: ClassVar[Effect]

    trigger: ClassVar[Trigger] = Trigger.TIME
    # The cheapest fidelity that models it. A run at a cheaper one refuses it.
    least_fidelity: ClassVar[Fidelity] = Fidelity.FULL
    # The flag that a message shows to someone whose `--fault` of this kind could not be parsed.
    example: ClassVar[str] = "flap=nic3-sw0,at=2us,duration=5us"
    # The keys of other kinds that it takes as true or false, as `upgrade` takes `drain`.
    toggles: ClassVar[tuple[str, ...]] = ()
    # Whether a device that is named stands for its cables, and is not itself affected.
    hits_cables_of_devices: ClassVar[bool] = False
    # Whether it can act on host links.
    hits_host_links: ClassVar[bool] = False
    # Whether `manager` may be among its patterns.
    may_hit_manager: ClassVar[bool] = False
    # Whether it changes where cables lead, in `recable`. Such a fault acts before the job, and is never live.
    changes_cabling: ClassVar[bool] = False
    # Whether its devices may lose their state, so that a job with a rank on one of them need not succeed.
    kills_devices: ClassVar[bool] = False
    # Whether it makes data wrong, in a way that only a check of the result can find.
    spoils_results: ClassVar[bool] = False
    # Whether it only ends other faults.
    is_repair: ClassVar[bool] = False
    # Whether it keeps its links and devices drained, and whether it ends such a fault on its own.
    drains: ClassVar[bool] = False
    undrains: ClassVar[bool] = False
    # Whether an `up` on its links ends it there.
    is_ended_by_up: ClassVar[bool] = False
    # Whether it still counts as fired if it fires after the job's end.
    may_fire_after_the_job: ClassVar[bool] = False
    # What `fabriclab status` says of its cables while it lasts.
    cable_state: ClassVar[CableState] = CableState.DOWN
    # The advice for someone who gives `--wall` to a live fault of this kind that would not last for good.
    instead_of_wall: ClassVar[str] = "leave one out"

    entry: FaultKeys
    patterns: list[str]
    # What the patterns matched, in ascending order. Devices are given by their device numbers.
    channels: list[int]
    devices: list[int]
    # `channels` are those of cables alone.
    host_channels: list[int] = field(default_factory=list)
    hits_manager: bool = False
    # Of a fault that changes firmware.
    rollout: RolloutPlan | None = None

    # Reading and checking.

    @classmethod
    def read(cls, written: WrittenFault, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> Self:
        cls.check_keys(written)
        all_patterns = getattr(written.entry, cls.key)
        patterns = [pattern for pattern in all_patterns if not names_manager(wiring, pattern)]
        hits_manager = len(patterns) < len(all_patterns)
        with written.at(cls.key):
            channels: list[int]
            devices: list[int]
            host_channels: list[int] = []
            if hits_manager and not cls.may_hit_manager:
                raise ConfigError("only kill and restart take the manager; try kill=manager,duration=1ms")
            if hits_manager and not patterns:
                channels, devices = [], []
            elif cls.hits_host_links and any(names_host_links(wiring, pattern) for pattern in patterns):
                channels, host_channels = match_links(wiring, list(filter(cls.names.is_link, patterns)))
                of_devices = [pattern for pattern in patterns if not cls.names.is_link(pattern)]
                devices = match_devices(wiring, of_devices) if of_devices else []
            else:
                channels, devices = cls.match(patterns, wiring)
            fault = cls(
                entry=written.entry,
                patterns=all_patterns,
                channels=channels,
                devices=devices,
                host_channels=host_channels,
                hits_manager=hits_manager,
            )
            fault.check_matches(wiring, switches)
        return fault

    @classmethod
    def check_keys(cls, written: WrittenFault) -> None:
        """Refuses values that make no sense. Only keys that the kind needs or takes can have been given."""
        check_timing(written)

    @classmethod
    def match(cls, patterns: list[str], wiring: Wiring) -> tuple[list[int], list[int]]:
        """The channels and the devices that the fault hits."""
        of_links = [pattern for pattern in patterns if cls.names.is_link(pattern)]
        of_devices = [pattern for pattern in patterns if not cls.names.is_link(pattern)]
        # With no pattern at all, `match_channels` refuses the empty list.
        channels = match_channels(wiring, of_links) if of_links or not of_devices else []
        devices = match_devices(wiring, of_devices) if of_devices else []
        if not cls.hits_cables_of_devices:
            return channels, devices
        for cable in cls.cables_hit(wiring.addresses_of(devices), wiring):
            channels += channels_of(cable)
        if not channels:
            raise ConfigError("no cable leads from these devices to the rest; name one side only")
        return sorted(set(channels)), []

    @classmethod
    def cables_hit(cls, addresses: set[int], wiring: Wiring) -> list[int]:
        """For a kind that `hits_cables_of_devices`. By default, it hits all of them."""
        return [cable for address in addresses for cable in wiring.cables_at(address)]

    @classmethod
    def count_matches(cls, pattern: str, wiring: Wiring) -> Iterator[int]:
        """How many things one pattern matches, in parts, so that loading can stop at a limit."""
        if names_manager(wiring, pattern):
            return
        if cls.names.is_link(pattern):
            yield count_links(wiring, pattern)
            return
        devices = match_devices(wiring, [pattern])
        yield len(devices)
        if cls.hits_cables_of_devices:
            yield sum(len(wiring.channels_from(wiring.address_of(device))) for device in devices)

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        """Raises `ConfigError` if the fault cannot act on something that its patterns matched."""

    @classmethod
    def missing_parts(cls) -> Iterator[str]:
        yield from super().missing_parts()
        if getattr(cls, "can_last", False) and cls.undo is Fault.undo:
            yield "undo"

    # Acting.

    @property
    def all_channels(self) -> list[int]:
        """Those of cables and of host links."""
        return self.channels + self.host_channels

    @abc.abstractmethod
    def act(self, fabric: RunningFabric) -> None:
        """Called when the fault's time or step has come, and again for each repeat."""

    def undo(self, fabric: RunningFabric) -> None:
        """Called after `undo_after`, and when a fault that has fired is stopped. So it may come twice."""

    @property
    def undo_after(self) -> int | None:
        """How long after `act` the fault is over, or None if it does not end by itself."""
        return self.entry.duration

    @property
    def changes(self) -> Mapping[str, Any]:
        """The link keys that it sets on its channels. Planning must know them, since they bound lookahead."""
        return {}

    @property
    def switch_changes(self) -> Mapping[str, Any]:
        """The switch keys that it sets on the switches among its devices. Planning must know these too."""
        return {}

    def changed_switches(self, wiring: Wiring) -> list[int]:
        """The addresses of the switches that get its `switch_changes`."""
        if not self.switch_changes:
            return []
        addresses = (wiring.address_of(device) for device in self.devices if not wiring.is_xpu(device))
        return list(filter(wiring.is_switch, addresses))

    @property
    def speed(self) -> float | None:
        """The share of their full speed at which it makes the xPUs among its devices compute."""
        return None

    @property
    def may_skip_repeats(self) -> bool:
        """Whether a repeat that begins and ends while the fabric is quiet leaves no trace.

        The manager may have work while the fabric is quiet, and so may an xPU.
        """
        return not self.hits_manager and self.speed is None

    @property
    def repaired_channels(self) -> list[int]:
        return []

    @property
    def dead_devices(self) -> list[int]:
        """The devices that stay dead for as long as the fault lasts."""
        return []

    @property
    def restarted_devices(self) -> list[int]:
        """The devices that it kills or finds dead, and that are alive again once it is over."""
        return []

    def recable(self, wiring: Wiring, ports: list[End]) -> None:
        """For a kind that `changes_cabling`: changes `ports`, the port that sends on each planned channel."""

    def stand(self, state: StandingState, wiring: Wiring) -> None:
        """Shows a standing fault to bring-up, which by default sees only its `changes`."""
        if self.changes:
            for channel in self.channels:
                state.changed_by.setdefault(channel, []).append(self)

    # How long it lasts.

    @property
    def lasts_for_good(self) -> bool:
        entry = self.entry
        repeats_for_good = bool(entry.every) and not entry.times
        return repeats_for_good or (self.can_last and not entry.duration)

    @property
    def span(self) -> int:
        """From its first start to its last end, by its own keys. It is `NEVER` or more if it has no end."""
        entry = self.entry
        repeats = (entry.times or NEVER) - 1
        return (entry.duration or NEVER) + (entry.every or 0) * repeats

    @abc.abstractmethod
    def longest_outage(self) -> int | None:
        """For how long after it fires its links and switches may pass nothing, or None if they never stop.

        The judge of drills and chaos runs demands that a job succeed unless such outages part its ranks for
        long, so this must never be shorter than the truth. Most kinds return `span`. The judge adds the time
        to retrain, and ignores a fault whose `changes` leave its links usable.
        """

    # As a live fault.

    @classmethod
    def for_wall_time(cls, written: dict[str, Any]) -> None:
        """May rewrite the keys of a live fault that `--wall` is to end."""

    @property
    def key_of_remainder(self) -> str:
        """The kind that, given the channels and devices that a repair has left, does what this fault does."""
        return self.key

    # Describing.

    @property
    def target(self) -> str | list[str]:
        """Its patterns, as results show them."""
        return self.patterns[0] if len(self.patterns) == 1 else self.patterns

    def __str__(self) -> str:
        return f"{self.key} {', '.join(self.patterns)}"

    def why_never_fired(self, end: int) -> str:
        """For a fault that was armed, but whose trigger had not come when the job ended."""
        return f"nothing set it off in {format_time(end)}"
