"""Rules about switches that are alive but degraded, which mostly shows on several of their cables at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fabriclab.core.units import format_size
from fabriclab.model.channels import channels_of
from fabriclab.model.readings import PortReading
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

# One fault is taken to be this many times likelier than the same and one more.
_ODDS_AGAINST_ANOTHER_FAULT = 50
# Where this many errors were due, the chance of seeing none is 5%.
_ERRORS_DUE_ELSEWHERE = 3
_ADVICE = "drain it, then restart or replace it; its cables are unlikely to be at fault"


class LossySwitch(NamedTuple):
    finding: Finding
    # The cables whose errors it explains.
    cables: set[int]


def lossy(view: View, erring: set[int]) -> Iterator[LossySwitch]:
    """The switches that explain the errors on these cables, those that explain most first."""
    left = set(erring)
    in_use = view.cables_in_use()
    cables_of = {name: view.cables_at(name) & in_use for name in view.plan.switches}
    for name in sorted(cables_of, key=lambda each: -len(cables_of[each] & erring)):
        own = cables_of[name]
        bad = own & left
        if _lead_to_several(view, name, bad) and (len(bad) > len(own) / 2 or _have_one_rate(view, own, bad)):
            left -= bad
            yield LossySwitch(_lossy_switch(view, name, own, bad), bad)


def could_be_the_sender(view: View, port: PortReading) -> bool:
    """Whether a switch with this port's error rate on all its ports might well show errors only here."""
    name = view.sender(port.channel)
    if name not in view.plan.switches:
        return False
    elsewhere = sum(view.ports[channel].sent_bytes for channel in view.channels_from[name]) - port.sent_bytes
    return (port.lost + port.damaged) * elsewhere < _ERRORS_DUE_ELSEWHERE * port.sent_bytes


def _lead_to_several(view: View, switch: str, cables: Iterable[int]) -> bool:
    """Cables that all lead to one neighbour say as much against that neighbour."""
    return len({end for cable in cables for end in view.plan.cables[cable].ends} - {switch}) > 1


def _errors_on(view: View, cable: int) -> int:
    return sum(view.ports[channel].lost + view.ports[channel].damaged for channel in channels_of(cable))


def _bytes_on(view: View, cable: int) -> int:
    return sum(view.ports[channel].sent_bytes for channel in channels_of(cable))


def _have_one_rate(view: View, own: set[int], bad: set[int]) -> bool:
    """Whether one rate of errors on all the switch's cables fits better than a fault in each bad one.

    At a low rate, many cables of a bad switch lose nothing by chance. This compares the likelihoods of the
    two accounts, with errors as a Poisson process over each cable's bytes.
    """
    shared_rate = sum(_errors_on(view, cable) for cable in bad) / sum(_bytes_on(view, cable) for cable in own)
    log_ratio = sum(
        _errors_on(view, cable) * math.log(_errors_on(view, cable) / _bytes_on(view, cable) / shared_rate)
        for cable in bad
    )
    return log_ratio < (len(bad) - 1) * math.log(_ODDS_AGAINST_ANOTHER_FAULT)


def _lossy_switch(view: View, name: str, own: set[int], bad: set[int]) -> Finding:
    ports = [view.ports[channel] for cable in sorted(bad) for channel in channels_of(cable)]
    worst = max(ports, key=lambda port: port.lost + port.damaged)
    evidence = (
        f"{len(bad)} of its {len(own)} cables in use have errors; frames lost: "
        f"{sum(port.lost for port in ports):,}; with a bad FCS: {sum(port.damaged for port in ports):,}; "
        f"the worst is {view.direction(worst.channel)}, with {worst.lost + worst.damaged:,} "
        f"in {format_size(worst.sent_bytes)}"
    )
    if own != view.cables_in_use():
        return Finding(Cause.DEGRADED_SWITCH, name, evidence, _ADVICE)
    advice = "restart or replace it; all traffic crosses it, so also check the kind of optics, FEC and heat"
    return Finding(Cause.DEGRADED_SWITCH, name, evidence, advice)


def short_of_buffer(view: View) -> Iterator[Finding]:
    """Finds switches that drop or trim frames for which the planned buffer has room."""
    for name, planned in view.plan.switches.items():
        ports = [view.ports[channel] for channel in view.channels_from[name]]
        early = [port for port in ports if 0 < port.least_overflow < planned]
        if early:
            worst = min(early, key=lambda port: port.least_overflow)
            evidence = (
                f"its buffer overflowed at {format_size(worst.least_overflow)} on "
                f"{view.direction(worst.channel)}, where the plan has room for {format_size(planned)}; "
                f"frames dropped or trimmed: {sum(port.dropped + port.trimmed for port in early):,}"
            )
            advice = "check its buffer's settings and memory; drain it meanwhile"
            yield Finding(Cause.DEGRADED_SWITCH, name, evidence, advice)
