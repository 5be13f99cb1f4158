"""Resolves the patterns of a topology's faults, on the cables as they really lie.

Faults that change the cabling come first, and name cables as they were planned. All the others then name
cables by where they really lead.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from fabriclab.core.units import NEVER
from fabriclab.model.discovery import End
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.drained_parts import DrainedPart, parts_of, why_not_drain
from fabriclab.orchestrator.topology.faults.entries import changes_cabling, kind_of
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.faults.keys import WrittenFault
from fabriclab.orchestrator.topology.faults.stalls import require_stall_to_end
from fabriclab.orchestrator.topology.hardware import Hardware


class ResolvedFaults(NamedTuple):
    # In the order in which they were written.
    faults: list[Fault]
    # The wiring as it really is, which the manager has yet to discover.
    laid: Wiring
    # By channel, the port that really sends on it. None if no fault changes the cabling.
    ports: list[End] | None


def resolve_faults(written: list[WrittenFault], planned: Hardware) -> ResolvedFaults:
    recabling = [number for number, each in enumerate(written) if changes_cabling(each.entry.given())]
    faults: dict[int, Fault] = {}
    laid = planned.wiring
    ports = None
    if recabling:
        ports = planned.wiring.sending_ports()
        for number in recabling:
            faults[number] = _recable(written[number], planned, ports)
        laid = planned.wiring.recabled({channel: port.address for channel, port in enumerate(ports)})
        _require_connected(laid, blamed=written[recabling[-1]])
    for number, each in enumerate(written):
        if number not in faults:
            faults[number] = kind_of(each).read(each, laid, planned.switches)
    on_host_links = {number: fault for number, fault in faults.items() if fault.host_channels}
    for number, fault in on_host_links.items():
        with written[number].at(fault.key):
            require_stall_to_end(fault, list(on_host_links.values()), laid)
    _require_drains_to_leave_a_way(faults, written, laid)
    return ResolvedFaults([faults[number] for number in sorted(faults)], laid, ports)


def _recable(written: WrittenFault, planned: Hardware, ports: list[End]) -> Fault:
    fault = kind_of(written).read(written, planned.wiring, planned.switches)
    with written.at(fault.key):
        fault.recable(planned.wiring, ports)
    return fault


def _require_connected(laid: Wiring, blamed: WrittenFault) -> None:
    if stranded := Reach(laid).stranded_pair():
        first, second = stranded
        problem = f"leaves xpu{first} no path to xpu{second}, so no job could run; name other cables"
        raise blamed.error(kind_of(blamed).key, problem=problem)


def _require_drains_to_leave_a_way(
    faults: dict[int, Fault], written: list[WrittenFault], laid: Wiring
) -> None:
    """Refuses drains that are sure to overlap and cut the fabric. Other cases show as the job runs."""
    if any(fault.undrains for fault in faults.values()):
        return
    timed = [number for number, fault in faults.items() if fault.drains and fault.entry.step is None]
    timed.sort(key=lambda number: (not faults[number].entry.standing, faults[number].entry.at))
    # Each part with the time at which its drain ends.
    drained: list[tuple[DrainedPart, int]] = []
    for number in timed:
        entry = faults[number].entry
        parts = parts_of(laid, faults[number].channels, faults[number].devices)
        drained = [(part, end) for part, end in drained if end > entry.at]
        others = [part for part, _ in drained]
        if others and (problem := why_not_drain(laid, parts, others, partial(Reach, laid))):
            raise written[number].error("drain", problem=f"{problem}; drain them one after the other")
        end = min(entry.at + (entry.duration or NEVER), entry.until or NEVER)
        drained += [(part, end) for part in parts]
