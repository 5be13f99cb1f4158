"""The sections of a topology file that are plain lists of keys.

The docstrings become the descriptions in the JSON Schema, so they are written for users.
"""

from __future__ import annotations

import contextlib
import enum
from typing import Annotated, Final

from pydantic import BeforeValidator, Field

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import whole_number
from fabriclab.core.units import parse_probability, parse_rate, parse_size
from fabriclab.model.settings import NO_CONTROLLER, Fec, FlowControl, PathChoice
from fabriclab.orchestrator.files.validation import (
    ABSENT,
    OR_EMPTY,
    Chance,
    ClockTime,
    Delay,
    Length,
    Model,
    Patterns,
    Rate,
    counted,
    member_of,
    one_of,
    real,
    sized,
)
from fabriclab.orchestrator.topology.keys.controller_keys import ControllerSections
from fabriclab.transport.congestion.choice import controller_names

MAX_XPUS = 32_768
MAX_SWITCHES = 4_096
MAX_CABLES = 262_144
# Ethernet has eight priorities, and one is kept for acknowledgements.
MAX_CLASSES = 7
MAX_CONNECTIONS = 128
LEAST_EFFICIENCY = 0.05
# The value of `transport.burst` that leaves the choice to fabriclab.
AUTO_BURST: Final = "auto"


class LossRecovery(enum.StrEnum):
    SELECTIVE = "selective"
    GO_BACK_N = "go-back-n"


def _parse_ecn(value: object) -> tuple[int, ...]:
    """Kmin and Kmax, or () for no marking."""
    if value is not None and str(value).lower() in ("false", "off", "no", "none"):
        return ()
    sizes = tuple(map(parse_size, value)) if isinstance(value, list) else ()
    if len(sizes) != 2 or sizes[0] > sizes[1]:
        raise ConfigError("expected [min, max] in bytes of queue, such as [32KiB, 128KiB], or false")
    return sizes


def _parse_burst(value: object) -> int | str:
    if str(value).strip().lower() == AUTO_BURST:
        return AUTO_BURST
    try:
        return whole_number(value, 1, 1024)
    except ConfigError as error:
        raise ConfigError(f"{error}, or auto") from None


def _parse_controller(value: object) -> str:
    name = str(value).strip()
    if name.endswith(".py"):
        return name
    choices = (NO_CONTROLLER, *controller_names())
    if name.lower() not in choices:
        raise ConfigError(f"'{value}' is neither a controller nor a .py file; {suggest(name, choices)}")
    return name.lower()


def _parse_training(value: object) -> int | None:
    """The best rate that locks: None if any does, and 0 if none does."""
    word = str(value).strip().lower()
    if word == "ok":
        return None
    if word == "fail":
        return 0
    if not word[:1].isdecimal():
        raise ConfigError(f"{value!r:.60} is no outcome; use ok, fail, or a rate such as 200Gbps")
    return parse_rate(value)


def _parse_efficiency(value: object) -> float:
    with contextlib.suppress(ConfigError):
        if (share := parse_probability(value)) >= LEAST_EFFICIENCY:
            return share
    raise ConfigError(f"expected a share from {LEAST_EFFICIENCY:.0%} to 100%, such as 0.9, not {value!r:.60}")


Efficiency = Annotated[float, BeforeValidator(_parse_efficiency, json_schema_input_type=float | str)]


