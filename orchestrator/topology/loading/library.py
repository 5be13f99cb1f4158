"""Settles what `library` means for a topology's other keys."""

from __future__ import annotations

from fabriclab.model.nccl import Library, NcclAlgorithm, Protocol
from fabriclab.orchestrator.topology.keys.nccl_keys import AUTO
from fabriclab.orchestrator.topology.loading.layers import Layered
from fabriclab.orchestrator.topology.schema import TopologyFile

SOFTWARE_COSTS = ("call_cost", "step_cost", "offload_cost", "small_rate")


def drop_replaced_costs(layers: Layered) -> list[str]:
    """A library replaces the costs under `host`, so no record or output may have them.

    Gives a warning if one of them is the user's own.
    """
    document = layers.document
    if str(document.data.get("library")).strip().lower() != Library.NCCL:
        return []
    warnings = []
    for section, keys in (((), document.data), (("scale_up",), document.data.get("scale_up"))):
        host = keys.get("host") if isinstance(keys, dict) else None
        if not isinstance(host, dict):
            continue
        for key in SOFTWARE_COSTS:
            path = (*section, "host", key)
            if key in host and document.origin(path) not in layers.inherited:
                problem = "has no effect, since library: nccl replaces the software costs under host"
                remedy = "set those under nccl, or library: none"
                warnings.append(str(document.error(path, f"{problem}; {remedy}")))
            host.pop(key, None)
    return warnings[:1]


def check_library(keys: TopologyFile, layers: Layered) -> list[str]:
    """Refuses settings that cannot act. Those of a file stay for when its library is turned on."""
    document = layers.document
    nccl = keys.nccl
    if keys.library is Library.NONE:
        problem = "has no effect without the library; add library: nccl"
        for key in nccl.given():
            if ("nccl", key) in layers.commanded and ("library",) not in layers.commanded:
                raise document.error(("nccl", key), problem)
        if nccl.given() and "library" not in keys.given():
            return [str(document.error(("nccl",), problem))]
        return []
    uses_engines = nccl.algorithm != AUTO and NcclAlgorithm(nccl.algorithm).uses_engines
    if uses_engines and nccl.protocol not in (AUTO, Protocol.SIMPLE):
        problem = f"{nccl.algorithm} runs only in simple; leave the protocol out"
        raise document.error(("nccl", "protocol"), problem, involving=[("nccl", "algorithm")])
    return []
