"""Rules about queues, PFC, classes and ECMP."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fabriclab.core.units import SECOND, format_size, format_time
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.readings import ClassReading, PortReading
from fabriclab.model.wiring import CableRole
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.tuning import starvations_in
from fabriclab.orchestrator.diagnosis.view import View
from fabriclab.orchestrator.results.observation import QosClass

# An incast has at least this many senders, its target gets this many times what it sends, and its queue holds
# this many RTTs.
_LEAST_SENDERS = 3
_FAN_IN = 2.5
_QUEUED_RTTS = 0.75
# Pauses have spread once a cable between switches is held back for this share of the run.
_HELD_SHARE = 0.25
# A light sender has at most this share of the heaviest's bytes, and suffers if its RTT is this many base
# RTTs.
_LIGHT_SHARE = 0.15
_SLOW_RTTS = 1.2
# ECMP counts as polarised if a fair hash would leave that many ports unused with less than this chance.
_SIGNIFICANCE = 0.002


def stuck_pauses(view: View) -> Iterator[Finding]:
    """Finds the source of a PFC storm: a port that sends XOFF though its buffer never filled that far."""
    stuck = [port for port in view.ports if port.pauses_sent and port.peak_ingress <= port.pause_above]
    # Of two ends that both pause, a NIC is the likelier to be at fault.
    stuck.sort(key=lambda port: (not view.is_nic(view.sender(port.channel)), -port.pauses_sent))
    for port in stuck:
        held = min(view.far_port(port.channel).held_back, view.time)
        evidence = (
            f"pause frames sent on {view.direction(port.channel)}: {port.pauses_sent:,}, "
            f"though its buffer was never above {format_size(port.pause_above)}; "
            f"the far end stood still for {format_time(held)}"
        )
        advice = "reset it or shut that port; a short qos.watchdog limits the harm"
        yield Finding(Cause.PFC_STORM, view.sender(port.channel), evidence, advice)


def deadlocks(view: View) -> Iterator[Finding]:
    for news in view.told(EventKind.DEADLOCK):
        yield Finding(
            Cause.PFC_STORM, news.where, news.what, "give the cycle more qos.lanes, or a shorter qos.watchdog"
        )


def spreading_pauses(view: View) -> Iterator[Finding]:
    """Finds trips of the PFC watchdog, and pauses that have spread back through the switches."""
    advice = "let transport.congestion slow the senders before queues fill"
    for news in view.told(EventKind.WATCHDOG):
        yield Finding(Cause.PFC_STORM, news.where, news.what, advice)
    held = [
        port
        for port in view.ports
        if port.held_back > _HELD_SHARE * view.time
        and view.far_port(port.channel).pauses_sent
        and not view.is_nic(view.sender(port.channel))
    ]
    if held:
        worst = max(held, key=lambda port: port.held_back)
        evidence = (
            f"pauses spread to {len(held)} of the cables between switches; {view.direction(worst.channel)} "
            f"stood still for {format_time(min(worst.held_back, view.time))}, with all its flows"
        )
        yield Finding(Cause.PFC_STORM, view.receiver(worst.channel), evidence, advice)


class _Incast(NamedTuple):
    # The frames that were dropped or trimmed, and the longest wait in a queue.
    shed: int
    wait: int
    finding: Finding


def incasts(view: View) -> Iterator[Finding]:
    received = {
        name: sum(view.far_port(channel).sent_bytes for channel in channels)
        for name, channels in view.channels_from.items()
        if view.is_nic(name) and view.has(name)
    }
    usual = statistics.median_low([size for size in received.values() if size] or [0])
    found = [incast for nic in received if (incast := _incast_at(view, nic, received[nic], usual))]
    found.sort(key=lambda incast: (-incast.shed, -incast.wait, incast.finding))
    return (incast.finding for incast in found)


def _incast_at(view: View, nic: str, received: int, usual: int) -> _Incast | None:
    """`received` are the bytes that this NIC got, and `usual` the median of that over the busy NICs."""
    lives = view.lives[nic]
    senders = lives[-1].reading.senders if lives else 0
    if senders < _LEAST_SENDERS or not view.channels_from[nic]:
        return None
    sent = sum(view.ports[channel].sent_bytes for channel in view.channels_from[nic])
    inward = _ports_towards(view, nic)
    worst = max(inward, key=lambda port: port.peak_queue)
    wait = _peak_wait(view, worst)
    shed = sum(port.dropped + port.trimmed for port in inward)
    last_switch = view.sender(worst.channel)
    held_senders_back = any(view.far_port(channel).held_back for channel in view.channels_from[last_switch])
    is_queued = (held_senders_back or wait > _QUEUED_RTTS * view.rtt_ps) and not _gathers(view, nic)
    shows_in_drops = shed > 0 and received > _FAN_IN * min(sent, usual)
    shows_in_queues = is_queued and received > _FAN_IN * sent
    if not (shows_in_drops or shows_in_queues):
        return None
    evidence = (
        f"{senders} NICs sent it {format_size(received)}, and the queue of {view.direction(worst.channel)} "
        f"reached {format_size(worst.peak_queue)}, a wait of {format_time(wait)}"
    )
    if shed:
        evidence += f"; frames dropped or trimmed: {shed:,}"
    if held_senders_back:
        evidence += "; flow control held senders back"
    advice = "stagger the senders, or lower transport.window until all their windows fit the queue"
    return _Incast(shed, wait, Finding(Cause.INCAST, nic, evidence, advice))


def _ports_towards(view: View, nic: str) -> list[PortReading]:
    """A NIC's own router takes whatever comes, so there the queues are one cable further out."""
    channels = view.channels_from[nic]
    routers = [view.receiver(channel) for channel in channels if view.cable(channel).role == CableRole.INNER]
    from_routers = [channel for router in routers for channel in view.channels_from[router]]
    return [view.far_port(channel) for channel in channels + from_routers]


