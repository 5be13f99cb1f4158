"""A fault as it is written, in a file or a flag, checked against the wiring."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.leniency import is_lenient
from fabriclab.core.units import NEVER, NS, US, exact_time
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.yaml_reader import parse_value
from fabriclab.orchestrator.topology.keys.patterns import match_channels, match_devices
from fabriclab.orchestrator.topology.keys.schema import FaultEntry, LinkKeys

# The keys that each kind needs, and those that it may have, beside those that say when.
_KINDS = {
    "down": ((), ()),
    "up": ((), ()),
    "flap": (("duration",), ("every", "times")),
    "degrade": (("set",), ("duration",)),
    "drop": ((), ("nth",)),
    "blackhole": ((), ("duration",)),
    "partition": ((), ("duration",)),
    "kill": ((), ("duration",)),
    "restart": ((), ()),
    "pause": (("duration",), ()),
    "miscompute": ((), ()),
    "miswire": ((), ()),
    "fail": (("mtbf",), ("mttr", "duration")),
}
# Those that hold until something ends them.
LASTING = ("down", "flap", "degrade", "blackhole", "partition", "kill", "fail")
_FIXED_LINK_KEYS = (
    "retry",
    "replay_buffer",
    "flow_control",
    "headroom",
    "credits",
    "training",
    "training_failure",
)
_FOR_DEVICES = ("partition", "kill", "restart", "pause", "miscompute")
_FOR_LINKS_OR_DEVICES = ("blackhole", "fail")
_CUT_AROUND_DEVICES = ("blackhole", "partition")
# Each flap is an event, and they go on until the transport gives up, which takes milliseconds.
_LEAST_PERIOD = 200 * NS
_FEW_FLAPS = 1_000
_EXAMPLE = "flap=nic3-sw0,at=2us,duration=5us"


@dataclass(frozen=True)
class Fault:
    kind: str
    # As the user wrote it.
    target: str | list[str]
    channels: list[int]
    devices: list[int]
    entry: FaultEntry
    changes: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.kind} {self.target if isinstance(self.target, str) else ', '.join(self.target)}"


def parse_fault(fault: str | Mapping[str, Any], flag: str) -> Document:
    """`flap=nic3-sw0,at=2us,duration=5us`, an entry in braces, or a mapping from Python."""
    if not isinstance(fault, str):
        return Document.of(fault, flag)
    origin = f"{flag} {fault}"
    if fault.lstrip().startswith("{"):
        return parse_value(fault, origin)
    document = Document({}, {(): origin})
    written: set[str] = set()
    # Commas inside brackets belong to a value.
    for item in re.findall(r"(?:\{[^{}]*\}|\[[^\[\]]*\]|[^,])+", fault):
        key, equals, value = (
            part.strip().lower() if i < 2 else part for i, part in enumerate(item.partition("="))
        )
        if not equals:
            example = "'miswire=[nic0-leaf0,nic4-leaf1]'" if "miswire" in written else _EXAMPLE
            raise ConfigError(f"{origin}: '{item}' is not KEY=VALUE; write it like {example}")
        key = f"set.{key}" if key in LinkKeys.model_fields else key
        if key in written:
            raise ConfigError(f"{origin}: {key}: duplicate key; keep one")
        written.add(key)
        document.assign(key, parse_value(value, origin))
    return document


def kind_of(entry: FaultEntry, document: Document, path: KeyPath) -> str:
    """Refuses keys that do not go with it."""
    given = entry.given()
    kinds = [kind for kind in _KINDS if kind in given]
    if len(kinds) != 1:
        raise document.error(path, f"a fault has exactly one of {', '.join(_KINDS)}; for example {_EXAMPLE}")
    kind = kinds[0]
    required, optional = _KINDS[kind]
    for key in given:
        if key not in (kind, "at", "step", "after", "standing", "until", *required, *optional):
            owners = ", ".join(other for other, keys in _KINDS.items() if key in keys[0] + keys[1])
            raise document.error((*path, key), f"does not go with {kind}; it is for {owners}")
    for key in required:
        if key not in given:
            raise document.error((*path, key), f"is missing; {kind} needs it")
    if "until" in given and kind not in LASTING:
        raise document.error((*path, "until"), f"does not go with {kind}; it is for {', '.join(LASTING)}")
    return kind


def resolve_fault(
    entry: FaultEntry,
    wiring: Wiring,
    switches: Mapping[int, SwitchSettings],
    document: Document,
    path: KeyPath,
) -> Fault:
    """For a fabric whose cables are laid."""
    kind = kind_of(entry, document, path)
    if kind == "miswire":
        problem = "cannot be a live fault, since the cables are laid; give it to 'fabriclab up --fault'"
        raise document.error((*path, kind), problem)
    _check_figures(entry, document, path)
    patterns = getattr(entry, kind)
    with document.at(*path, kind):
        channels, devices = _targets(kind, patterns, wiring)
        if kind == "drop" and not all("->" in pattern for pattern in patterns):
            example = wiring.channel_name(channels[0])
            raise ConfigError(f"name one direction, as in '{example}' (a shell needs the quotes)")
        for device in devices if kind == "miscompute" else ():
            if not (switch := switches.get(device - wiring.xpus)) or not switch.reduce_slots:
                raise ConfigError(
                    f"{wiring.device_name(device)} has no engine; name a switch with reduce_slots"
                )
    changes = entry.set.given() if kind == "degrade" else {"loss": 1.0} if kind == "blackhole" else {}
    return Fault(kind, patterns[0] if len(patterns) == 1 else patterns, channels, devices, entry, changes)


def matches_of(entry: FaultEntry, wiring: Wiring) -> Iterator[int]:
    """For each of its patterns, how many channels and devices it hits."""
    for kind in _KINDS:
        for pattern in getattr(entry, kind) or ():
            if _names_links(kind, pattern):
                yield len(match_channels(wiring, [pattern]))
                continue
            devices = match_devices(wiring, [pattern])
            yield len(devices)
            if kind in _CUT_AROUND_DEVICES:
                yield sum(len(wiring.channels_from(wiring.address_of(device))) for device in devices)


def _names_links(kind: str, pattern: str) -> bool:
    if kind in _FOR_LINKS_OR_DEVICES:
        return "-" in pattern
    return kind not in _FOR_DEVICES


def _targets(kind: str, patterns: list[str], wiring: Wiring) -> tuple[list[int], list[int]]:
    """The channels and the devices."""
    if kind not in (*_FOR_DEVICES, *_FOR_LINKS_OR_DEVICES) or not patterns:
        return match_channels(wiring, patterns), []
    links = [pattern for pattern in patterns if _names_links(kind, pattern)]
    names = [pattern for pattern in patterns if not _names_links(kind, pattern)]
    channels = match_channels(wiring, links) if links else []
    devices = match_devices(wiring, names) if names else []
    if kind not in _CUT_AROUND_DEVICES:
        return channels, devices
    inside = set(map(wiring.address_of, devices))
    for channel in (channel for address in inside for channel in wiring.channels_from(address)):
        if kind == "blackhole" or wiring.receiver(channel) not in inside:
            channels += [channel, channel ^ 1]
    if not channels:
        raise ConfigError("no cable leads from these devices to the rest; name one side only")
    return sorted(set(channels)), []


def _check_figures(entry: FaultEntry, document: Document, path: KeyPath) -> None:
    given = entry.given()
    if "step" in given and "at" in given:
        raise document.error((*path, "at"), "does not go with step; use 'after' for a time from the step")
    if entry.standing and ("at" in given or "step" in given):
        raise document.error((*path, "standing"), "does not go with at or step; keep one")
    if entry.until is not None and entry.until <= entry.at:
        raise document.error((*path, "until"), "must be later than 'at'")
    if "after" in given and "step" not in given:
        raise document.error((*path, "after"), "needs 'step'; use 'at' for a time from the job's start")
    if entry.duration == 0:
        raise document.error((*path, "duration"), "must be longer than 0; try 5us")
    for key in ("mtbf", "mttr"):
        if given.get(key, NEVER) < US:
            raise document.error((*path, key), "must be 1us or more; try 50us")
    if entry.every is not None and entry.every <= entry.duration:
        raise document.error((*path, "every"), "must be longer than duration, or the link never comes up")
    is_too_busy = (entry.every or NEVER) < _LEAST_PERIOD and (entry.times or NEVER) > _FEW_FLAPS
    if is_too_busy and not is_lenient():
        problem = f"must be {exact_time(_LEAST_PERIOD)} or more, unless 'times' is at most {_FEW_FLAPS:,}"
        raise document.error((*path, "every"), f"{problem}; try 50us")
    if entry.every is None and (entry.times or 1) > 1:
        raise document.error((*path, "times"), "needs 'every', the time from one flap to the next")
    for key in _FIXED_LINK_KEYS:
        if entry.set is not None and key in entry.set.given():
            raise document.error((*path, "set", key), "cannot change during a job; put it under overrides")
    if entry.set is not None and not entry.set.given():
        raise document.error((*path, "set"), "is empty; give link keys, such as {loss: 0.05}")
