"""The parts and the structure of a topology, as `check` gives them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fabriclab.cli.render.streams import row
from fabriclab.cli.render.table import figure
from fabriclab.core.units import format_rate
from fabriclab.core.wording import count
from fabriclab.orchestrator.topology.analysis.bill_of_materials import CableGroup, DeviceGroup, bill_of
from fabriclab.orchestrator.topology.analysis.bisection import bisection_of
from fabriclab.orchestrator.topology.analysis.diameter import longest_path_of
from fabriclab.orchestrator.topology.analysis.weak_points import Part, WeakPoint, weak_points_of
from fabriclab.orchestrator.topology.loading.load import Topology

_SHOWN = 8
_NAMED = 4


class TopologyReport:
    def __init__(self, topology: Topology) -> None:
        self._wiring = topology.wiring
        self._bill = bill_of(topology)
        self._bisection = bisection_of(topology)
        self._longest = longest_path_of(topology.wiring)
        self._weak_points = list(weak_points_of(topology.wiring))

    def as_json(self) -> dict[str, Any]:
        bill = self._bill
        cut = self._bisection
        longest = self._longest
        return {
            "optics": bill.optics and asdict(bill.optics),
            "parts": asdict(bill),
            **asdict(bill.total),
            "unpriced_cables": bill.unpriced_cables,
            "bisection": cut
            and {"Gbps": cut.rate / 1e9, "half": cut.half, "tried_every_half": cut.tried_every_half},
            "longest_path": longest and asdict(longest),
            "single_points_of_failure": [vars(each) for each in self._weak_points],
        }

    def headline(self) -> str:
        bill = self._bill
        routers, switches, cables = (
            sum(each.count for each in kind) for kind in (bill.routers, bill.switches, bill.cables)
        )
        between = count(routers, "router") if routers else count(switches, "switch", "switches")
        return f"{count(self._wiring.xpus, 'xPU')}, {between}, {count(cables, 'cable')}"

    def lines(self) -> Iterator[str]:
        sections = {
            "parts": self._parts(),
            "total": self._total(),
            "bisection": self._halves(),
            "longest": self._path(),
            "failure": self._failures(),
        }
        for label, lines in sections.items():
            yield from (row("" if number else label, line) for number, line in enumerate(lines))

    def _parts(self) -> Iterator[str]:
        bill = self._bill
        kinds = [
            [_devices(each, "NIC") for each in bill.nics],
            [_devices(each, "on-chip router") for each in bill.routers],
            [_devices(each, "switch", "switches") for each in bill.switches],
            [_cables(each) for each in bill.cables],
        ]
        for lines in kinds:
            yield from _some(lines)

    def _total(self) -> Iterator[str]:
        total = self._bill.total
        if unpriced := self._bill.unpriced_cables:
            yield f"unknown: no price for {count(unpriced, 'cable')} without optics; set links.optics"
        else:
            yield (
                f"{figure(total.watts)} W, the cost of {figure(total.cost)} 800G FRO links, "
                f"{figure(total.failures_per_year)} link failures a year"
            )

    def _halves(self) -> Iterator[str]:
        if cut := self._bisection:
            each = format_rate(cut.rate / len(cut.half))
            tried = "all halves" if cut.tried_every_half else "the halves tried"
            yield f"{format_rate(cut.rate)} each way, {each} per xPU: the least of {tried}"

    def _path(self) -> Iterator[str]:
        if longest := self._longest:
            yield "{}, as from xpu{} to xpu{}".format(count(longest.cables, "cable"), *longest.between)

    def _failures(self) -> Iterator[str]:
        alike: dict[tuple[str, str], list[WeakPoint]] = {}
        for each in self._weak_points:
            alike.setdefault((each.kind, re.sub(r"\d+", "*", each.name)), []).append(each)
        if not alike:
            yield "no single point of failure: no one switch or cable parts two xPUs"
            return
        yield count(len(self._weak_points), "single point") + " of failure"
        yield from _some([_weak_points(group) for group in alike.values()])


def _some(lines: list[str]) -> Iterator[str]:
    yield from lines[:_SHOWN]
    if len(lines) > _SHOWN:
        yield f"{count(len(lines) - _SHOWN, 'more kind')}; --json has them all"


def _devices(each: DeviceGroup, *nouns: str) -> str:
    ports = f"{count(each.ports, 'port')}, {format_rate(each.Gbps * 1e9)}" + " in all" * (each.ports > 1)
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
