"""Brings a fabric up: trains its links, surveys them, and applies what the manager decides."""

from __future__ import annotations

from fabriclab.model.channels import channels_of
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.bring_up.equipment import read_identities
from fabriclab.orchestrator.topology.bring_up.survey import Survey
from fabriclab.orchestrator.topology.bring_up.surveyor import Surveyor
from fabriclab.orchestrator.topology.bring_up.training import train_links
from fabriclab.orchestrator.topology.faults.resolving import ResolvedFaults
from fabriclab.orchestrator.topology.firmware.compatibility import read_matrix
from fabriclab.orchestrator.topology.firmware.fleet import Fleet, read_releases
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.schema import TopologyFile


def bring_up(
    keys: TopologyFile, planned: Hardware, resolved: ResolvedFaults, document: Document
) -> tuple[Hardware, Survey, Fleet]:
    """The hardware as the manager finds it. Where nothing could differ from the plan, no link is trained."""
    releases = read_releases(keys.firmware.releases, planned, document)
    may_train_badly = any(link.training is not None or link.training_failure for link in planned.links)
    if not (resolved.ports or may_train_badly or keys.devices or keys.compatibility):
        return planned, Survey(), Fleet(trained=planned, releases=releases)
    identities = read_identities(keys.devices, planned.wiring, document)
    matrix = read_matrix(keys.compatibility, planned.wiring, document)
    reports = train_links(
        keys,
        laid=resolved.laid,
        ports=resolved.ports or planned.wiring.sending_ports(),
        links=planned.links,
        identities=identities,
        faults=resolved.faults,
    )
    survey = Surveyor(planned, matrix).read(reports)
    fleet = Fleet(
        trained=_as_trained(planned, survey, resolved.laid),
        releases=releases,
        versions={address: each.firmware for address, each in enumerate(identities) if each.firmware},
        matrix=matrix,
        sides=survey.sides,
        untrained=survey.untrained,
    )
    return fleet.hardware(fleet.versions, survey.ruling), survey, fleet


def _as_trained(planned: Hardware, survey: Survey, laid: Wiring) -> Hardware:
    # A cable that is out of service carries nothing, but faults still find it by where it really lies.
    shut_senders = {channel: laid.sender(channel) for channel in survey.shut_channels}
    wiring = planned.wiring.recabled(shut_senders | survey.moved)
    links = list(planned.links)
    for cable, rate in survey.rates.items():
        for channel in channels_of(cable):
            if rate < links[channel].rate:
                links[channel] = amended(links[channel], {"rate": rate})
    return Hardware(wiring, links, planned.switches)
