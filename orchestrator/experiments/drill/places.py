"""The names by which a diagnosis may call the places that a drill expects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.model.channels import cable_of
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.keys.host_links import match_links
from fabriclab.orchestrator.topology.keys.patterns import match_devices, names_manager
from fabriclab.orchestrator.topology.loading.load import Topology


def places_matching(topology: Topology, patterns: list[str]) -> set[str]:
    """An xPU stands for its NIC too, and the reverse. A miswired cable goes by its planned name."""
    wiring = topology.wiring
    places = {"manager" for pattern in patterns if names_manager(wiring, pattern)}
    devices = [pattern for pattern in patterns if "-" not in pattern and not names_manager(wiring, pattern)]
    if devices or not patterns:
        matched = wiring.with_partners(match_devices(wiring, devices))
        places.update(map(wiring.device_name, matched))
        # A server that has died whole is one finding, which stands for each of its xPUs.
        xpus = set(filter(wiring.is_xpu, matched))
        places.update(
            f"host{number}" for number, each in enumerate(wiring.servers) if xpus.intersection(each)
        )
    for pattern in (each for each in patterns if "-" in each):
        planned: set[str] = set()
        if topology.survey.moved:
            with contextlib.suppress(ConfigError):
                planned.update(_cables(topology.planned_wiring, pattern))
        places.update(planned or _cables(wiring, pattern))
    return places


def _cables(wiring: Wiring, pattern: str) -> Iterator[str]:
    channels, host_channels = match_links(wiring, [pattern])
    yield from (wiring.cable_name(cable_of(channel)) for channel in channels)
    yield from (wiring.host_link_name(wiring.nic_at(channel)) for channel in host_channels)
