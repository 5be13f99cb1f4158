"""Finds the links or devices that a pattern names: `nic3-sw0`, `nic3->sw0:1`, `nic0..15-sw*`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.model.channels import reverse_of
from fabriclab.model.names import Names
from fabriclab.model.wiring import Wiring

_LINK = re.compile(r"(?P<sender>[^-:]+)(?P<joint>->|-)(?P<receiver>[^-:]+)(?::(?P<parallel>[^-:]+))?")
# The dashes, minus sign and arrow that word processors put in place of - and ->.
_TYPOGRAPHIC_DASH = re.compile("[\u2010-\u2015\u2212\u2192]")
_MAX_LENGTH = 160
# These bound the work of finding a link to suggest for a pattern that matches none.
_MAX_EXAMPLE_DEVICES = 64
_MAX_EXAMPLES = 1024
_MAX_UNRELATED_EXAMPLES = 32


def match_channels(wiring: Wiring, patterns: list[str]) -> list[int]:
    _require_some(patterns)
    return sorted({channel for pattern in dict.fromkeys(patterns) for channel in _channels(wiring, pattern)})


def match_switches(wiring: Wiring, patterns: list[str]) -> list[int]:
    """The addresses of the switches that match."""
    _require_some(patterns)
    matched: set[int] = set()
    for pattern in dict.fromkeys(patterns):
        found = list(filter(wiring.is_switch, wiring.by_address.find(_tidy(pattern))))
        if not found:
            remedy = suggest(pattern, wiring.switch_names) if wiring.switches else "there are none"
            raise ConfigError(f"'{pattern}' matches no switch, and the keys are a switch's; {remedy}")
        matched.update(found)
    return sorted(matched)


def match_devices(wiring: Wiring, patterns: list[str]) -> list[int]:
    """The device numbers of the xPUs, NICs and switches that match. `host2` matches all those of a server."""
    _require_some(patterns)
    matched: set[int] = set()
    for pattern in dict.fromkeys(patterns):
        found = wiring.by_device_number.find(_tidy(pattern)) or _of_servers(wiring, _tidy(pattern))
        if not found:
            raise ConfigError(f"'{pattern}' matches no device; {_remedy_for_device(wiring, pattern)}")
        matched.update(found)
    return sorted(matched)


def names_manager(wiring: Wiring, pattern: str) -> bool:
    """A switch may be called manager too, and then the name is the switch's."""
    return pattern.strip().lower() == "manager" and not wiring.by_device_number.find("manager")


def names_servers(wiring: Wiring, pattern: str) -> bool:
    """A switch may be called host0 too, and then the name is the switch's."""
    text = _tidy(pattern)
    return not wiring.by_device_number.find(text) and bool(_of_servers(wiring, text))


def _of_servers(wiring: Wiring, pattern: str) -> frozenset[int]:
    servers = wiring.by_server.find(pattern) if pattern.startswith("host") else ()
    return frozenset(device for server in servers for device in wiring.servers[server])


def _remedy_for_device(wiring: Wiring, pattern: str) -> str:
    if dashed_range := re.fullmatch(r"(\D+\d+)-(\d+)", pattern):
        return f"write a range as {dashed_range[1]}..{dashed_range[2]}"
    if "-" in pattern:
        return "a link takes down or flap"
    if _tidy(pattern).startswith("host"):
        last = len(wiring.servers) - 1
        return (
            f"the servers are host0..{last}"
            if wiring.servers
            else "only scale_up or a rail shape has servers"
        )
    names = [wiring.device_name(device).lower() for device in range(wiring.devices)]
    # Only the first few choices are shown, so the kinds of name come first, or xPUs would crowd out switches.
    kinds = [re.sub(r"\d+$", "*", name) for name in names]
    return suggest(pattern, dict.fromkeys(kinds + names))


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


def link_parts(pattern: str) -> re.Match[str] | None:
    """Its `sender`, `joint`, `receiver` and `parallel`, or None if it is not a link."""
    text = _tidy(pattern)
    return _LINK.fullmatch("*-*" if text == "*" else text)


def names_host_links(wiring: Wiring, pattern: str) -> bool:
    """A switch's name may start with xpu too, and then the pattern is of that switch's cables."""
    parts = link_parts(pattern)
    ends = (parts["sender"], parts["receiver"]) if parts else ()
    return any(end.startswith("xpu") and not wiring.by_address.find(end) for end in ends)


def _channels(wiring: Wiring, pattern: str) -> list[int]:
    text = _tidy(pattern)
    parts = link_parts(pattern)
    if names_host_links(wiring, pattern):
        raise ConfigError(
            f"'{pattern}' would be a host link, which has no frames or plugs, and can only be slowed or "
            "stalled, by degrade or flap; name its NIC's cable"
        )
    if not parts:
        example = f"{text}-*" if wiring.by_device_number.find(text) else _examples(wiring, ())[0]
        raise ConfigError(f"'{pattern}' is not a link; name both ends, as in {example}")
    senders = wiring.by_address.find(parts["sender"])
    receivers = wiring.by_address.find(parts["receiver"])
    bundles = list(_bundles_between(wiring, senders, receivers))
    if parts["parallel"]:
        bundles = _chosen_of_parallel(bundles, parts["parallel"])
    channels = [channel for bundle in bundles for channel in bundle]
    if not channels:
        if parts["parallel"]:
            remedy = "parallel cables count from :0"
        else:
            narrower_end = min(filter(None, (senders, receivers)), key=len, default=())
            remedy = suggest(text, _examples(wiring, narrower_end))
        raise ConfigError(f"'{pattern}' matches no link; {remedy}")
    if parts["joint"] == "->":
        return channels
    return channels + [reverse_of(channel) for channel in channels]


def _bundles_between(
    wiring: Wiring, senders: frozenset[int], receivers: frozenset[int]
) -> Iterator[list[int]]:
    """The parallel channels of each pair. Going through the smaller sets keeps a narrow pattern cheap."""
    is_forward = len(senders) <= len(receivers)
    few = senders if is_forward else receivers
    many = receivers if is_forward else senders
    for near in few:
        neighbours = wiring.neighbours[near]
        candidates = many if len(many) < len(neighbours) else neighbours
        for far in candidates:
            if far in many and far in neighbours:
                yield neighbours[far] if is_forward else wiring.neighbours[far][near]


def _chosen_of_parallel(bundles: list[list[int]], pattern: str) -> list[list[int]]:
    """Keeps of each bundle the channels whose indices match the part of a pattern after its colon."""
    most_parallel = max(map(len, bundles), default=0)
    chosen = Names(f":{index}" for index in range(most_parallel)).find(f":{pattern}")
    return [[bundle[index] for index in chosen if index < len(bundle)] for bundle in bundles]


def _examples(wiring: Wiring, addresses: Collection[int]) -> list[str]:
    """The names of some cables of these devices, or of any cables if they have none."""
    nearest = sorted(addresses)[:_MAX_EXAMPLE_DEVICES]
    cables = [cable for address in nearest for cable in wiring.cables_at(address)][:_MAX_EXAMPLES]
    if not cables:
        cables = list(range(wiring.cables)[:_MAX_UNRELATED_EXAMPLES])
    return list(dict.fromkeys(map(wiring.cable_name, cables))) or ["nic0-sw0"]