def _gathers(view: View, nic: str) -> bool:
    """Whether its rank took part in a gather or a reduce, whose root has a queue by design."""
    ranks = (life.reading.rank for life in view.lives.get(view.plan.xpu_of[nic], ()))
    return any(rank and rank.latencies.keys() & {"gather", "reduce"} for rank in ranks)


def _peak_wait(view: View, port: PortReading) -> int:
    """How long the port takes to send its deepest queue."""
    return port.peak_queue * 8 * SECOND // view.planned_rate(port.channel)


class _Sender(NamedTuple):
    """One NIC's traffic in one class."""

    nic: str
    reading: ClassReading
    qos_class: QosClass


def misclassified(view: View) -> Iterator[Finding]:
    """Finds light traffic that waits behind heavy traffic, though the classes are there to prevent that."""
    top = max(view.plan.classes, key=lambda each: each.priority)
    has_priorities = any(each.priority != top.priority for each in view.plan.classes)
    if not has_priorities or not any(_could_delay(view, port) for port in view.ports):
        return
    light, heavy = _light_and_heavy_senders(view)
    starved = {each.traffic_class for each in starvations_in(view)}
    for nic, reading, own in light:
        if reading.traffic_class in starved:
            continue  # All of that class has stood still, which is a finding of its own.
        in_the_way = [
            other
            for other in heavy
            if other.reading.traffic_class == reading.traffic_class or other.qos_class.priority > own.priority
        ]
        if reading.round_trip_most < _SLOW_RTTS * view.rtt_ps or not in_the_way:
            continue
        waits = (
            f"{nic} sent only {format_size(reading.payload_bytes)}, in class '{own.name}', "
            f"and its round trips took up to {format_time(reading.round_trip_most)} "
            f"against {format_time(view.rtt_ps)} when idle"
        )
        if own.priority < top.priority:
            evidence = f"{waits}; heavy senders in that class or above it: {len(in_the_way)}"
            advice = f"add it to the match of class '{top.name}', and keep heavy senders out of that"
            yield Finding(Cause.QOS_MISCLASSIFIED, nic, evidence, advice)
            continue
        # The light sender is in the top class already, so it is the heavy ones that are in the wrong place.
        for other in in_the_way:
            evidence = f"it sent {format_size(other.reading.payload_bytes)} in class '{own.name}'; {waits}"
            advice = f"take it out of the match of class '{own.name}'"
            yield Finding(Cause.QOS_MISCLASSIFIED, other.nic, evidence, advice)


