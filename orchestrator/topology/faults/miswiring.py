"""Where the cables really lead, once `miswire` has swapped some."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError
from fabriclab.model.discovery import End
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.topology.faults.entries import Fault, kind_of
from fabriclab.orchestrator.topology.keys.patterns import match_channels
from fabriclab.orchestrator.topology.keys.schema import FaultEntry


def miswire(entry: FaultEntry, plan: Wiring, ends: list[End], document: Document, path: KeyPath) -> Fault:
    """Swaps two of `ends`, which are by channel. The cables are named as in the plan."""
    kind_of(entry, document, path)
    for key in ("at", "step", "after"):
        if getattr(entry, key):
            problem = "cables are swapped before the job; leave it out, or use down to pull one during a job"
            raise document.error((*path, key), problem)
    with document.at(*path, "miswire"):
        cables = sorted({channel >> 1 for channel in match_channels(plan, entry.miswire)})
        _require_two(plan, cables)
        one, other = (plan.near_channel(cable) ^ 1 for cable in cables)
        ends[one], ends[other] = ends[other], ends[one]
        for channel in (one, other):
            if (address := ends[channel].address) == ends[channel ^ 1].address:
                raise ConfigError(f"would cable {plan.names[address]} to itself; name other cables")
    return Fault("miswire", entry.miswire, [], [], entry, {})


def require_whole(laid: Wiring, document: Document, path: KeyPath) -> None:
    if stranded := Reach(laid).stranded_pair():
        problem = "leaves xpu{} no path to xpu{}, so no job could run; name other cables"
        raise document.error((*path, "miswire"), problem.format(*stranded))


def _require_two(plan: Wiring, cables: list[int]) -> None:
    for cable in cables if len(cables) <= 2 else ():
        if plan.roles.get(cable) == "inner":
            raise ConfigError(f"{plan.cable_name(cable)} is inside a chip; name cables between routers")
    if len(cables) == 2:
        return
    problem = f"swaps the far ends of two cables, and this names {len(cables):,}"
    real = [cable for cable in range(plan.cables) if plan.roles.get(cable) != "inner"]
    if len(real) < 2:
        raise ConfigError(f"{problem}; the fabric has no two, so leave it out")
    first = cables[0] if cables[0] in real else real[0]
    # One that shares no device with it makes the plainest example.
    second = min(
        (cable for cable in real if cable != first),
        key=lambda cable: len(set(plan.ends(cable)) & set(plan.ends(first))),
    )
    names = (plan.channel_name(2 * cable, exactly=True).replace("->", "-") for cable in (first, second))
    raise ConfigError(f"{problem}; write it like [{', '.join(names)}]")
