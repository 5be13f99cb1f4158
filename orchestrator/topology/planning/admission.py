"""Whether the manager lets a job have these xPUs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from fabriclab.core.errors import ConfigError
from fabriclab.model.channels import cable_of
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.topology.loading.load import Topology

_REASONS_SHOWN = 3
_REMEDY = "mend that, or run on other xPUs"


def require_admitted(topology: Topology, xpus: Iterable[int], barred: Collection[int] = ()) -> None:
    """Refuses xPUs that are quarantined, or that cannot reach each other unless `barred` xPUs relay."""
    wiring = topology.wiring
    survey = topology.survey
    wanted = sorted(xpus)
    needs_other_relays = wiring.has_relays and bool(barred)
    if not (survey.shut or needs_other_relays):
        return
    for xpu in wanted:
        if all(nic in survey.quarantined for nic in wiring.nics_of(xpu)):
            raise ConfigError(f"xpu{xpu} is not admitted: {survey.quarantined[xpu]}; {_REMEDY}")

    reach = Reach(wiring, survey.shut_channels)
    if not (needs_other_relays or reach.stranded_pair()):
        return
    for pair in itertools.combinations(wanted, 2):
        if reach.joins(*pair, barred):
            continue
        if reach.joins(*pair):
            problem = f"xpu{pair[0]} reaches xpu{pair[1]} only through the xPUs of other jobs"
            raise ConfigError(f"{problem}; give the job the same rails in each server")
        # The one that has less of the fabric left is the one that is cut off.
        regions = {xpu: _region(topology, xpu) for xpu in pair}
        lost, other = sorted(pair, key=lambda xpu: len(regions[xpu]))
        why = _why_cut_off(topology, regions[lost])
        raise ConfigError(f"xpu{lost} is cut off from xpu{other}: {why}; {_REMEDY}")


def _region(topology: Topology, xpu: int) -> list[int]:
    """The addresses of this xPU's NIC and of the switches that it can reach, nearest first."""
    wiring = topology.wiring
    region = [xpu]
    seen = {xpu}
    for address in region:
        for channel in wiring.channels_from(address):
            far = wiring.receiver(channel)
            if wiring.is_switch(far) and far not in seen and cable_of(channel) not in topology.survey.shut:
                seen.add(far)
                region.append(far)
    return region


def _why_cut_off(topology: Topology, region: list[int]) -> str:
    """The reasons for which the cables that lead out of a region are shut."""
    wiring = topology.wiring
    shut = topology.survey.shut
    found = set()
    for address in region:
        for channel in wiring.channels_from(address):
            # A cable from a switch to another NIC is on no path but that NIC's own.
            leads_onward = wiring.is_nic(address) or wiring.is_switch(wiring.receiver(channel))
            if leads_onward and cable_of(channel) in shut:
                found.add(shut[cable_of(channel)])
    reasons = sorted(found or set(shut.values()))
    shown = reasons[:_REASONS_SHOWN]
    if len(reasons) > len(shown):
        shown.append(f"{len(reasons) - len(shown):,} more")
    return ", and ".join(shown)
