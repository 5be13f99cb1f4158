"""Finds the links or switches that a pattern names: `nic3-sw0`, `nic3->sw0:1`, `nic0..15-sw*`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.model.names import Names
from fabriclab.model.wiring import Wiring

_LINK = re.compile(r"([^-:]+)(->|-)([^-:]+)(?::([^-:]+))?")
# The dashes, minus sign and arrow that word processors put in place of - and ->.
_TYPOGRAPHIC_DASH = re.compile("[\u2010-\u2015\u2212\u2192]")
_MAX_LENGTH = 160


def match_channels(wiring: Wiring, patterns: list[str]) -> list[int]:
    _require_some(patterns)
    return sorted({channel for pattern in dict.fromkeys(patterns) for channel in _channels(wiring, pattern)})


def match_switches(wiring: Wiring, patterns: list[str]) -> list[int]:
    _require_some(patterns)
    matched: set[int] = set()
    for pattern in dict.fromkeys(patterns):
        found = [address for address in wiring.by_address.find(_tidy(pattern)) if address >= wiring.xpus]
        if not found:
            mend = suggest(pattern, wiring.names[wiring.xpus :]) if wiring.switches else "there are none"
            raise ConfigError(f"'{pattern}' matches no switch, and the keys are a switch's; {mend}")
        matched.update(found)
    return sorted(matched)


def match_devices(wiring: Wiring, patterns: list[str]) -> list[int]:
    """Device numbers."""
    _require_some(patterns)
    matched: set[int] = set()
    for pattern in dict.fromkeys(patterns):
        found = wiring.by_device_number.find(_tidy(pattern))
        if not found:
            names = [wiring.device_name(number).lower() for number in range(wiring.devices)]
            mend = "a link takes down or flap" if "-" in pattern else suggest(pattern, names)
            if dashed_range := re.fullmatch(r"(\D+\d+)-(\d+)", pattern):
                mend = f"write a range as {dashed_range[1]}..{dashed_range[2]}"
            raise ConfigError(f"'{pattern}' matches no device; {mend}")
        matched.update(found)
    return sorted(matched)


def _require_some(patterns: list[str]) -> None:
    if not patterns:
        raise ConfigError("the list is empty; name at least one")


def _tidy(pattern: str) -> str:
    if len(pattern) > _MAX_LENGTH:
        raise ConfigError(f"a pattern has at most {_MAX_LENGTH} characters; use a list of patterns")
    if dash := _TYPOGRAPHIC_DASH.search(pattern):
        name = unicodedata.name(dash[0]).lower()
        raise ConfigError(
            f"'{pattern}' has a typographic {name}; type - or -> for a link, and .. for a range"
        )
    return "".join(pattern.lower().split())


def _channels(wiring: Wiring, pattern: str) -> list[int]:
    text = _tidy(pattern)
    parts = _LINK.fullmatch("*-*" if text == "*" else text)
    if not parts:
        example = f"{text}-*" if wiring.by_address.find(text) else _examples(wiring, ())[0]
        raise ConfigError(f"'{pattern}' is not a link; name both ends, as in {example}")
    senders = wiring.by_address.find(parts[1])
    receivers = wiring.by_address.find(parts[3])
    bundles = list(_bundles_between(wiring, senders, receivers))
    if parts[4]:
        most_parallel = max(map(len, bundles), default=0)
        chosen = Names(f":{index}" for index in range(most_parallel)).find(f":{parts[4]}")
        bundles = [[bundle[index] for index in chosen if index < len(bundle)] for bundle in bundles]
    channels = [channel for bundle in bundles for channel in bundle]
    if not channels:
        examples = _examples(wiring, min(filter(None, (senders, receivers)), key=len, default=()))
        mend = "parallel cables count from :0" if parts[4] else suggest(text, examples)
        if "xpu" in text:
            mend = "an xPU's host link has only the keys under 'host', so name its NIC's cable"
        raise ConfigError(f"'{pattern}' matches no link; {mend}")
    return channels if parts[2] == "->" else channels + [channel ^ 1 for channel in channels]


def _bundles_between(
    wiring: Wiring, senders: frozenset[int], receivers: frozenset[int]
) -> Iterator[list[int]]:
    """The parallel channels of each pair. Starting from the smaller side finds one link at once."""
    is_forward = len(senders) <= len(receivers)
    few, many = (senders, receivers) if is_forward else (receivers, senders)
    for near in few:
        neighbours = wiring.neighbours[near]
        for far in many if len(many) < len(neighbours) else neighbours:
            if far in many and far in neighbours:
                yield neighbours[far] if is_forward else wiring.neighbours[far][near]


def _examples(wiring: Wiring, near: Collection[int]) -> list[str]:
    channels = [channel for address in sorted(near)[:64] for channel in wiring.channels_from(address)]
    names = [wiring.channel_name(channel & ~1) for channel in channels[:1024] or range(wiring.channels)[:64]]
    return list(dict.fromkeys(name.replace("->", "-") for name in names)) or ["nic0-sw0"]
