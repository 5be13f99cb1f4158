"""Refuses faults that could stall a host link for good.

A stalled host link loses nothing and nobody gives up on it, so the job would only wait.
"""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.core.errors import ConfigError
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault


def require_stall_to_end(fault: Fault, others: Sequence[Fault], wiring: Wiring) -> None:
    """`others` are the faults whose times count from the same start."""
    if not _stalls_without_until(fault):
        return
    entry = fault.entry
    if entry.every and not entry.times:
        rivals = [each for each in others if _stalls_without_until(each) and each is not fault]
        endless = [each for each in rivals if each.entry.every and not each.entry.times]
        if shared := set(fault.host_channels) & {one for each in endless for one in each.host_channels}:
            name = wiring.host_link_name(wiring.nic_at(min(shared)))
            raise ConfigError(f"two endless flaps could stall {name} for good; give one 'times' or 'until'")
    ends_by_itself = entry.mttr if entry.mtbf else entry.duration
    if ends_by_itself:
        return
    mended = {one for each in others if _is_later_repair(each, fault) for one in each.host_channels}
    if left := set(fault.host_channels) - mended:
        nic = wiring.nic_at(min(left))
        remedy = "give it 'mttr'" if entry.mtbf else "use flap with a duration"
        raise ConfigError(
            f"{wiring.host_link_name(nic)} is a host link, which only stalls, and so must come back; "
            f"{remedy}, or lose the NIC for good with kill={wiring.names[nic]}"
        )


def _stalls_without_until(fault: Fault) -> bool:
    return bool(fault.host_channels) and fault.effect is Effect.OUTAGE and fault.entry.until is None


def _is_later_repair(repair: Fault, fault: Fault) -> bool:
    """A later step does not count, since the stall may keep it from coming."""
    if not (repair.is_repair and fault.is_ended_by_up) or (repair.entry.step or 0) != (fault.entry.step or 0):
        return False
    return repair.entry.at + repair.entry.after > fault.entry.at + fault.entry.after
