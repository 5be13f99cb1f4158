"""Finds the host links that a pattern names, such as `xpu3-nic3`, and says which keys they take.

Only a pattern with an xPU at one end names host links. So `*` and `nic3-*` are cables alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.keys.patterns import link_parts, match_channels, names_host_links

_KEYS = ("rate", "delay")


def match_links(wiring: Wiring, patterns: list[str]) -> tuple[list[int], list[int]]:
    """The channels of the cables that match, and those of the host links."""
    of_hosts = [pattern for pattern in patterns if names_host_links(wiring, pattern)]
    of_cables = [pattern for pattern in patterns if not names_host_links(wiring, pattern)]
    # With no pattern at all, `match_channels` refuses the empty list.
    channels = match_channels(wiring, of_cables) if of_cables or not of_hosts else []
    return channels, sorted({each for pattern in of_hosts for each in _host_channels(wiring, pattern)})


def count_links(wiring: Wiring, pattern: str) -> int:
    return sum(map(len, match_links(wiring, [pattern])))


def require_host_link_keys(keys: Iterable[str]) -> None:
    for key in keys:
        if key not in _KEYS:
            raise ConfigError(
                f"a host link has no '{key}': it loses nothing, and takes only rate and delay; "
                "for the rest, name its NIC's cable"
            )


def _host_channels(wiring: Wiring, pattern: str) -> Iterator[int]:
    parts = link_parts(pattern)
    assert parts
    if parts["parallel"]:
        raise ConfigError(f"'{pattern}': an xPU has one host link to each NIC; leave out the colon")
    is_from_xpu = parts["sender"].startswith("xpu")
    xpu_end = parts["sender"] if is_from_xpu else parts["receiver"]
    nic_end = parts["receiver"] if is_from_xpu else parts["sender"]
    xpus = sorted(filter(wiring.is_xpu, wiring.by_device_number.find(xpu_end)))
    far_ends = wiring.by_address.find(nic_end)
    nics = [nic for xpu in xpus for nic in wiring.nics_of(xpu) if nic in far_ends]
    if not nics:
        own = " or ".join(map(wiring.host_link_name, wiring.nics_of(xpus[0] if xpus else 0)))
        remedy = f"an xPU is linked only to its own NICs, as in {own}"
        if not xpus:
            remedy = f"the xPUs are xpu0..{wiring.xpus - 1}"
        raise ConfigError(f"'{pattern}' matches no link; {remedy}")
    for nic in nics:
        to_nic, to_xpu = wiring.host_channels(nic)
        if parts["joint"] == "->":
            yield to_nic if is_from_xpu else to_xpu
        else:
            yield from (to_nic, to_xpu)
