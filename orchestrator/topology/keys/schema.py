# TRANSITION
from fabriclab.orchestrator.topology.faults.entries import FaultEntry
from fabriclab.orchestrator.topology.keys.sections import (
    LEAST_EFFICIENCY,
    MAX_CLASSES,
    MAX_XPUS,
    ClassEntry,
    LinkKeys,
)
from fabriclab.orchestrator.topology.schema import TopologyFile, json_schema

__all__ = [
    "LEAST_EFFICIENCY",
    "MAX_CLASSES",
    "MAX_XPUS",
    "ClassEntry",
    "FaultEntry",
    "LinkKeys",
    "TopologyFile",
    "json_schema",
]
