"""What the two ends of a cable say to each other at bring-up, and what they then tell the manager."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from fabriclab.model.settings import Abilities


class End(NamedTuple):
    """One end of a cable: the address of a NIC or switch, and the number of its port."""

    address: int
    port: int


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """What a device knows of itself, and tells its neighbours."""

    # None if it states no version.
    firmware: str | None = None
    # The rates that its ports can train to, or None if they can train to any.
    rates: tuple[int, ...] | None = None
    abilities: Abilities = Abilities()


class Hello(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """Tells the far end who is at this one, as LLDP does."""

    sender: End
    identity: Identity
    is_answer: bool


class Train(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """Asks the far end to lock on to a rate."""

    attempt: int
    rate: int


class Trained(msgspec.Struct, frozen=True, array_like=True, tag=2):
    """The answer to a `Train`."""

    attempt: int
    locked: bool


Greeting = Hello | Train | Trained


class PortReport(msgspec.Struct):
    """What one port tells the manager once bring-up is over."""

    end: End
    heard: Hello | None = None
    # Only the end that led the training fills in the next two. These are the rates that both ends have.
    shared_rates: tuple[int, ...] = ()
    # The rate that locked, 0 if none did, or None if the far end stopped answering.
    rate: int | None = None
    # When the port last learnt something.
    time: int = 0