class LinkKeys(Model):
    """Settings of a cable, for each direction."""

    rate: Rate = ABSENT
    """Such as 400Gbps or 50GB/s."""
    efficiency: Efficiency = ABSENT
    """The share of the rate that is left for frames, by what is not modelled otherwise. By default 1."""
    delay: Delay = ABSENT
    """From the last bit leaving to the last bit arriving."""
    jitter: Delay = ABSENT
    """Adds from 0 to this much to each frame's delay, and keeps frames in order."""
    loss: Chance = ABSENT
    """The chance that a frame vanishes."""
    corrupt: Chance = ABSENT
    """The chance that one bit of a frame flips."""
    duplicate: Chance = ABSENT
    """The chance that a frame arrives twice."""
    reorder: Chance = ABSENT
    """The chance that a frame is held back while others pass it."""
    mtu: Annotated[int, sized(16, 65_536)] = ABSENT
    """The longest payload that it carries, to compare with `transport.mtu`. Longer frames vanish."""
    retrain: ClockTime = ABSENT
    """How much longer the link stays down after the cause of an outage has gone."""
    length: Length = ABSENT
    """Gives the delay, unless that is given beside it."""
    optics: Annotated[str, one_of("copper", "fro", "lpo", "npo", "cpo")] = ABSENT
    """Adds its latency, limits the length, and supplies `ber` and `fec`."""
    fec: Annotated[Fec, member_of(Fec)] = ABSENT
    ber: Chance = ABSENT
    """The bit error rate before FEC."""
    retry: bool = ABSENT
    """Link-level retry, which hides the wire's losses from the transport."""
    replay_buffer: Annotated[int, sized(1, 2**40)] = ABSENT
    """For retry. By default, two round trips of the cable."""
    flow_control: Annotated[FlowControl, member_of(FlowControl)] = ABSENT
    headroom: Annotated[int, sized(0, 2**40)] = ABSENT
    """pfc: room for what arrives after a pause was sent. By default, what the cable needs."""
    credits: Annotated[int, sized(1, 2**40)] = ABSENT
    """credits: the bytes that the far end holds for each class. By default, enough for the full rate."""
    storm: bool = ABSENT
    """pfc: the sending end is stuck, and answers every frame with a pause."""
    flit: Annotated[int, sized(0, 65_536)] = ABSENT
    """Frames are packed into flits of this many bytes. 0 for none."""
    flit_overhead: Annotated[int, sized(0, 65_536)] = ABSENT
    """The bytes of each flit that carry no frame."""
    training: Annotated[int | None, BeforeValidator(_parse_training, json_schema_input_type=str)] = ABSENT
    """How bring-up ends: ok, fail, or the best rate that locks."""
    training_failure: Chance = ABSENT
    """The chance that one attempt to train fails. After two, the next lower rate is tried."""


class SwitchKeys(Model):
    """Settings of a switch."""

    latency: Delay = ABSENT
    """From a frame's last bit arriving until it joins a queue."""
    buffer: Annotated[int, sized(1, 2**40)] = ABSENT
    """The bytes that each egress queue holds."""
    shared_buffer: Annotated[int, sized(1, 2**40)] = ABSENT
    """The bytes of one pool for all its queues, in place of `buffer`."""
    alpha: Annotated[float, real(1 / 128, 128)] = ABSENT
    """A queue may hold this many times what is free in `shared_buffer`. By default 1."""
    reduce_slots: Annotated[int, counted(0, 2**20)] = ABSENT
    """How many frames' worth its engine reduces at once; 0 for no engine."""
    reduce_efficiency: Efficiency = ABSENT
    """The share of its slowest port's rate at which the engine works through a reduction. By default 1."""
    ecn: Annotated[
        tuple[int, ...], BeforeValidator(_parse_ecn, json_schema_input_type=list[int | str] | bool)
    ] = ABSENT
    """[min, max] bytes of queue, or false. By default, on for the controllers that need it."""
    ecn_probability: Chance = ABSENT
    """The chance of a mark just below the maximum. By default 1."""
    trim: bool = ABSENT
    """Cuts a frame that meets a full queue down to its header, and sends that on."""
    pause_above: Annotated[int, sized(1, 2**40)] = ABSENT
    """What one ingress port and class may hold before PFC pauses it. By default, its share of the buffer."""
    hash_seed: Annotated[int, counted(0, 2**63)] = ABSENT
    """For ECMP. By default each switch has its own."""


class HostKeys(Model):
    """The link between an xPU and its NIC, and the software that drives it."""

    rate: Rate = ABSENT
    """By default, the NIC's cables together."""
    latency: Delay = ABSENT
    """One way, for a transfer by DMA."""
    load_latency: Delay = ABSENT
    """One way, for a load or a store. By default, half of `latency`."""
    proxy: bool = True
    """Whether `library: nccl` has a CPU post an xPU's sends. If not, xPUs write to each other themselves."""
    call_cost: Delay = 0
    """Software's time at the start of each collective."""
    step_cost: Delay = 0
    """Its time before each message of a collective. Messages overlap in it."""
    offload_cost: Delay = 0
    """Its further time for a collective that runs in the switches."""
    small_rate: Rate = ABSENT
    """For few bytes, the last two are only what those take at this rate."""


