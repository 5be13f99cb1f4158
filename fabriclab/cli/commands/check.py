"""`fabriclab check`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from fabriclab.cli.render.streams import printable, row
from fabriclab.cli.render.topology import TopologyReport
from fabriclab.cli.shared.flags import topology_from
from fabriclab.cli.shared.long_work import saying_if_long
from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.core.wording import count
from fabriclab.model.settings import Fec, FlowControl, LinkSettings
from fabriclab.model.trees import trees_for
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.analysis.cabling import cables_of
from fabriclab.orchestrator.topology.loading.load import Topology

_SHOWN = 6


def check_topology(topology: str, changes: list[str], faults: list[str], as_json: bool) -> None:
    loaded = topology_from(topology, changes, faults)
    with saying_if_long(f"surveying {count(loaded.wiring.cables, 'cable')}"):
        survey = TopologyReport(loaded)
        if as_json:
            output = json.dumps(_summary(loaded) | survey.as_json(), allow_nan=False)
        else:
            output = printable("\n".join(_description(loaded, survey)))
    click.echo(output)


def _summary(topology: Topology) -> dict[str, Any]:
    wiring = topology.wiring
    return {
        "version": 1,
        "name": topology.name,
        "shape": topology.keys.shape.kind,
        "xpus": wiring.xpus,
        "switches": len(wiring.switches),
        "cables": wiring.cables,
        "devices": wiring.devices,
        "faults": len(topology.faults),
        "controller": topology.controller.path if topology.controller else None,
        "warnings": list(advice_on(topology)),
    }


def _description(topology: Topology, survey: TopologyReport) -> Iterator[str]:
    wiring = topology.wiring
    keys = topology.keys
    yield row("ok", f"{topology.name}: {keys.shape.kind}, profile {keys.profile}: {survey.headline()}")
    if topology.controller:
        yield row("controller", f"{topology.controller.path}: a user's code, which a run executes")
    cables = Counter((topology.links[2 * each], topology.links[2 * each + 1]) for each in cables_of(wiring))
    for (there, back), number in cables.most_common(_SHOWN):
        yield row("cables", f"{number} x {_link(there)}" + ("" if there == back else f"; back {_link(back)}"))
    label = "routers" if any(map(wiring.is_inner, wiring.roles)) else "switches"
    for switch, number in Counter(topology.switches.values()).most_common(_SHOWN):
        figures = f"{format_time(switch.latency)}, {format_size(switch.buffer)} per queue"
        yield row(label, f"{number} x {figures}, {count(switch.reduce_slots, 'reduce slot')}")
    trees = trees_for(topology.engines, range(wiring.xpus))
    roots = ", ".join(wiring.names[tree.root] for tree in trees[:_SHOWN])
    if len(trees) > _SHOWN:
        roots += " ..."
    tiers = "the leaves, then " if trees and trees[0].nearest_engine(0) != trees[0].root else ""
    yield row("reductions", f"in {tiers}{roots}" if trees else "on the hosts: no engine serves every xPU")
    yield from survey.lines()
    for fault in topology.faults[:_SHOWN]:
        yield row(
            "fault",
            f"{fault} at "
            + (format_time(fault.entry.at) if fault.entry.step is None else f"step {fault.entry.step}"),
        )
    yield row("processes", f"{wiring.devices:,}, unless packed with --workers")


def _link(link: LinkSettings) -> str:
    chances = {key: getattr(link, key) for key in ("loss", "corrupt", "duplicate", "reorder")}
    words = [format_rate(link.rate), format_time(link.flight)]
    if link.optics:
        words.append(link.optics)
    if link.fec != Fec.NONE:
        words.append(link.fec)
    if link.retry:
        words.append("retry")
    if link.flow_control != FlowControl.NONE:
        words.append(link.flow_control)
    if link.ber:
        words.append(f"ber {link.ber:g}")
    if link.jitter:
        words.append(f"jitter {format_time(link.jitter)}")
    return ", ".join([*words, *(f"{key} {chance * 100:g}%" for key, chance in chances.items() if chance)])