def _light_and_heavy_senders(view: View) -> tuple[list[_Sender], list[_Sender]]:
    """The light ones with the longest RTT first, and the heavy ones with the most bytes first."""
    senders = [
        _Sender(name, reading, view.plan.classes[reading.traffic_class - DATA_CLASS])
        for name, lives in view.lives.items()
        for reading in lives[-1].reading.classes
    ]
    totals: Counter[str] = Counter()
    for sender in senders:
        totals[sender.nic] += sender.reading.payload_bytes
    light_bytes = _LIGHT_SHARE * max(totals.values(), default=0)
    light = [each for each in senders if totals[each.nic] <= light_bytes and each.reading.round_trips > 2]
    light.sort(key=lambda each: -each.reading.round_trip_most)
    heavy = [each for each in senders if each.reading.payload_bytes > 2 * light_bytes]
    heavy.sort(key=lambda each: -each.reading.payload_bytes)
    return light, heavy


def _could_delay(view: View, port: PortReading) -> bool:
    """Whether this port's queue alone could have made an RTT count as slow, or flow control held it back."""
    return _peak_wait(view, port) > (_SLOW_RTTS - 1) * view.rtt_ps or port.held_back > 0


class _EcmpGroup(NamedTuple):
    # Minus the logarithm of a bound on the chance that a fair hash uses so few of the ports.
    surprise: float
    device: str
    flows: int
    used_ports: int
    ports: int


def polarised(view: View) -> Iterator[Finding]:
    """Finds ECMP groups whose flows are on fewer ports than a fair hash would put them on."""
    groups = list(_ecmp_groups(view))
    if not any(group.surprise for group in groups):
        return
    chance = _chance_under_a_fair_hash(groups)
    if chance >= _SIGNIFICANCE:
        return
    groups.sort(reverse=True)
    for group in groups:
        if group.surprise >= groups[0].surprise / 2:
            evidence = (
                f"its hash put all {group.flows} flows on {group.used_ports} of {group.ports} equal ports; "
                f"a fair one leaves the fabric this uneven with a chance of {chance:.1g}"
            )
            advice = "give each tier its own switch.hash_seed, or spray"
            yield Finding(Cause.HASH_POLARISATION, group.device, evidence, advice)


def _ecmp_groups(view: View) -> Iterator[_EcmpGroup]:
    for name, lives in view.lives.items():
        for spread in lives[-1].reading.spreads:
            ports = len(spread.flows)
            used = ports - spread.flows.count(0)
            flows = sum(spread.flows)
            if flows > 1 and used:
                surprise = max(0.0, -math.log(math.comb(ports, used)) - flows * math.log(used / ports))
                yield _EcmpGroup(surprise, device=name, flows=flows, used_ports=used, ports=ports)


def _chance_under_a_fair_hash(groups: list[_EcmpGroup]) -> float:
    """The lesser of two p-values: Fisher's method over all groups, and Bonferroni's bound on the worst."""
    total = sum(group.surprise for group in groups)
    fisher = sum(math.exp(k * math.log(total) - total - math.lgamma(k + 1)) for k in range(len(groups)))
    bonferroni = len(groups) * math.exp(-max(group.surprise for group in groups))
    return min(fisher, bonferroni)
