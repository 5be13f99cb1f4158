"""Rules about settings that do not suit the fabric or its traffic, while no part is broken."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fabriclab.core.units import SECOND, format_rate, format_size, format_time
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.readings import NO_XPU, PeerReading, Starvation
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

# A window is too small if it holds less than this share of its path's bandwidth-delay product, and data has
# waited on it for this share of the run.
_SMALL_WINDOW = 0.75
_WINDOW_WAIT_SHARE = 0.1
# A larger window gains nothing where a NIC's cables are busy for this share of the time already.
_BUSY_SHARE = 0.7
# A class has starved once it has been kept from a port for this many RTTs in a row. The fewer RTTs are enough
# if they are also this share of the run.
_STARVED_RTTS = 100
_FEWER_STARVED_RTTS = 10
_STARVED_SHARE = 0.5


def _in_whole_kib(size: float) -> str:
    """As a topology would have it, and rounded up."""
    return f"{math.ceil(size / 2**10)}KiB"


def short_headroom(view: View) -> Iterator[Finding]:
    """Finds ports that dropped frames of a lossless class after they had sent a pause."""
    for port in sorted(view.ports, key=lambda each: -each.overruns):
        if not port.overruns:
            break
        far = view.far_port(port.channel)
        flight = port.most_delay + far.most_delay
        planned_flight = sum(view.cable(port.channel).delays)
        needed = port.headroom_needed + max(0, flight - planned_flight) * far.rate // (8 * SECOND)
        evidence = (
            f"{view.sender(port.channel)} paused {view.direction(far.channel)}, and its PFC headroom of "
            f"{format_size(port.headroom)} overflowed; frames dropped: {port.overruns:,}; "
        )
        if needed > port.headroom:
            evidence += f"{format_size(needed)} can arrive on that cable before a pause acts"
            advice = f"raise links.headroom to {_in_whole_kib(needed)} or leave it out, or shorten the cable"
        else:
            evidence += "that is enough for the cable, so a pause was lost or came late"
            advice = "look for errors in the direction of the pauses, or raise links.headroom"
        yield Finding(Cause.SHORT_HEADROOM, view.cable_name(port.channel), evidence, advice)


def small_windows(view: View) -> Iterator[Finding]:
    """Finds NICs whose data waits for acknowledgements while the cables have room."""
    limited = [
        (nic, peer)
        for nic, lives in view.lives.items()
        for peer in lives[-1].reading.peers
        if peer.window < _SMALL_WINDOW * _bandwidth_delay(peer)
        and peer.window_wait > _WINDOW_WAIT_SHARE * view.time
        and not _is_busy(view, view.channels_from[nic])
        and not _is_busy(view, view.channels_to(_receiving_nic(view, nic, peer)))
    ]
    for nic, peer in sorted(limited, key=lambda each: -each[1].window_wait):
        allowed = format_rate(peer.window * 8 * SECOND // peer.round_trip)
        far_end = "a switch's engine" if peer.xpu == NO_XPU else _receiving_nic(view, nic, peer)
        evidence = (
            f"its window of {format_size(peer.window)} allows {allowed} to {far_end}, "
            f"where a path of {format_rate(peer.rate)} with a round trip of {format_time(peer.round_trip)} "
            f"holds {format_size(_bandwidth_delay(peer))}; data waited on the window for "
            f"{format_time(min(peer.window_wait, view.time))}"
        )
        section = "scale_up.transport" if view.plan.network_of(nic) else "transport"
        advice = f"raise {section}.window to {_in_whole_kib(1.5 * _bandwidth_delay(peer))}, or leave it out"
        yield Finding(Cause.SMALL_WINDOW, nic, evidence, advice)


def _receiving_nic(view: View, nic: str, peer: PeerReading) -> str:
    """What a NIC sends to an engine comes back to it as results."""
    return nic if peer.xpu == NO_XPU else view.nic_beside(nic, peer.xpu)


def _bandwidth_delay(peer: PeerReading) -> int:
    return peer.rate * peer.round_trip // (8 * SECOND)


def _is_busy(view: View, channels: list[int]) -> bool:
    return any(view.busy_time(channel) > _BUSY_SHARE * view.time for channel in channels)


def starvations_in(view: View) -> list[Starvation]:
    """Those that are long enough to count, the longest first."""
    least = min(
        _STARVED_RTTS * view.rtt_ps, max(_FEWER_STARVED_RTTS * view.rtt_ps, _STARVED_SHARE * view.time)
    )
    readings = (life.reading for lives in view.lives.values() for life in lives)
    found = [each for reading in readings for each in reading.starvations if each.time >= least]
    return sorted(found, key=lambda each: -each.time)


def starved_classes(view: View) -> Iterator[Finding]:
    for each in starvations_in(view):
        starved = view.plan.classes[each.traffic_class - DATA_CLASS].name
        served = view.plan.classes[each.served_class - DATA_CLASS].name
        evidence = (
            f"class '{starved}' had frames waiting on {view.direction(each.channel)} and sent none for "
            f"{format_time(each.time)}, while class '{served}' had the wire by its higher priority"
        )
        advice = (
            f"give '{starved}' and '{served}' one priority, so that they share by weight; "
            f"or keep heavy senders out of '{served}'"
        )
        yield Finding(Cause.STARVED_CLASS, view.cable_name(each.channel), evidence, advice)
