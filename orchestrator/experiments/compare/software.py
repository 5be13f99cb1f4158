"""Gives every row the same software, so that the rows differ by their fabrics alone.

A calibration fits six figures. The four under `host` are time that a library spends, and are software. The
efficiencies of links and engines are the rates of that hardware, so they stay with their fabric.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.loading.load import Topology

_NO_SOFTWARE = {"call_cost": 0, "step_cost": 0, "offload_cost": 0, "small_rate": None}


def software_costs(topology: Topology, changes: Iterable[tuple[str, Document]]) -> dict[str, int]:
    """The software costs that come from a topology's file or profile, and not from the command's changes."""
    changed: set[str] = set()
    for key, value in changes:
        section, _, inner = key.strip().lower().partition(".")
        if section == "host":
            changed.update([inner] if inner else value.data or ())
    figures = {key: getattr(topology.keys.host, key) for key in _NO_SOFTWARE if key not in changed}
    return {key: figure for key, figure in figures.items() if figure}


def without_software(topology: Topology, keys: Collection[str]) -> Topology:
    if not keys:
        return topology
    host = topology.keys.host.model_copy(update={key: _NO_SOFTWARE[key] for key in keys})
    written_host = {key: value for key, value in topology.written["host"].items() if key not in keys}
    return dataclasses.replace(
        topology,
        keys=topology.keys.model_copy(update={"host": host}),
        # The bundled profile would bring the costs back if this were loaded again, and it has every figure.
        written=topology.written | {"profile": "plain", "host": written_host},
    )
