"""The keys that choose flows for in-band telemetry, and the flows that they match."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from fabriclab.core.errors import ConfigError
from fabriclab.model.frames import TELEMETRY_BYTES_PER_HOP
from fabriclab.model.telemetry import Watched
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import Model, Patterns, counted
from fabriclab.orchestrator.topology.keys.patterns import link_parts, match_devices

# These bound the size of the readings, and the work of looking a flow up.
MAX_PAIRS = 4096
_MAX_PATTERNS = 256


class TelemetryKeys(Model):
    """In-band telemetry for the operator, which `fabriclab paths` shows."""

    flows: Patterns = Field(default_factory=list)
    """Those whose frames each switch stamps, such as xpu0->xpu5, xpu0-xpu5 for both ways, or *->xpu3."""
    record_bytes: Annotated[int, counted(0, TELEMETRY_BYTES_PER_HOP)] = TELEMETRY_BYTES_PER_HOP
    """What each stamp adds to a frame on the wire. With 0, watching changes nothing in the run."""


def flow_ends(pattern: str) -> list[tuple[str, str]]:
    """The patterns of the source and the destination, for each direction that this pattern names."""
    parts = link_parts(pattern)
    if not parts or parts["parallel"]:
        raise ConfigError(f"'{pattern}' is not a flow; name both ends, as in xpu0->xpu5 or xpu0->*")
    there = (parts["sender"], parts["receiver"])
    return [there] if parts["joint"] == "->" else [there, there[::-1]]


def watched_flows(keys: TelemetryKeys, wiring: Wiring, document: Document) -> Watched | None:
    def ends(pattern: str) -> frozenset[int]:
        addresses = map(wiring.address_of, match_devices(wiring, [pattern]))
        return frozenset(wiring.xpu_of(each) if wiring.is_nic(each) else each for each in addresses)

    def xpus_among(matched: frozenset[int]) -> int:
        """Switches count as one, since few of them have engines that talk to an xPU."""
        return max(1, len(list(filter(wiring.is_nic, matched))))

    flows = []
    pairs = 0
    with document.at("telemetry", "flows"):
        if len(keys.flows) > _MAX_PATTERNS:
            raise ConfigError(f"has over {_MAX_PATTERNS} entries; use ranges, as in xpu0..7->xpu8")
        for pattern in dict.fromkeys(keys.flows):
            # Both directions of `*` are the same flows.
            for source, destination in dict.fromkeys(flow_ends(pattern)):
                sources = ends(source)
                destinations = ends(destination)
                if len(sources | destinations) == 1:
                    raise ConfigError(
                        f"'{pattern}' ends where it starts, and crosses no cable; name two xPUs"
                    )
                flows.append((sources, destinations))
                pairs += xpus_among(sources) * xpus_among(destinations)
            if pairs > MAX_PAIRS:
                raise ConfigError(
                    f"matches over {MAX_PAIRS:,} pairs of xPUs; name fewer, as in xpu0->xpu1..8"
                )
    return Watched(flows, keys.record_bytes) if flows else None
