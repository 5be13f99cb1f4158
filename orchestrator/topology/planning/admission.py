"""Whether the manager lets a job have these xPUs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from fabriclab.core.errors import ConfigError
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.topology.loading.load import Topology

_REASONS_SHOWN = 3
_MEND = "mend that, or run on other xPUs"


def require_admitted(topology: Topology, xpus: Iterable[int]) -> None:
    """Refuses xPUs that are quarantined, or that bring-up has left with no path to each other."""
    survey = topology.survey
    wanted = sorted(xpus)
    if not survey.shut:
        return
    for xpu in wanted:
        if xpu in survey.quarantined:
            raise ConfigError(f"xpu{xpu} is not admitted: {survey.quarantined[xpu]}; {_MEND}")
    reach = Reach(topology.wiring, survey.shut_channels)
    for pair in itertools.combinations(wanted, 2) if reach.stranded_pair() else ():
        if not reach.joins(*pair):
            # The fault lies with the one that has less of the fabric left.
            regions = {xpu: _region(topology, xpu) for xpu in pair}
            lost, other = sorted(pair, key=lambda xpu: len(regions[xpu]))
            raise ConfigError(
                f"xpu{lost} is cut off from xpu{other}: {_why(topology, regions[lost])}; {_MEND}"
            )


def _region(topology: Topology, xpu: int) -> list[int]:
    """Its NIC and the switches that it can reach, nearest first."""
    wiring = topology.wiring
    region = [xpu]
    seen = {xpu}
    for address in region:
        for channel in wiring.channels_from(address):
            far = wiring.receiver(channel)
            if far >= wiring.xpus and far not in seen and channel >> 1 not in topology.survey.shut:
                seen.add(far)
                region.append(far)
    return region


def _why(topology: Topology, region: list[int]) -> str:
    wiring = topology.wiring
    shut = topology.survey.shut
    channels = (channel for address in region for channel in wiring.channels_from(address))
    # Another NIC's cable is on no path but that NIC's own.
    cables = (c >> 1 for c in channels if wiring.receiver(c) >= wiring.xpus or wiring.sender(c) < wiring.xpus)
    reasons = list(dict.fromkeys(shut[cable] for cable in cables if cable in shut) or set(shut.values()))
    reasons.sort()
    more = len(reasons) - _REASONS_SHOWN
    return ", and ".join(reasons[:_REASONS_SHOWN] + [f"{more:,} more"] * (more > 0))
