"""What the manager has found out at bring-up, and what it has decided."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from fabriclab.model.channels import channels_of
from fabriclab.model.settings import Abilities
from fabriclab.orchestrator.topology.firmware.compatibility import Ruling, Side


class BringUpKind(enum.StrEnum):
    """The kinds of event at bring-up, as a timeline shows them, in the order in which they are told."""

    DISCOVERED = "discovered"
    MISWIRED = "miswired"
    UNHEARD = "unheard"
    UNTRAINED = "untrained"
    SLOWED = "slowed"
    QUARANTINED = "quarantined"
    DEGRADED = "degraded"
    LIMITED = "limited"


class BringUpEvent(NamedTuple):
    kind: BringUpKind
    what: str
    # The name of the cable or device, if the event is about one.
    where: str


@dataclass
class Survey:
    """It is empty for a fabric that needed no bring-up, because nothing could differ from the plan."""

    findings: list[BringUpEvent] = field(default_factory=list)
    # For each channel that is sent on by another device than was planned, that device's address.
    moved: dict[int, int] = field(default_factory=dict)
    # The cables that are out of service, each with the reason.
    shut: dict[int, str] = field(default_factory=dict)
    # The cables that trained to less than was planned, each with its rate.
    rates: dict[int, int] = field(default_factory=dict)
    # Those of the shut cables that no change of firmware would mend, and those of them on which training
    # never came to an end.
    untrained: set[int] = field(default_factory=set)
    unheard: set[int] = field(default_factory=set)
    # Each device that was heard, beside each of its neighbours, and what the matrix made of those.
    sides: list[Side] = field(default_factory=list)
    ruling: Ruling = field(default_factory=Ruling)
    # The rest are by address. Each quarantined device comes with the reason.
    quarantined: dict[int, str] = field(default_factory=dict)
    abilities: dict[int, Abilities] = field(default_factory=dict)
    firmware: dict[int, str] = field(default_factory=dict)

    @property
    def shut_channels(self) -> list[int]:
        return [channel for cable in self.shut for channel in channels_of(cable)]
