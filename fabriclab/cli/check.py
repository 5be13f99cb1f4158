"""`fabriclab check`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator

import click

from fabriclab.cli.flags import topology_from
from fabriclab.cli.streams import printable, row
from fabriclab.cli.survey import Survey
from fabriclab.core.settings import LinkSettings
from fabriclab.core.trees import trees_for
from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.orchestrator.run.descriptions import count
from fabriclab.orchestrator.survey.cabling import cables_of
from fabriclab.orchestrator.topology.advice import advice_on
from fabriclab.orchestrator.topology.load import Topology

_SHOWN = 6


def check_topology(topology: str, changes: list[str], faults: list[str], as_json: bool) -> None:
    loaded = topology_from(topology, changes, faults)
    survey = Survey(loaded)
    if not as_json:
        click.echo(printable("\n".join(_description(loaded, survey))))
        return
    wiring = loaded.wiring
    counts = {"xpus": wiring.xpus, "switches": len(wiring.switches), "cables": wiring.cables}
    document = {"version": 1, "name": loaded.name, "shape": loaded.keys.shape.kind, **counts}
    document |= {"devices": wiring.devices, "faults": len(loaded.faults), "warnings": list(advice_on(loaded))}
    click.echo(json.dumps(document | survey.as_json(), allow_nan=False))


def _description(topology: Topology, survey: Survey) -> Iterator[str]:
    wiring, keys = topology.wiring, topology.keys
    yield row("ok", f"{topology.name}: {keys.shape.kind}, profile {keys.profile}: {survey.headline()}")
    cables = Counter((topology.links[2 * each], topology.links[2 * each + 1]) for each in cables_of(wiring))
    for (there, back), number in cables.most_common(_SHOWN):
        yield row("cables", f"{number} x {_link(there)}" + ("" if there == back else f"; back {_link(back)}"))
    label = "routers" if "inner" in wiring.roles.values() else "switches"
    for switch, number in Counter(topology.switches.values()).most_common(_SHOWN):
        figures = f"{format_time(switch.latency)}, {format_size(switch.buffer)} per queue"
        yield row(label, f"{number} x {figures}, {count(switch.reduce_slots, 'reduce slot')}")
    trees = trees_for(topology.engines, range(wiring.xpus))
    roots = ", ".join(wiring.names[tree.root] for tree in trees[:_SHOWN]) + " ..." * (len(trees) > _SHOWN)
    tiers = "the leaves, then " * bool(trees and trees[0].nearest_engine(0) != trees[0].root)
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
    words += (
        [f"{link.optics}"] * bool(link.optics) + [link.fec] * (link.fec != "none") + ["retry"] * link.retry
    )
    words += [link.flow_control] * (link.flow_control != "none") + [f"ber {link.ber:g}"] * bool(link.ber)
    words += [f"jitter {format_time(link.jitter)}"] * bool(link.jitter)
    return ", ".join([*words, *(f"{key} {chance * 100:g}%" for key, chance in chances.items() if chance)])
