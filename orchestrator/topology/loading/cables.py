"""The settings of each cable, before overrides."""

from __future__ import annotations

from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.schema import LinkKeys, TopologyFile

_SCALE_UP_FACTOR = 8


def cable_settings(keys: TopologyFile, wiring: Wiring, document: Document) -> list[LinkSettings]:
    """By channel."""
    with document.at("links"):
        common = amended(LinkSettings(keys.links.rate, 0), keys.links.given())
    by_role = {}
    for role, usual in (("uplinks", {}), ("scale_up", {"rate": _SCALE_UP_FACTOR * common.rate})):
        given = getattr(keys.shape, role)
        with document.at("shape", role):
            by_role[role] = amended(common, usual | (given.given() if given else {}))
    # As fast as the router's cables together. Nothing harms it, but it holds back as they do.
    ports = len(wiring.channels_from(wiring.xpus)) - 1 if wiring.switches else 0
    by_role["inner"] = LinkSettings(ports * common.rate, 0, flow_control=common.flow_control)
    cables = [by_role.get(wiring.roles.get(cable, ""), common) for cable in range(wiring.cables)]
    for index, cable in enumerate(keys.shape.cables):
        with document.at("shape", "cables", index):
            own = {key: value for key, value in cable.given().items() if key in LinkKeys.model_fields}
            cables[index] = amended(common, own)
    return [settings for settings in cables for _ in range(2)]
