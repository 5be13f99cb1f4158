"""Finds the links or switches that a pattern names: `nic3-sw0`, `nic3->sw0:1`, `nic0..15-sw*`."""

from __future__ import annotations

import re
from collections.abc import Callable

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.orchestrator.topology.wiring import Wiring

_LINK = re.compile(r"([^-:]+)(->|-)([^-:]+)(?::([^-:]+))?")
_WILDCARD = re.compile(r"(\*+)|(\d+)\.\.[a-z_]*(\d+)")
_MAX_LENGTH = 160
_MAX_WILDCARDS = 4


def match_channels(wiring: Wiring, patterns: list[str]) -> list[int]:
    _require_some(patterns)
    return sorted({channel for pattern in patterns for channel in _channels(wiring, pattern)})


def match_switches(wiring: Wiring, patterns: list[str]) -> list[int]:
    _require_some(patterns)
    matched: set[int] = set()
    for pattern in patterns:
        found = [address for address in _devices(wiring, _tidy(pattern)) if address in wiring.switches]
        if not found:
            mend = suggest(pattern, wiring.names[wiring.xpus :]) if wiring.switches else "there are none"
            raise ConfigError(f"'{pattern}' matches no switch, and the keys are a switch's; {mend}")
        matched.update(found)
    return sorted(matched)


def match_devices(wiring: Wiring, patterns: list[str]) -> list[int]:
    """Device numbers."""
    _require_some(patterns)
    names = [wiring.device_name(number).lower() for number in range(wiring.devices)]
    matched: set[int] = set()
    for pattern in patterns:
        matches = _matcher(_tidy(pattern))
        found = [number for number, name in enumerate(names) if matches(name)]
        if not found:
            mend = "a link takes down or flap" if "-" in pattern else suggest(pattern, names)
            raise ConfigError(f"'{pattern}' matches no device; {mend}")
        matched.update(found)
    return sorted(matched)


def _require_some(patterns: list[str]) -> None:
    if not patterns:
        raise ConfigError("the list is empty; name at least one")


def _tidy(pattern: str) -> str:
    if len(pattern) > _MAX_LENGTH:
        raise ConfigError(f"a pattern has at most {_MAX_LENGTH} characters; use a list of patterns")
    return "".join(pattern.lower().split())


def _channels(wiring: Wiring, pattern: str) -> list[int]:
    text = _tidy(pattern)
    parts = _LINK.fullmatch("*-*" if text == "*" else text)
    if not parts:
        example = f"{text}-*" if _devices(wiring, text) else _examples(wiring, set())[0]
        raise ConfigError(f"'{pattern}' is not a link; name both ends, as in {example}")
    senders, receivers = _devices(wiring, parts[1]), _devices(wiring, parts[3])
    is_chosen = _matcher(parts[4] or "*")
    channels = [
        channel
        for sender in senders
        for receiver, parallel in wiring.neighbours[sender].items()
        if receiver in receivers
        for index, channel in enumerate(parallel)
        if is_chosen(str(index))
    ]
    if not channels:
        examples = _examples(wiring, min(filter(None, (senders, receivers)), key=len, default=set()))
        mend = "parallel cables count from :0" if parts[4] else suggest(text, examples)
        if "xpu" in text:
            mend = "an xPU's host link has only the keys under 'host', so name its NIC's cable"
        raise ConfigError(f"'{pattern}' matches no link; {mend}")
    return channels if parts[2] == "->" else channels + [channel ^ 1 for channel in channels]


def _examples(wiring: Wiring, near: set[int]) -> list[str]:
    channels = [channel for address in sorted(near)[:64] for channel in wiring.channels_from(address)]
    names = [wiring.channel_name(channel & ~1) for channel in channels[:1024] or range(wiring.channels)[:64]]
    return list(dict.fromkeys(name.replace("->", "-") for name in names)) or ["nic0-sw0"]


def _devices(wiring: Wiring, pattern: str) -> set[int]:
    if pattern in wiring.addresses:
        return {wiring.addresses[pattern]}
    matches = _matcher(pattern)
    return {address for name, address in wiring.addresses.items() if matches(name)}


def _matcher(pattern: str) -> Callable[[str], bool]:
    wildcards = list(_WILDCARD.finditer(pattern))
    if len(wildcards) > _MAX_WILDCARDS:
        raise ConfigError(f"'{pattern}' has more than {_MAX_WILDCARDS} wildcards; use a list of patterns")
    expression, ranges, done = "", [], 0
    for wildcard in wildcards:
        expression += re.escape(pattern[done : wildcard.start()])
        expression += ".*" if wildcard[1] else r"(?<!\d)(\d+)(?!\d)"
        if not wildcard[1]:
            ranges.append(range(int(wildcard[2]), int(wildcard[3]) + 1))
        done = wildcard.end()
    compiled = re.compile(expression + re.escape(pattern[done:]))

    def matches(name: str) -> bool:
        found = compiled.fullmatch(name)
        return bool(found and all(int(n) in span for n, span in zip(found.groups(), ranges, strict=True)))

    return matches
