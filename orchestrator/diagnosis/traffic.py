"""Rules about queues, pauses, classes and paths."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator

from fabriclab.core.units import SECOND, format_size, format_time
from fabriclab.model.readings import PortReading
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.view import View

_LEAST_SENDERS = 3
# An incast's target gets this many times what it sends, and its queue holds this many round trips.
_FAN_IN = 2.5
_QUEUED_ROUND_TRIPS = 1.25
# Pauses have spread once a cable between switches is held back for this share of the run.
_HELD_SHARE = 0.25
# A light sender has at most this share of the heaviest's bytes, and suffers at this many idle round trips.
_LIGHT_SHARE = 0.15
_SLOW_ROUND_TRIPS = 1.2
# How unlikely, for an even hash, the unused ports of a whole fabric must be.
_CHANCE = 0.002


def stuck_pauses(view: View) -> Iterator[Finding]:
    stuck = [port for port in view.ports if port.pauses_sent and port.peak_ingress <= port.pause_above]
    # Of two ends that both pause, a NIC is the likelier to be at fault.
    for port in sorted(
        stuck, key=lambda each: (not view.is_nic(view.sender(each.channel)), -each.pauses_sent)
    ):
        held = min(view.ports[port.channel ^ 1].held_back, view.time)
        evidence = (
            f"pause frames sent on {view.direction(port.channel)}: {port.pauses_sent:,}, "
            f"though its buffer was never above {format_size(port.pause_above)}; "
            f"the far end stood still for {format_time(held)}"
        )
        advice = "reset it or shut that port; a short qos.watchdog limits the harm"
        yield Finding("pfc-storm", view.sender(port.channel), evidence, advice)


def spreading_pauses(view: View) -> Iterator[Finding]:
    advice = "let transport.congestion slow the senders before queues fill"
    for news in view.told("deadlock"):
        yield Finding(
            "pfc-storm", news.where, news.what, "give the cycle more qos.lanes, or a shorter qos.watchdog"
        )
    for news in view.told("watchdog"):
        yield Finding("pfc-storm", news.where, news.what, advice)
    held = [
        port
        for port in view.ports
        if port.held_back > _HELD_SHARE * view.time
        and view.ports[port.channel ^ 1].pauses_sent
        and not view.is_nic(view.sender(port.channel))
    ]
    if held:
        worst = max(held, key=lambda each: each.held_back)
        evidence = (
            f"pauses spread to {len(held)} of the cables between switches; {view.direction(worst.channel)} "
            f"stood still for {format_time(min(worst.held_back, view.time))}, with all its flows"
        )
        yield Finding("pfc-storm", view.receiver(worst.channel), evidence, advice)


def incasts(view: View) -> Iterator[Finding]:
    found = []
    received = {
        name: sum(view.ports[channel ^ 1].sent_bytes for channel in ways)
        for name, ways in view.channels_from.items()
        if view.is_nic(name)
    }
    usual = statistics.median_low(list(filter(None, received.values())) or [0])
    for name, got in received.items():
        senders = sum(life.reading.senders for life in view.lives[name][-1:])
        ways = view.channels_from[name]
        if senders < _LEAST_SENDERS or not ways:
            continue
        inward = _ports_towards(view, name)
        sent = sum(view.ports[each].sent_bytes for each in ways)
        worst = max(inward, key=lambda each: each.peak_queue)
        wait = worst.peak_queue * 8 * SECOND // view.planned_rate(worst.channel)
        shed = sum(port.dropped + port.trimmed for port in inward)
        held = any(view.ports[c ^ 1].held_back for c in view.channels_from[view.sender(worst.channel)])
        is_queued = (held or wait > _QUEUED_ROUND_TRIPS * view.plan.round_trip) and not _gathers(view, name)
        if (shed and got > _FAN_IN * min(sent, usual)) or (is_queued and got > _FAN_IN * sent):
            evidence = (
                f"{senders} NICs sent it {format_size(got)}, "
                f"and the queue of {view.direction(worst.channel)} "
                f"reached {format_size(worst.peak_queue)}, a wait of {format_time(wait)}"
            )
            evidence += (
                f"; frames dropped or trimmed: {shed:,}" * bool(shed)
                + "; flow control held senders back" * held
            )
            advice = "stagger the senders, or lower transport.window until all their windows fit the queue"
            found.append((-shed, -wait, Finding("incast", name, evidence, advice)))
    return (finding for *_, finding in sorted(found))


def _ports_towards(view: View, nic: str) -> list[PortReading]:
    """A NIC's own router takes whatever comes, so there the queues are one cable further out."""
    last = [channel ^ 1 for channel in view.channels_from[nic]]
    routers = [view.sender(channel) for channel in last if view.plan.cables[channel >> 1].role == "inner"]
    further = [channel ^ 1 for router in routers for channel in view.channels_from[router]]
    return [view.ports[channel] for channel in last + further]


