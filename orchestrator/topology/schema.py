"""The whole of a topology file. The docstrings of its keys become the JSON Schema's descriptions."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from fabriclab.core.parsing import whole_number
from fabriclab.model.addresses import NetworkId
from fabriclab.model.nccl import Library
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.files.key_descriptions import SchemaWithDescriptions
from fabriclab.orchestrator.files.validation import (
    ABSENT,
    OR_EMPTY,
    OR_NO_KEYS,
    Model,
    counted,
    member_of,
    versioned,
)
from fabriclab.orchestrator.topology.faults.entries import FaultEntry
from fabriclab.orchestrator.topology.keys.device_keys import CompatibilityRule, DeviceKeys
from fabriclab.orchestrator.topology.keys.firmware_keys import FirmwareKeys
from fabriclab.orchestrator.topology.keys.nccl_keys import NcclKeys
from fabriclab.orchestrator.topology.keys.sections import (
    MAX_SWITCHES,
    MAX_XPUS,
    HostKeys,
    LinkKeys,
    ManagerKeys,
    Override,
    QosKeys,
    SwitchKeys,
    TransportKeys,
)
from fabriclab.orchestrator.topology.keys.telemetry import TelemetryKeys
from fabriclab.orchestrator.topology.keys.xpu_keys import XpuKeys
from fabriclab.orchestrator.topology.shapes.entries import Shape

VERSION = 1
_IS_KNOWN_VERSION, _VERSION_IN_SCHEMA = versioned(VERSION)


def _parse_domains(value: object) -> int | list[int]:
    if isinstance(value, list):
        return [whole_number(size, 1, MAX_XPUS) for size in value]
    return whole_number(value, 1, MAX_XPUS)


class ScaleUpKeys(Model):
    """A second network, which joins the xPUs of each domain: a server, or a rack."""

    profile: str = ABSENT
    """A bundled one or a file, which supplies every setting that this section leaves out."""
    xpus: Annotated[int | list[int], BeforeValidator(_parse_domains)] = ABSENT
    """In each domain, of which the last may be part full; or a list of all. By default, xpus_per_host."""
    planes: Annotated[int, counted(1, MAX_SWITCHES)] = 1
    """The switches of each domain, each cabled to all its NICs."""
    parallel: Annotated[int, counted(1, 256)] = 1
    """Cables from a NIC to each plane."""
    shape: Shape = ABSENT
    """Another shape for each domain than one tier of switches. It has no `xpus`."""
    host: HostKeys = ABSENT
    links: LinkKeys = ABSENT
    switch: SwitchKeys = ABSENT
    transport: TransportKeys = ABSENT
    qos: QosKeys = Field(default_factory=QosKeys)
    manager: ManagerKeys = ABSENT


class TopologyFile(Model):
    """A fabric for fabriclab to emulate."""

    model_config = ConfigDict(title="fabriclab topology")

    version: Annotated[int, _IS_KNOWN_VERSION, _VERSION_IN_SCHEMA] = VERSION
    profile: str = ABSENT
    """A bundled one or a file, which supplies every setting that this leaves out. By default, plain."""
    shape: Shape = ABSENT
    xpu: XpuKeys = Field(default_factory=XpuKeys)
    host: HostKeys = ABSENT
    links: LinkKeys = ABSENT
    switch: SwitchKeys = ABSENT
    transport: TransportKeys = ABSENT
    qos: QosKeys = Field(default_factory=QosKeys)
    manager: ManagerKeys = ABSENT
    scale_up: ScaleUpKeys = ABSENT
    library: Annotated[Library, member_of(Library)] = Library.NONE
    """The software that runs collectives. It replaces the costs under `host`."""
    nccl: Annotated[NcclKeys, OR_NO_KEYS] = Field(default_factory=NcclKeys)
    telemetry: Annotated[TelemetryKeys, OR_NO_KEYS] = Field(default_factory=TelemetryKeys)
    overrides: Annotated[list[Override], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one wins."""
    devices: Annotated[list[DeviceKeys], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one to give a key wins."""
    compatibility: Annotated[list[CompatibilityRule], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one that fits wins. A device that none fits is admitted."""
    firmware: Annotated[FirmwareKeys, OR_NO_KEYS] = Field(default_factory=FirmwareKeys)
    faults: Annotated[list[FaultEntry], OR_EMPTY] = Field(default_factory=list)

    @property
    def networks(self) -> list[NetworkKeys]:
        """The keys of each network, in the order of `NetworkId`."""
        return [self, self.scale_up] if self.scale_up else [self]


NetworkKeys = TopologyFile | ScaleUpKeys


def section_of(network: NetworkId) -> KeyPath:
    """Where in a file that network's keys are."""
    return ("scale_up",) if network is NetworkId.SCALE_UP else ()


def dotted_key(network: NetworkId, key: str) -> str:
    """A key such as `links.rate`, as `--set` names it for that network."""
    return ".".join(map(str, (*section_of(network), key)))


def json_schema() -> dict[str, Any]:
    schema = TopologyFile.model_json_schema(schema_generator=SchemaWithDescriptions)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
