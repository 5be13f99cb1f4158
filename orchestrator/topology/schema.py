"""The whole of a topology file. The docstrings of its keys become the JSON Schema's descriptions."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from fabriclab.orchestrator.files.validation import ABSENT, OR_EMPTY, Model, versioned
from fabriclab.orchestrator.topology.faults.entries import FaultEntry
from fabriclab.orchestrator.topology.keys.device_keys import CompatibilityRule, DeviceKeys
from fabriclab.orchestrator.topology.keys.sections import (
    HostKeys,
    LinkKeys,
    ManagerKeys,
    Override,
    QosKeys,
    SwitchKeys,
    TransportKeys,
)
from fabriclab.orchestrator.topology.shapes.entries import Shape

VERSION = 1
_IS_KNOWN_VERSION, _VERSION_IN_SCHEMA = versioned(VERSION)


class TopologyFile(Model):
    """A fabric for fabriclab to emulate."""

    model_config = ConfigDict(title="fabriclab topology")

    version: Annotated[int, _IS_KNOWN_VERSION, _VERSION_IN_SCHEMA] = VERSION
    profile: str = ABSENT
    """A bundled one or a file, which supplies every setting that this leaves out. By default, plain."""
    shape: Shape = ABSENT
    host: HostKeys = ABSENT
    links: LinkKeys = ABSENT
    switch: SwitchKeys = ABSENT
    transport: TransportKeys = ABSENT
    qos: QosKeys = Field(default_factory=QosKeys)
    manager: ManagerKeys = ABSENT
    overrides: Annotated[list[Override], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one wins."""
    devices: Annotated[list[DeviceKeys], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one to give a key wins."""
    compatibility: Annotated[list[CompatibilityRule], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one that fits wins. A device that none fits is admitted."""
    faults: Annotated[list[FaultEntry], OR_EMPTY] = Field(default_factory=list)


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **TopologyFile.model_json_schema()}
