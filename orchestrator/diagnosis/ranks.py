"""Rules about the job's ranks: how long they compute, what they join, and their order."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from fabriclab.core.units import format_size, format_time
from fabriclab.model.addresses import NetworkId
from fabriclab.model.readings import NO_XPU, RankReading, ReductionWait
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

# A rank is a straggler if it computes for this many times the median, and for this share of the run beyond
# it.
_LAG_FACTOR = 2
_LAG_SHARE = 0.25
# An xPU is slow if its clock has lost this share of the time that it computed, or else of the run.
_THROTTLED_SHARE = 0.01
# Calls that every program makes, and that therefore do not show that two ranks do the same work.
_SETUP_CALLS = {"window", "line up"}
# A reduction that is still open is overdue after this many RTTs, if they are also this share of the run.
_OVERDUE_RTTS = 100
_OVERDUE_SHARE = 0.5
# An xPU is in a ring if it sends this share of its bytes to one other.
_RING_SHARE = 0.8
# The order of a ring does harm if a cable between switches is busy this many times as long as any NIC's.
_CROWDED = 1.4
_XPUS_SHOWN = 12


def _ranks_in(view: View) -> dict[str, RankReading]:
    """By xPU. A restarted xPU stays idle, so only its first life has a rank."""
    return {name: rank for name, lives in view.lives.items() if (rank := lives[0].reading.rank)}


def throttled(view: View) -> Iterator[Finding]:
    """Finds the job's xPUs whose clocks have run slow, unless they are known to have computed nothing."""
    ranks = _ranks_in(view)
    lost = {name: view.lives[name][0].reading.throttled for name in view.members if view.lives.get(name)}
    for name in sorted(lost, key=lambda each: (-lost[each], each)):
        # Another fault may stretch the run with waiting, which must not hide this one.
        at_work = ranks[name].computing if name in ranks else view.time
        if not at_work or lost[name] <= _THROTTLED_SHARE * at_work:
            continue
        speed = max(0, 1 - lost[name] / max(1, view.time))
        evidence = f"its clock fell behind by {format_time(min(lost[name], view.time))}"
        if speed < 1 - _THROTTLED_SHARE:
            evidence += f", and ran at {speed:.0%} of full speed over the run"
        if name in ranks and len(ranks) > 1:
            usual = statistics.median_low(rank.computing for other, rank in ranks.items() if other != name)
            evidence += (
                f"; it spent {format_time(ranks[name].computing)} outside the fabric's calls, and the "
                f"median of the other ranks {format_time(usual)}"
            )
        advice = "check its cooling and its power cap, or move the rank to a spare"
        yield Finding(Cause.SLOW_XPU, name, evidence, advice)


def slow_to_compute(view: View) -> Iterator[Finding]:
    """Compares only ranks that make the same collective calls, since others may differ by design."""
    times_by_calls: dict[tuple[tuple[str, int], ...], dict[str, int]] = {}
    for name, rank in _ranks_in(view).items():
        if rank.latencies.keys() - _SETUP_CALLS:
            calls = tuple(sorted((call, sum(each.buckets)) for call, each in rank.latencies.items()))
            times_by_calls.setdefault(calls, {})[name] = rank.computing
    for times in times_by_calls.values():
        usual = statistics.median_low(times.values())
        for name in sorted(times, key=lambda each: -times[each]):
            if times[name] > _LAG_FACTOR * usual and times[name] - usual > _LAG_SHARE * view.time:
                evidence = (
                    f"it spent {format_time(times[name])} outside the fabric's calls, and the median of "
                    f"{len(times)} ranks {format_time(usual)}, so the others waited for it"
                )
                yield Finding(
                    Cause.STRAGGLER, name, evidence, "even out the work, or move the rank to a spare"
                )


