"""Gives every row the same software, on both its networks, so that the rows differ by their fabrics alone.

A calibration fits six figures. The four under `host` are time that a library spends, and are software. The
efficiencies of links and engines are the rates of that hardware, so they stay with their fabric.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from fabriclab.model.addresses import NetworkId
from fabriclab.model.nccl import Library
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.schema import ScaleUpKeys, TopologyFile, section_of

_NO_SOFTWARE = {"call_cost": 0, "step_cost": 0, "offload_cost": 0, "small_rate": None}
_Keys = TypeVar("_Keys", TopologyFile, ScaleUpKeys)


def software_costs(topology: Topology) -> list[dict[str, int]]:
    """The software costs that come from a topology's file or profile, and not from the command.

    They are by network, but two networks that agree have one entry, and a fabric with no costs has none.
    """
    costs = [_own_costs(topology, network) for network in topology.wiring.network_ids]
    if not any(costs):
        return []
    return costs[:1] if costs[0] == costs[-1] else costs


def levelled(topology: Topology, *, keeps_own: bool) -> Topology:
    """The topology with the command's costs on both networks, and without its own unless it keeps those."""
    keys = topology.keys
    if keys.library is not Library.NONE:
        # The library has replaced them all.
        return topology
    written = topology.written
    if keys.scale_up:
        figures = {} if keeps_own else _zeroes(topology, NetworkId.SCALE_UP)
        spelt = {}
        for key in _commanded(topology, NetworkId.SCALE_OUT) - _commanded(topology, NetworkId.SCALE_UP):
            figures[key] = getattr(keys.host, key)
            spelt[key] = written["host"][key]
        keys = keys.model_copy(update={"scale_up": _with_host(keys.scale_up, figures)})
        written = written | {"scale_up": _rewritten(written["scale_up"], figures, spelt)}
    figures = {} if keeps_own else _zeroes(topology, NetworkId.SCALE_OUT)
    return dataclasses.replace(
        topology, keys=_with_host(keys, figures), written=_rewritten(written, figures, spelt={})
    )


def _commanded(topology: Topology, network: NetworkId) -> set[str]:
    return {key for key in _NO_SOFTWARE if (*section_of(network), "host", key) in topology.layers.commanded}


def _own_costs(topology: Topology, network: NetworkId) -> dict[str, int]:
    commanded = _commanded(topology, network) | _commanded(topology, NetworkId.SCALE_OUT)
    host = topology.keys_of(network).host
    figures = {key: getattr(host, key) for key in _NO_SOFTWARE if key not in commanded}
    return {key: figure for key, figure in figures.items() if figure}


def _zeroes(topology: Topology, network: NetworkId) -> dict[str, int | None]:
    return {key: _NO_SOFTWARE[key] for key in _own_costs(topology, network)}


def _with_host(keys: _Keys, figures: Mapping[str, int | None]) -> _Keys:
    return keys.model_copy(update={"host": keys.host.model_copy(update=figures)})


def _rewritten(
    section: dict[str, Any], figures: Mapping[str, int | None], spelt: dict[str, Any]
) -> dict[str, Any]:
    """A network's part of the file, without the keys of `figures` but for those that `spelt` has."""
    if not figures:
        return section
    host = {key: value for key, value in section["host"].items() if key not in figures}
    # The bundled profile would bring the costs back if this were loaded again, and it has every figure.
    return section | {"profile": "plain", "host": host | spelt}
