"""`fabriclab.check`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from fabriclab.api.inputs import (
    read_topology,
)
from fabriclab.api.keywords import (
    TopologyKeywords,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.topology import TopologyReport, description_lines
from fabriclab.api.result import CommandResult
from fabriclab.core.wording import count
from fabriclab.orchestrator.results.json_fields import fields_as_json
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.analysis.bill_of_materials import Bill, Totals
from fabriclab.orchestrator.topology.analysis.diameter import LongestPath
from fabriclab.orchestrator.topology.analysis.networks import NetworkSummary
from fabriclab.orchestrator.topology.analysis.weak_points import WeakPoint
from fabriclab.orchestrator.topology.loading.load import Source


@dataclass(frozen=True)
class BisectionBandwidth:
    Gbps: float
    # The xPUs on one side of the narrowest cut.
    half: list[int]
    tried_every_half: bool


@dataclass(kw_only=True, repr=False)
class CheckResult(CommandResult):
    name: str
    shape: str
    xpus: int
    switches: int
    cables: int
    devices: int
    faults: int
    controller: str | None
    warnings: list[str]
    optics: Totals | None
    parts: Bill
    watts: float | None
    cost: float | None
    failures_per_year: float | None
    unpriced_cables: int
    bisection: BisectionBandwidth | None
    longest_path: LongestPath | None
    single_points_of_failure: list[WeakPoint]
    # Two xPUs that no network joins, so that neighbours relay their data.
    relayed_pair: tuple[int, int] | None
    networks: list[NetworkSummary]

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        """Its main table is the bill of materials, with a row for each group of like parts."""
        if table not in (None, "parts"):
            return super().records(table)
        parts = fields_as_json(self.parts)
        return [{"part": kind, **group} for kind, groups in parts.items() for group in groups]


@takes(TopologyKeywords)
def check(
    topology: Source, *, listener: Listener = PYTHON, **options: Unpack[TopologyKeywords]
) -> CheckResult:
    """Validates a topology and gives its parts and weak points, launching nothing."""
    fabric = read_topology(topology, options, listener)
    wiring = fabric.wiring
    with listener.long_work(f"surveying {count(wiring.cables, 'cable')}"):
        report = TopologyReport(fabric)
        bill = report.bill
        cut = report.bisection
        return CheckResult(
            name=fabric.name,
            shape=fabric.keys.shape.kind,
            xpus=wiring.xpus,
            switches=len(wiring.switches),
            cables=wiring.cables,
            devices=wiring.devices,
            faults=len(fabric.faults),
            controller=fabric.controller.path if fabric.controller else None,
            warnings=list(advice_on(fabric)),
            optics=bill.optics,
            parts=bill,
            watts=bill.total.watts,
            cost=bill.total.cost,
            failures_per_year=bill.total.failures_per_year,
            unpriced_cables=bill.unpriced_cables,
            bisection=BisectionBandwidth(cut.rate / 1e9, list(cut.half), cut.tried_every_half)
            if cut
            else None,
            longest_path=report.diameter.longest,
            single_points_of_failure=report.weak_points,
            relayed_pair=report.diameter.relayed,
            networks=report.networks,
            _lines=partial(description_lines, fabric, report),
        )
