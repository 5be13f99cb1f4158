"""The parts and the structure of a topology, as `check` gives them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from fabriclab.api.render.table import figure
from fabriclab.api.render.text import row
from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.core.wording import count
from fabriclab.model.addresses import NetworkId
from fabriclab.model.settings import Fec, FlowControl, LinkSettings, SwitchSettings
from fabriclab.model.trees import trees_for
from fabriclab.orchestrator.topology.analysis.bill_of_materials import CableGroup, DeviceGroup, bill_of
from fabriclab.orchestrator.topology.analysis.bisection import bisection_of
from fabriclab.orchestrator.topology.analysis.cabling import cables_of, domains_of
from fabriclab.orchestrator.topology.analysis.diameter import diameter_of
from fabriclab.orchestrator.topology.analysis.networks import NetworkSummary, summaries_of
from fabriclab.orchestrator.topology.analysis.weak_points import Part, WeakPoint, weak_points_of
from fabriclab.orchestrator.topology.loading.load import Topology

_SHOWN = 8
_SETTINGS_SHOWN = 6
_NAMED = 4


class TopologyReport:
    def __init__(self, topology: Topology) -> None:
        self._wiring = topology.wiring
        self.bill = bill_of(topology)
        self.bisection = bisection_of(topology)
        self.diameter = diameter_of(topology.wiring)
        self.networks = summaries_of(topology)
        self.weak_points = list(weak_points_of(topology.wiring))

    def headline(self) -> str:
        bill = self.bill
        routers = sum(each.count for each in bill.routers)
        switches = sum(each.count for each in bill.switches)
        cables = sum(each.count for each in bill.cables)
        between = count(routers, "router") if routers else count(switches, "switch", "switches")
        if routers and switches:
            between += f", {count(switches, 'switch', 'switches')}"
        return f"{count(self._wiring.xpus, 'xPU')}, {between}, {count(cables, 'cable')}"

    def lines(self) -> Iterator[str]:
        sections = {
            "parts": self._parts(),
            "total": self._total(),
            "bisection": self._halves(),
            "longest": self._path(),
            "relays": self._relays(),
            "failure": self._failures(),
        }
        for label, lines in sections.items():
            yield from (row("" if number else label, line) for number, line in enumerate(lines))

    def _parts(self) -> Iterator[str]:
        bill = self.bill
        kinds = [
            [_devices(each, "NIC") for each in bill.nics],
            [_devices(each, "on-chip router") for each in bill.routers],
            [_devices(each, "switch", "switches") for each in bill.switches],
            [_cables(each) for each in bill.cables],
        ]
        for lines in kinds:
            yield from _some(lines)

    def _total(self) -> Iterator[str]:
        total = self.bill.total
        if unpriced := self.bill.unpriced_cables:
            keys = {"scale-out": "links.optics", "scale-up": "scale_up.links.optics"}
            lacking = [keys[each.name] for each in self.networks if each.cost is None] or ["links.optics"]
            remedy = f"set {' and '.join(lacking)}"
            yield f"unknown: no price for {count(unpriced, 'cable')} without optics; {remedy}"
        else:
            yield (
                f"{figure(total.watts)} W, the cost of {figure(total.cost)} 800G FRO links, "
                f"{figure(total.failures_per_year)} link failures a year"
            )

    def _halves(self) -> Iterator[str]:
        if cut := self.bisection:
            each = format_rate(cut.rate / len(cut.half))
            tried = "all halves" if cut.tried_every_half else "the halves tried"
            yield f"{format_rate(cut.rate)} each way, {each} per xPU: the least of {tried}"

    def _path(self) -> Iterator[str]:
        if longest := self.diameter.longest:
            yield "{}, as from xpu{} to xpu{}".format(count(longest.cables, "cable"), *longest.between)

    def _relays(self) -> Iterator[str]:
        if pair := self.diameter.relayed:
            yield "no network joins some pairs, such as xpu{} and xpu{}, so their neighbours relay".format(
                *pair
            )

    def _failures(self) -> Iterator[str]:
        alike: dict[tuple[str, str], list[WeakPoint]] = {}
        for each in self.weak_points:
            alike.setdefault((each.kind, re.sub(r"\d+", "*", each.name)), []).append(each)
        if not alike:
            yield "no single point of failure: no one switch or cable parts two xPUs"
            return
        yield count(len(self.weak_points), "single point") + " of failure"
        yield from _some([_weak_points(group) for group in alike.values()])


def description_lines(topology: Topology, report: TopologyReport) -> Iterator[str]:
    wiring = topology.wiring
    keys = topology.keys
    yield row("ok", f"{topology.name}: {keys.shape.kind}, profile {keys.profile}: {report.headline()}")
    if topology.controller:
        yield row("controller", f"{topology.controller.path}: a user's code, which a run executes")
    for network in wiring.network_ids:
        if report.networks:
            yield from _heading(network, report.networks[network])
        yield from _network_lines(topology, network)
    yield from report.lines()
    for fault in topology.faults[:_SETTINGS_SHOWN]:
        yield row(
            "fault",
            f"{fault} at "
            + (format_time(fault.entry.at) if fault.entry.step is None else f"step {fault.entry.step}"),
        )
    yield row("processes", f"{wiring.devices:,}, unless packed with --workers")


def _buffer(switch: SwitchSettings) -> str:
    if switch.shared_buffer:
        return f"{format_size(switch.shared_buffer)} shared, alpha {switch.alpha:g}"
    return f"{format_size(switch.buffer)} per queue"


def _heading(network: NetworkId, summary: NetworkSummary) -> Iterator[str]:
    is_scale_up = network is NetworkId.SCALE_UP
    shape = f"{count(summary.domains, 'domain')}, each {summary.shape}" if is_scale_up else summary.shape
    parts = f"{count(summary.switches, 'switch', 'switches')}, {count(summary.cables, 'cable')}"
    yield row(summary.name, f"{shape}, profile {summary.profile}: {parts}")
    figures = []
    if summary.cost is not None:
        figures.append(f"{figure(summary.watts)} W, cost {figure(summary.cost)}")
    if summary.bisection_Gbps is not None:
        where = "in a domain" if is_scale_up else "by itself"
        figures.append(f"bisection {format_rate(summary.bisection_Gbps * 1e9)} {where}")
    if figures:
        yield row("", "; ".join(figures))


def _network_lines(topology: Topology, network: NetworkId) -> Iterator[str]:
    wiring = topology.wiring
    cables = Counter(map(topology.links_of, cables_of(wiring, network)))
    for (there, back), number in cables.most_common(_SETTINGS_SHOWN):
        yield row("cables", f"{number} x {_link(there)}" + ("" if there == back else f"; back {_link(back)}"))
    has_routers = any(
        wiring.is_inner(each) and wiring.network_of_cable(each) is network for each in wiring.roles
    )
    label = "routers" if has_routers else "switches"
    for switch, number in Counter(topology.switches_in(network)).most_common(_SETTINGS_SHOWN):
        figures = f"{format_time(switch.latency)}, {_buffer(switch)}"
        yield row(label, f"{number} x {figures}, {count(switch.reduce_slots, 'reduce slot')}")
    if network is NetworkId.SCALE_UP:
        yield row("reductions", _reductions(topology, network, domains_of(wiring)[0], " of the first domain"))
    else:
        yield row("reductions", _reductions(topology, network, range(wiring.xpus)))


def _reductions(topology: Topology, network: NetworkId, xpus: Sequence[int], whose: str = "") -> str:
    wiring = topology.wiring
    nics = [wiring.nic_of(xpu, network) for xpu in xpus]
    trees = trees_for(topology.engines, nics)
    if not trees:
        return f"on the hosts: no engine serves every xPU{whose}"
    roots = ", ".join(wiring.names[tree.root] for tree in trees[:_SETTINGS_SHOWN])
    if len(trees) > _SETTINGS_SHOWN:
        roots += " ..."
    tiers = "the leaves, then " if trees[0].nearest_engine(nics[0]) != trees[0].root else ""
    return f"in {tiers}{roots}{whose}"


def _link(link: LinkSettings) -> str:
    chances = {key: getattr(link, key) for key in ("loss", "corrupt", "duplicate", "reorder")}
    words = [format_rate(link.rate), format_time(link.flight)]
    if link.optics:
        words.append(link.optics)
    if link.fec != Fec.NONE:
        words.append(link.fec)
    if link.mtu:
        words.append(f"MTU {link.mtu}")
    if link.retry:
        words.append("retry")
    if link.flow_control != FlowControl.NONE:
        words.append(link.flow_control)
    if link.ber:
        words.append(f"ber {link.ber:g}")
    if link.jitter:
        words.append(f"jitter {format_time(link.jitter)}")
    return ", ".join([*words, *(f"{key} {chance * 100:g}%" for key, chance in chances.items() if chance)])


def _some(lines: list[str]) -> Iterator[str]:
    yield from lines[:_SHOWN]
    if len(lines) > _SHOWN:
        yield f"{count(len(lines) - _SHOWN, 'more kind')}; --json has them all"


def _devices(each: DeviceGroup, *nouns: str) -> str:
    ports = f"{count(each.ports, 'port')}, {format_rate(each.Gbps * 1e9)}"
    if each.ports > 1:
        ports += " in all"
    return f"{count(each.count, *nouns)} of {ports}: {figure(each.watts)} W, cost {figure(each.cost)}"


def _cables(each: CableGroup) -> str:
    rate = format_rate(each.Gbps * 1e9)
    if not each.optics:
        return f"{count(each.count, 'cable')} of {rate} without optics: no price"
    return (
        f"{count(each.count, f'{each.optics} cable')} of {rate}: {figure(each.watts)} W, "
        f"cost {figure(each.cost)}, {figure(each.failures_per_year)} failures a year"
    )


def _weak_points(group: list[WeakPoint]) -> str:
    first = group[0]
    names = [each.name for each in group]
    shown = names if len(names) <= _NAMED else [*names[:2], "...", names[-1]]
    what = count(len(group), first.kind, "switches" if first.kind == Part.SWITCH else "")
    return "{}: {} (losing {} parts xpu{} from xpu{})".format(
        what, ", ".join(shown), first.name, *first.parts
    )
