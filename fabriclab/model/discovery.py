"""What the two ends of a cable say to each other at bring-up, and what they then tell the manager."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from fabriclab.model.settings import Abilities


class End(NamedTuple):
    """A socket: a device's address, and the number of its port."""

    address: int
    port: int


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """What a device knows of itself. None is for no stated version, and for any rate."""

    firmware: str | None = None
    rates: tuple[int, ...] | None = None
    abilities: Abilities = Abilities()


class Hello(msgspec.Struct, frozen=True, array_like=True, tag=0):
    sender: End
    identity: Identity
    is_answer: bool


class Train(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """Asks the far end to lock on to a rate."""

    attempt: int
    rate: int


class Trained(msgspec.Struct, frozen=True, array_like=True, tag=2):
    attempt: int
    locked: bool


Greeting = Hello | Train | Trained


class PortReport(msgspec.Struct):
    end: End
    heard: Hello | None = None
    # From the end that led the training: the rates that both have, and the one that locked or 0 for none.
    # The rate stays None if the far end stopped answering.
    shared_rates: tuple[int, ...] = ()
    rate: int | None = None
    # When it last learnt something.
    time: int = 0