def _gathers(view: View, nic: str) -> bool:
    """The root of these collectives has a queue by design."""
    ranks = (life.reading.rank for life in view.lives.get(nic.replace("nic", "xpu"), ()))
    return any(rank and rank.latencies.keys() & {"gather", "reduce"} for rank in ranks)


def misclassified(view: View) -> Iterator[Finding]:
    """Light traffic that waits behind heavy traffic, on a fabric whose classes are there to prevent that."""
    classes = view.plan.classes
    idle = view.plan.round_trip
    top = max(classes, key=lambda each: each.priority)
    if all(each.priority == top.priority for each in classes) or not any(_peak_waits(view)):
        return
    flows = [(name, each) for name, lives in view.lives.items() for each in lives[-1].reading.classes]
    totals: Counter[str] = Counter()
    for name, each in flows:
        totals[name] += each.payload_bytes
    light_bytes = _LIGHT_SHARE * max(totals.values(), default=0)
    light = [(name, each) for name, each in flows if totals[name] <= light_bytes and each.round_trips > 2]
    heavy = [(name, each) for name, each in flows if each.payload_bytes > 2 * light_bytes]
    heavy.sort(key=lambda each: -each[1].payload_bytes)
    for name, reading in sorted(light, key=lambda each: -each[1].round_trip_most):
        own = classes[reading.traffic_class - 1]
        beside = [
            (other, each)
            for other, each in heavy
            if each.traffic_class == reading.traffic_class
            or classes[each.traffic_class - 1].priority > own.priority
        ]
        if reading.round_trip_most < _SLOW_ROUND_TRIPS * idle or not beside:
            continue
        waits = (
            f"{name} sent only {format_size(reading.payload_bytes)}, in class '{own.name}', and its round "
            f"trips took up to {format_time(reading.round_trip_most)} against {format_time(idle)} when idle"
        )
        if own.priority < top.priority:
            evidence = f"{waits}; heavy senders in that class or above it: {len(beside)}"
            advice = f"add it to the match of class '{top.name}', and keep heavy senders out of that"
            yield Finding("qos-misclassified", name, evidence, advice)
            continue
        for other, bulk in beside:
            evidence = f"it sent {format_size(bulk.payload_bytes)} in class '{own.name}'; {waits}"
            advice = f"take it out of the match of class '{own.name}'"
            yield Finding("qos-misclassified", other, evidence, advice)


def _peak_waits(view: View) -> Iterator[bool]:
    """For each port, whether its queue alone could have slowed a round trip so, or flow control held it."""
    for port in view.ports:
        wait = port.peak_queue * 8 * SECOND // view.planned_rate(port.channel)
        yield wait > (_SLOW_ROUND_TRIPS - 1) * view.plan.round_trip or port.held_back > 0


def polarised(view: View) -> Iterator[Finding]:
    """A fair hash seldom leaves ports empty. Fisher's method adds up the switches' evidence."""
    groups = []
    for name, lives in view.lives.items():
        for spread in lives[-1].reading.spreads:
            ports = len(spread.flows)
            used = sum(map(bool, spread.flows))
            flows = sum(spread.flows)
            if flows > 1 and used:
                surprise = max(0.0, -math.log(math.comb(ports, used)) - flows * math.log(used / ports))
                groups.append((surprise, name, flows, used, ports))
    total = sum(surprise for surprise, *_ in groups)
    if not total:
        return
    terms = (k * math.log(total) - total - math.lgamma(k + 1) for k in range(len(groups)))
    worst = max(groups)
    chance = min(sum(map(math.exp, terms)), len(groups) * math.exp(-worst[0]))
    for surprise, name, flows, used, ports in sorted(groups, reverse=True) if chance < _CHANCE else ():
        if surprise >= worst[0] / 2:
            evidence = (
                f"its hash put all {flows} flows on {used} of {ports} equal ports; "
                f"a fair one leaves the fabric this uneven with a chance of {chance:.1g}"
            )
            yield Finding(
                "hash-polarisation", name, evidence, "give each tier its own switch.hash_seed, or spray"
            )