class TransportKeys(ControllerSections):
    """The reliable transport between NICs."""

    mtu: Annotated[int, sized(16, 65_536)] = ABSENT
    """Payload bytes per frame."""
    header: Annotated[int, sized(1, 1024)] = ABSENT
    """The bytes that each frame costs beyond its payload: headers, CRC, preamble and gap."""
    window: Annotated[int, sized(1, 2**30)] = ABSENT
    """The payload that a connection may have unacknowledged. By default, enough to fill the longest path."""
    give_up: ClockTime = ABSENT
    """How long a peer may be silent before it is an error. By default 10ms, or more on a slow fabric."""
    burst: Annotated[int | str, BeforeValidator(_parse_burst)] = 1
    """Frames that move as one event, or auto. It is faster, and less exact."""
    recovery: Annotated[LossRecovery, member_of(LossRecovery)] = LossRecovery.SELECTIVE
    congestion: Annotated[str, BeforeValidator(_parse_controller)] = NO_CONTROLLER
    """none, dcqcn, hpcc, nscc, rccc, tcp, or a .py file."""
    congestion_source: str = ABSENT
    """Where fabriclab 0.1.0 kept a copy of that file's text. It is not run; leave it out."""
    paths: Annotated[PathChoice, member_of(PathChoice)] = ABSENT
    """By default spray, or ecmp under go-back-n and tcp."""
    connections: Annotated[int, counted(1, MAX_CONNECTIONS)] = 1
    """Queue pairs to each peer. Each has its own window, controller, NIC port and hashed path."""
    telemetry: bool = ABSENT
    """Has switches write their queue into each frame. By default, on for hpcc."""
    least_timeout: ClockTime = ABSENT
    """By default 0, or 1ms under tcp."""
    kernel_latency: Delay = ABSENT
    """Added to the host's latencies. By default 0, or 10us under tcp."""

    @property
    def full_frame(self) -> int:
        return self.mtu + self.header


class ClassEntry(Model):
    """A class of traffic: every connection of these NICs."""

    name: str = ABSENT
    match: Patterns = ABSENT
    """Such as nic0..3. The first class has all the rest."""
    priority: Annotated[int, counted(0, 7)] = 0
    """A higher one always goes first."""
    weight: Annotated[int, counted(1, 10**6)] = 1
    """Its share of the bytes among classes of one priority."""


class QosKeys(Model):
    """Classes of traffic, and the guard on lossless ones."""

    classes: Annotated[list[ClassEntry], OR_EMPTY] = Field(default_factory=list)
    lanes: Annotated[int, counted(1, 32)] = ABSENT
    """Virtual lanes for each class, against cycles of pauses. By default, enough on a torus or mesh."""
    watchdog: ClockTime = ABSENT
    """How long flow control may hold a queue back before that is dropped. By default give_up / 8."""
    watchdog_restore: ClockTime = ABSENT
    """After the watchdog has tripped, how long the port must go without being told to wait before it obeys
    flow control again. By default, `watchdog`."""


class ManagerKeys(Model):
    """The fabric manager."""

    detect: ClockTime = ABSENT
    """From a failure or a repair until it hears of it. By default 10us, or give_up / 32 if that is less."""
    converge: ClockTime = ABSENT
    """From then until new routes and trees are in use. By default 20us, or give_up / 32 if that is less."""
    damping: ClockTime = ABSENT
    """A link that fails three times within this is avoided until it is steady for as long. 0 for never."""
    seed: Annotated[int, counted(0, 2**63)] = 0
    """For the chances at bring-up, so that every job finds the same fabric."""


# Neither a fault nor new firmware can change the keys below while a job runs.
# Buffers are sized from these before the job, and training is over by then.
FIXED_LINK_KEYS = (
    "retry",
    "replay_buffer",
    "flow_control",
    "headroom",
    "credits",
    "training",
    "training_failure",
)
# Reservations, the NICs' transports and the paths of open connections rest on these.
FIXED_SWITCH_KEYS = ("reduce_slots", "trim", "hash_seed")


class OverrideKeys(SwitchKeys, LinkKeys):
    """Link keys for a pattern of links, or switch keys for a pattern of switches."""


class Override(Model):
    """Other settings for some links or switches."""

    match: Patterns
    """Such as nic5-sw0, nic0..3->sw* or spine*, or a list of these."""
    set: OverrideKeys