def missing_from_reductions(view: View) -> Iterator[Finding]:
    """Finds the ranks for which the others of their group have waited in a switch reduction."""
    overdue = max(_OVERDUE_RTTS * view.rtt_ps, _OVERDUE_SHARE * view.time)
    # By group, and then by the reduction's key and the xPU that waits.
    groups: dict[tuple[int, ...], dict[int, dict[str, ReductionWait]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for name, rank in _ranks_in(view).items():
        for wait in rank.reductions:
            groups[tuple(wait.members)][wait.key][name] = wait
    for members, reductions in groups.items():
        # Where ranks have made different calls, the call that most have made is taken to be the right one.
        waits = max(reductions.values(), key=len)
        since = max(wait.since for wait in waits.values())
        has_failed = view.is_deadlocked or any(wait.has_failed for wait in waits.values())
        if not has_failed and view.time - since <= overdue:
            continue
        for name in (f"xpu{member}" for member in members):
            is_in_another = any(name in others for others in reductions.values())
            # While the job runs, a rank in another of the group's reductions is only waiting for its result.
            if name in waits or name in view.has_died or (is_in_another and not has_failed):
                continue
            evidence = (
                f"{len(waits)} of {len(members)} ranks had joined a switch reduction "
                f"by {format_time(since)}, and its rank never did, so the engine could not start"
            )
            if is_in_another:
                evidence += "; it joined a different one"
            advice = "make all its group's ranks call the same collectives, with equal sizes and algorithms"
            yield Finding(Cause.MISSING_RANK, name, evidence, advice)


def needless_crossings(view: View) -> Iterator[Finding]:
    """Finds rings that enter a rack more than once, and that crowd a cable between switches by doing so."""
    rack_of = _racks(view)
    for ring in _rings(view):
        nics = [view.plan.nics_of(xpu)[NetworkId.SCALE_OUT] for xpu in ring]
        racks = [rack_of[xpu] for xpu in ring]
        exits = Counter(
            rack for rack, following in zip(racks, racks[1:] + racks[:1], strict=True) if rack != following
        )
        uplinks = [
            channel
            for rack, count in exits.items()
            for switch in sorted(rack)
            for channel in view.channels_from[switch]
            if count > 1 and view.receiver(channel) in view.plan.switches
        ]
        if not uplinks:
            continue
        crowded = max(uplinks, key=view.busy_time)
        at_nics = max(view.busy_time(channel) for nic in nics for channel in view.channels_from[nic])
        if view.busy_time(crowded) < _CROWDED * at_nics:
            continue
        evidence = (
            f"the order of the ranks takes a ring of {len(ring)} between racks {exits.total()} times, where "
            f"{len(exits)} would do; {view.direction(crowded)} carried "
            f"{format_size(view.ports[crowded].sent_bytes)} and was busy for "
            f"{format_time(view.busy_time(crowded))}, and no NIC's cable for over {format_time(at_nics)}"
        )
        better = sorted(ring, key=lambda xpu: racks.index(rack_of[xpu]))
        shown = ", ".join(better[:_XPUS_SHOWN]) + (", ..." if len(better) > _XPUS_SHOWN else "")
        advice = f"order the ranks rack by rack, as with xpus: [{shown}] in a job file"
        yield Finding(Cause.RANK_ORDER, view.cable_name(crowded), evidence, advice)


def _racks(view: View) -> dict[str, frozenset[str]]:
    """By xPU, the scale-out switches that it is cabled to, or with two networks those of its whole domain."""
    plan = view.plan
    domains = plan.scale_up.domain_of if plan.scale_up else range(plan.xpus)
    switches: dict[int, frozenset[str]] = defaultdict(frozenset)
    for domain, nic in zip(domains, plan.nics_in(NetworkId.SCALE_OUT), strict=True):
        switches[domain] |= set(map(view.receiver, view.channels_from[nic]))
    return {xpu: switches[domain] for xpu, domain in zip(plan.xpu_names, domains, strict=True)}


def _rings(view: View) -> Iterator[list[str]]:
    """The cycles of ranks that make collective calls, and that each send nearly everything to the next."""
    successors = {}
    for name, rank in _ranks_in(view).items():
        readings = [life.reading for nic in view.plan.nics_of(name) for life in view.lives.get(nic, ())]
        sent = sum(each.payload_bytes for reading in readings for each in reading.classes)
        peers = (peer for reading in readings for peer in reading.peers if peer.xpu != NO_XPU)
        busiest = max(peers, key=lambda peer: peer.payload_bytes, default=None)
        if busiest and busiest.payload_bytes > _RING_SHARE * sent and rank.latencies.keys() - _SETUP_CALLS:
            successors[name] = f"xpu{busiest.xpu}"
    for start in view.plan.xpu_names:
        walk = [start]
        while walk[-1] in successors:
            walk.append(successors.pop(walk[-1]))
        *passed, last = walk
        if last in passed:
            yield passed[passed.index(last) :]
