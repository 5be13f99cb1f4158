"""The keys of a topology file. The docstrings become the JSON Schema's descriptions."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from fabriclab.orchestrator.files.model import (
    ABSENT,
    OR_EMPTY,
    Chance,
    Model,
    Patterns,
    Rate,
    Time,
    counted,
    one_of,
    sized,
    versioned,
)

VERSION = 1
_KNOWN, _CONSTANT = versioned(VERSION)
MAX_XPUS = 32_768
MAX_SWITCHES = 4_096
MAX_CABLES = 262_144


class LinkKeys(Model):
    """Settings of a cable, for each direction."""

    rate: Rate = ABSENT
    """Such as 400Gbps or 50GB/s."""
    delay: Time = ABSENT
    """From the last bit leaving to the last bit arriving."""
    jitter: Time = ABSENT
    """Adds from 0 to this much to each frame's delay, and keeps frames in order."""
    loss: Chance = ABSENT
    """The chance that a frame vanishes."""
    corrupt: Chance = ABSENT
    """The chance that one bit of a frame flips."""
    duplicate: Chance = ABSENT
    """The chance that a frame arrives twice."""
    reorder: Chance = ABSENT
    """The chance that a frame is held back while others pass it."""
    retrain: Time = ABSENT
    """How much longer the link stays down after the cause of an outage has gone."""


class SwitchKeys(Model):
    """Settings of a switch."""

    latency: Time = ABSENT
    """From a frame's last bit arriving until it joins a queue."""
    buffer: Annotated[int, sized(1, 2**40)] = ABSENT
    """The bytes that each egress queue holds."""
    reduce_slots: Annotated[int, counted(0, 2**20)] = ABSENT
    """How many frames' worth its engine reduces at once; 0 for no engine."""


class HostKeys(Model):
    """The link between an xPU and its NIC."""

    rate: Rate = ABSENT
    """By default, the NIC's cables together."""
    latency: Time = ABSENT
    """One way, for a transfer by DMA."""
    load_latency: Time = ABSENT
    """One way, for a load or a store. By default, half of `latency`."""


class TransportKeys(Model):
    """The reliable transport between NICs."""

    mtu: Annotated[int, sized(16, 65_536)] = ABSENT
    """Payload bytes per frame."""
    header: Annotated[int, sized(1, 1024)] = ABSENT
    """The bytes that each frame costs beyond its payload: headers, CRC, preamble and gap."""
    window: Annotated[int, sized(1, 2**30)] = ABSENT
    """The payload that a connection may have unacknowledged. By default, enough to fill the longest path."""
    give_up: Time = ABSENT
    """How long a peer may be silent before it is an error. By default 10ms, or more on a slow fabric."""


class ManagerKeys(Model):
    """The fabric manager."""

    detect: Time = ABSENT
    """From a failure or a repair until it hears of it. By default 10us, or give_up / 32 if that is less."""
    converge: Time = ABSENT
    """From then until new routes and trees are in use. By default 20us, or give_up / 32 if that is less."""
    damping: Time = ABSENT
    """A link that fails three times within this is avoided until it is steady for as long. 0 for never."""


class CableEntry(LinkKeys):
    """One cable of a custom shape."""

    endpoints: list[str]
    """Two NICs or switches, such as [nic0, tor_a]."""


class Shape(Model):
    """The devices, and how they are cabled."""

    kind: Annotated[str, one_of("single-tier", "leaf-spine", "custom")] = ABSENT
    xpus: Annotated[int, counted(1, MAX_XPUS)] = ABSENT
    planes: Annotated[int, counted(1, MAX_SWITCHES)] = 1
    """single-tier: the switches, each cabled to every NIC."""
    parallel: Annotated[int, counted(1, 256)] = 1
    """Cables from a NIC to each plane, or from a leaf to each spine."""
    xpus_per_leaf: Annotated[int, counted(1, MAX_XPUS)] = ABSENT
    """leaf-spine: the last leaf may be part full."""
    spines: Annotated[int, counted(1, MAX_SWITCHES)] = ABSENT
    """leaf-spine: each is cabled to every leaf."""
    switches: Annotated[list[str], OR_EMPTY] = Field(default_factory=list)
    """custom: their names."""
    cables: Annotated[list[CableEntry], OR_EMPTY] = Field(default_factory=list)
    """custom: list a pair twice for parallel cables."""


class OverrideKeys(SwitchKeys, LinkKeys):
    """Link keys for a pattern of links, or switch keys for a pattern of switches."""


class Override(Model):
    """Other settings for some links or switches."""

    match: Patterns
    """Such as nic5-sw0, nic0..3->sw* or spine*, or a list of these."""
    set: OverrideKeys


class FaultEntry(Model):
    """One fault: a kind with the links or devices that it hits, and when."""

    down: Patterns = ABSENT
    """Cuts these links."""
    up: Patterns = ABSENT
    """Mends these links."""
    flap: Patterns = ABSENT
    """Takes these links down for `duration`."""
    degrade: Patterns = ABSENT
    """Changes these links' keys to `set`, for `duration` or for good."""
    drop: Patterns = ABSENT
    """Loses the `nth` frame in one direction, such as nic0->sw0."""
    blackhole: Patterns = ABSENT
    """Makes these links, or all links of these switches, lose every frame while their ports stay up."""
    partition: Patterns = ABSENT
    """Cuts every cable between these devices and the rest."""
    kill: Patterns = ABSENT
    """Kills these devices. With `duration`, they are restarted after it."""
    restart: Patterns = ABSENT
    """Starts these devices afresh, killing any that is alive first."""
    pause: Patterns = ABSENT
    """Makes these devices' events wait for `duration`."""
    miscompute: Patterns = ABSENT
    """Makes the engine of each of these switches get its next result wrong."""
    fail: Patterns = ABSENT
    """Makes each of these links or devices fail at random, by `mtbf` and `mttr`."""
    at: Time = 0
    """Counted from the job's start."""
    step: Annotated[int, counted(0, 10**12)] = ABSENT
    """In place of `at`: when the first rank has ended this many steps."""
    after: Time = 0
    """How long after `step`."""
    standing: bool = False
    """In place of `at`: in force since before the job, so the manager already knows."""
    duration: Time = ABSENT
    until: Time = ABSENT
    """Ends the fault and its repeats, counted from the job's start."""
    mtbf: Time = ABSENT
    """fail: the mean time from a repair to the next failure."""
    mttr: Time = ABSENT
    """fail: the mean time to repair. Without it nothing is repaired."""
    every: Time = ABSENT
    """flap: from one start to the next."""
    times: Annotated[int, counted(1, 10**9)] = ABSENT
    """flap: how often in all. Without it, `every` repeats until the job ends."""
    set: LinkKeys = ABSENT
    nth: Annotated[int, counted(1, 10**12)] = 1
    """drop: counting every frame from `at` on, from 1."""


class TopologyFile(Model):
    """A fabric for fabriclab to emulate."""

    model_config = ConfigDict(title="fabriclab topology")

    version: Annotated[int, _KNOWN, _CONSTANT] = VERSION
    profile: str = ABSENT
    """Supplies every setting that the file leaves out. By default, upn512."""
    shape: Shape = ABSENT
    host: HostKeys = ABSENT
    links: LinkKeys = ABSENT
    switch: SwitchKeys = ABSENT
    transport: TransportKeys = ABSENT
    manager: ManagerKeys = ABSENT
    overrides: Annotated[list[Override], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one wins."""
    faults: Annotated[list[FaultEntry], OR_EMPTY] = Field(default_factory=list)


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **TopologyFile.model_json_schema()}
