"""The software that runs a topology's collectives, in words."""

from __future__ import annotations

from fabriclab.model.nccl import Library
from fabriclab.orchestrator.topology.keys.nccl_keys import AUTO, NcclFigures
from fabriclab.orchestrator.topology.loading.library import SOFTWARE_COSTS
from fabriclab.orchestrator.topology.loading.load import Topology


def describe_software(topology: Topology) -> str:
    if topology.keys.library is Library.NCCL:
        return _describe_nccl(topology)
    if any(getattr(keys.host, key) for keys in topology.keys.networks for key in SOFTWARE_COSTS):
        return "no library, with the topology's costs under host"
    return "no library and no costs, so times are those of the fabric alone"


def _describe_nccl(topology: Topology) -> str:
    keys = topology.keys.nccl
    given = keys.given()
    words = f"library nccl, for the {keys.gpu.upper()}"
    if given.keys() & NcclFigures.model_fields.keys():
        words += ", with the topology's own figures"
    forced = [f"{key} {given[key]}" for key in ("algorithm", "protocol") if given.get(key, AUTO) != AUTO]
    if "channels" in given:
        forced.append(f"at most {keys.channels} channels")
    return f"{words}; forced to {', '.join(forced)}" if forced else words
