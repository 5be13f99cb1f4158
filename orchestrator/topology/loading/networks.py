"""Builds the planned hardware of a topology's one or two networks, before overrides."""

from __future__ import annotations

import itertools
from collections import Counter

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of
from fabriclab.model.reach import Reach
from fabriclab.model.settings import LinkSettings, SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.hardware import Hardware
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.sections import MAX_CABLES, MAX_XPUS
from fabriclab.orchestrator.topology.schema import NetworkKeys, ScaleUpKeys, TopologyFile
from fabriclab.orchestrator.topology.shapes.entries import Shape, read_shape
from fabriclab.orchestrator.topology.shapes.shape import FabricShape

# A pod has a few switches in each of thousands of servers, so this is above the limit for one shape.
MAX_SCALE_UP_SWITCHES = MAX_XPUS
# The xPUs of a server, in a shape that does not say.
_USUAL_SERVER = 8
_KEYS_OF_SIZE = (
    ("scale_up", "planes"),
    ("scale_up", "parallel"),
    ("scale_up", "xpus"),
    ("shape", "xpus"),
    ("shape", "xpus_per_host"),
)


def planned_hardware(keys: TopologyFile, shape: FabricShape, document: Document) -> Hardware:
    hardware = _of_one_shape(keys, shape, document)
    if keys.scale_up:
        sizes = _domain_sizes(keys.scale_up, hardware.wiring, document)
        domains = _domains(keys.scale_up, sizes, document)
        hardware = _joined(hardware, domains, document)
    wiring = hardware.wiring
    stranded = Reach(wiring).stranded_pair()
    if stranded and not wiring.has_relays:
        wiring.has_relays = True
        stranded = Reach(wiring).stranded_pair()
    if stranded:
        one, other = stranded
        problem = f"xpu{one} has no path to xpu{other}"
        if keys.shape.given().get("spines") == 0:
            raise document.error(("shape", "spines"), f"{problem}; join the segments with 1 or more")
        remedy = f"cable nic{one} to a switch that nic{other} can reach"
        raise document.error(("shape", "cables"), f"{problem}; {remedy}")
    return hardware


def shape_of_a_domain(keys: ScaleUpKeys, xpus: int, section: Document) -> FabricShape:
    if keys.shape is None:
        entry = Shape(kind="single-tier", xpus=xpus, planes=keys.planes, parallel=keys.parallel)
        return read_shape(entry, section)
    for key in ("planes", "parallel"):
        if key in keys.given():
            raise section.error((key,), "is for a domain with no shape; move it under scale_up.shape")
    if keys.shape.xpus is not None:
        raise section.error(("shape", "xpus"), "the size of a domain is scale_up.xpus; move it there")
    if "spares" in keys.shape.given():
        raise section.error(("shape", "spares"), "a domain has none of its own; hold some with --spares")
    if keys.shape.kind is None:
        raise section.error(("shape", "kind"), "is missing; add it, as in kind: mesh")
    return read_shape(keys.shape.model_copy(update={"xpus": xpus}), section)


def _of_one_shape(keys: NetworkKeys, shape: FabricShape, document: Document) -> Hardware:
    wiring = shape.build_wiring(document)
    with document.at("links"):
        usual = amended(LinkSettings(rate=keys.links.rate, delay=0), keys.links.given())
    by_cable = shape.cable_settings(wiring, usual, document)
    return Hardware(
        wiring,
        links=[settings for cable, settings in enumerate(by_cable) for _ in channels_of(cable)],
        switches=dict.fromkeys(wiring.switches, SwitchSettings(**keys.switch.given())),
    )


def _domains(keys: ScaleUpKeys, sizes: list[int], document: Document) -> list[Hardware]:
    """Each domain as a fabric of its own. Those of one size are one object."""
    section = document.section("scale_up")
    if keys.qos.classes:
        raise section.error(("qos", "classes"), "both networks have the same; move them to qos.classes")
    if keys.transport.congestion.endswith(".py"):
        problem = "a user's controller runs on the scale-out network only; name a built-in one here"
        raise section.error(("transport", "congestion"), problem)
    by_size = {}
    switches = 0
    cables = 0
    for size, count in Counter(sizes).items():
        domain = _of_one_shape(keys, shape_of_a_domain(keys, size, section), section)
        switches += count * len(domain.switches)
        cables += count * domain.wiring.cables
        for what, total, limit in (
            ("switches", switches, MAX_SCALE_UP_SWITCHES),
            ("cables", cables, MAX_CABLES),
        ):
            if total > limit:
                problem = f"the scale-up domains have {total:,} {what} or more, and the limit is {limit:,}"
                remedy = "use fewer xPUs or planes, or larger domains"
                raise document.error(("scale_up",), f"{problem}; {remedy}", involving=_KEYS_OF_SIZE)
        if stranded := Reach(domain.wiring).stranded_pair():
            one, other = stranded
            problem = f"nic{one} of a domain has no path to nic{other}; cable both to one switch"
            raise section.error(("shape",), problem)
        by_size[size] = domain
    return [by_size[size] for size in sizes]


def _domain_sizes(keys: ScaleUpKeys, scale_out: Wiring, document: Document) -> list[int]:
    xpus = scale_out.xpus
    if isinstance(keys.xpus, list):
        if sum(keys.xpus) != xpus:
            problem = f"add up to {sum(keys.xpus):,} xPUs, and the fabric has {xpus:,}; make them agree"
            raise document.error(("scale_up", "xpus"), problem, involving=[("shape", "xpus")])
        return keys.xpus
    usual = scale_out.server_of.count(0) if scale_out.server_of else _USUAL_SERVER
    size = keys.xpus or usual
    return [min(size, xpus - first) for first in range(0, xpus, size)]


def _joined(scale_out: Hardware, domains: list[Hardware], document: Document) -> Hardware:
    """Both networks in one wiring. The cables of the scale-out network keep their numbers."""
    outer = scale_out.wiring
    domain_of = [number for number, each in enumerate(domains) for _ in range(each.wiring.xpus)]
    switch_count = sum(len(each.switches) for each in domains)
    wiring = Wiring(
        outer.xpus,
        [*(f"upsw{index}" for index in range(switch_count)), *outer.switch_names],
        spares=outer.spares,
        domains=domain_of,
        servers=outer.server_of or domain_of,
        scale_up_switches=switch_count,
    )
    wiring.inner_domain_of = [inner for each in domains for inner in each.wiring.domain_of]
    if len(wiring.addresses) < len(wiring.names):
        problem = "with scale_up, the names upnic0 and on, and upsw0 and on, are taken; choose others"
        raise document.error(("shape", "switches"), problem)
    joined = Hardware(wiring, links=[], switches={})
    _add(joined, scale_out, addresses=wiring.addresses_in(NetworkId.SCALE_OUT))
    nics = iter(wiring.nics_in(NetworkId.SCALE_UP))
    switches = iter(wiring.switches_in(NetworkId.SCALE_UP))
    for each in domains:
        addresses = [
            *itertools.islice(nics, each.wiring.xpus),
            *itertools.islice(switches, len(each.switches)),
        ]
        _add(joined, each, addresses)
    return joined


def _add(whole: Hardware, part: Hardware, addresses: list[int]) -> None:
    """`addresses` says where in the whole each of the part's NICs and switches is."""
    for cable in range(part.wiring.cables):
        first, second = part.wiring.ends(cable)
        whole.wiring.add_cable(addresses[first], addresses[second], part.wiring.roles.get(cable))
    whole.links.extend(part.links)
    whole.switches.update({addresses[switch]: settings for switch, settings in part.switches.items()})
