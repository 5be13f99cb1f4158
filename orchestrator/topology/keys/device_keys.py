"""The keys that say what devices are, and which of them the manager lets in."""

from __future__ import annotations

import enum
from typing import Annotated

from pydantic import BeforeValidator

from fabriclab.orchestrator.files.validation import (
    ABSENT,
    ONE_OR_MORE,
    Model,
    Patterns,
    Rate,
    member_of,
    one_of,
    sized,
)
from fabriclab.orchestrator.topology.keys.firmware import parse_conditions, parse_version
from fabriclab.transport.congestion.choice import fallback_order

Version = Annotated[str, BeforeValidator(parse_version, json_schema_input_type=str | int)]
Versions = Annotated[str, BeforeValidator(parse_conditions, json_schema_input_type=str | int)]


class Admission(enum.StrEnum):
    ADMIT = "admit"
    DEGRADE = "degrade"
    QUARANTINE = "quarantine"


class Feature(enum.StrEnum):
    """What a degraded device can be made to do without."""

    ENGINE = "engine"
    RETRY = "retry"
    SELECTIVE = "selective"
    SPRAY = "spray"


class DeviceKeys(Model):
    """What some NICs or switches are. They tell their neighbours at bring-up."""

    match: Patterns
    """Such as nic0..3 or spine*, or a list of these."""
    firmware: Version = ABSENT
    """Numbers and dots, in quotes: '2.10'."""
    rates: Annotated[list[Rate], ONE_OR_MORE] = ABSENT
    """Those that its ports can train to. By default, any."""
    mtu: Annotated[int, sized(64, 65_536)] = ABSENT
    """NICs: the largest payload."""
    selective: bool = ABSENT
    """NICs: false if it has only go-back-N."""
    spray: bool = ABSENT
    """NICs: false if a connection must keep to one path."""
    controllers: Annotated[list[Annotated[str, one_of(*fallback_order())]], ONE_OR_MORE] = ABSENT
    """NICs: its congestion controllers. By default, all."""


class CompatibilityRule(Model):
    """What the manager does with a device, by its firmware and its neighbour's."""

    match: Patterns = ABSENT
    """By default, every NIC and switch."""
    firmware: Versions = ABSENT
    """Such as '2.10', '2.*' or '>=2.1, <3'. By default any, or none."""
    neighbour: Versions = ABSENT
    """The same for the device at the far end of a cable."""
    action: Annotated[Admission, member_of(Admission)]
    without: Annotated[list[Annotated[Feature, member_of(Feature)]], ONE_OR_MORE] = ABSENT
    """degrade: what it may not use."""
    rate: Rate = ABSENT
    """degrade: the most that its cables may run at."""
