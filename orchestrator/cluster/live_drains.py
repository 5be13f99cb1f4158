"""Drains on a standing cluster: which are refused, and what `status` says of their parts."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from fabriclab.core.errors import ConfigError
from fabriclab.model.channels import channels_of
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.cluster.live_faults import LiveFault, LiveFaults
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.topology.faults.drained_parts import (
    DrainedPart,
    last_resorts,
    name_parts,
    parts_of,
    why_not_drain,
)
from fabriclab.orchestrator.topology.faults.fault import CableState


def require_possible(
    live: LiveFault, others: LiveFaults, wiring: Wiring, control_plane: ControlPlane | None
) -> None:
    """Refuses a drain that would cut the fabric apart, and an undrain of what is not drained.

    `control_plane` is that of the running job. A fault that waits for its time is checked again then.
    """
    fault = live.fault
    if not (fault.drains or fault.undrains):
        return
    is_manager_dead = others.is_manager_dead() or (control_plane and control_plane.manager_life.is_dead)
    if is_manager_dead and not live.waits_for_a_job:
        raise ConfigError(f"{fault.key}: the manager is dead, so no route can change; try restart=manager")
    parts = parts_of(wiring, fault.channels, fault.devices)
    drained = others.drained_parts()
    if fault.undrains:
        drained += control_plane.drains.parts if control_plane else []
        if not live.waits_for_a_job and set(parts).isdisjoint(drained):
            hint = f"name one of {name_parts(list(dict.fromkeys(drained)))}" if drained else "no part is"
            raise ConfigError(f"undrain: {name_parts(parts)} is not drained; {hint}")
        return
    # The drains must also hold together by themselves, since the failures may be mended first.
    problem = why_not_drain(wiring, parts, drained, partial(Reach, wiring))
    if not (problem or live.waits_for_a_job):
        problem = why_not_drain(wiring, parts, drained, partial(_reach_in_next_job, others, wiring))
        if control_plane:
            problem = problem or control_plane.drains.why_not(fault.channels, fault.devices)
    if problem:
        raise ConfigError(f"drain: {problem}; put those back first")


def channels_cut_in_next_job(live: LiveFaults, wiring: Wiring) -> set[int]:
    states = live.cable_states(with_built_in=True)
    cut = [cable for cable, state in states.items() if state in (CableState.DOWN, CableState.BLACK_HOLE)]
    dead = wiring.addresses_of(live.dead())
    cut += [cable for address in dead for cable in wiring.cables_at(address)]
    return {channel for cable in cut for channel in channels_of(cable)}


def _reach_in_next_job(live: LiveFaults, wiring: Wiring, without: Collection[int]) -> Reach:
    dead_nics = list(filter(wiring.is_nic, wiring.addresses_of(live.dead())))
    return Reach(wiring, channels_cut_in_next_job(live, wiring).union(without), dead_nics=dead_nics)


def drain_states(
    live: LiveFaults, wiring: Wiring, control_plane: ControlPlane | None
) -> dict[DrainedPart, CableState]:
    """A part is `drained` only while it is safe to touch. With no job, it is unless the next will need it."""
    if control_plane:
        parts = control_plane.drains.parts
        in_use: Collection[DrainedPart] = [part for part in parts if not control_plane.drains.is_empty(part)]
    else:
        parts = live.drained_parts()
        in_use = last_resorts(parts, partial(_reach_in_next_job, live, wiring))
    return {part: CableState.DRAINING if part in in_use else CableState.DRAINED for part in parts}
