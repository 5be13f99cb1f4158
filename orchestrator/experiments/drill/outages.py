"""Whether the faults, as they were written, left a job's ranks a way to each other."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fabriclab.core.units import NEVER
from fabriclab.model.addresses import NetworkId
from fabriclab.model.reach import Reach
from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, amended, harm
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint


class _Outage(NamedTuple):
    """It lies in one network."""

    start: int
    end: int
    channels: Sequence[int] = ()
    # The NICs that have lost their connections. They stay out even if they restart.
    dead_nics: Sequence[int] = ()
    # The NICs and switches that hang with their links up, which no manager can see.
    hung: Sequence[int] = ()

    @property
    def length(self) -> int:
        return self.end - self.start


def leave_a_way(topology: Topology, job_set: JobSet, fired: Sequence[tuple[Fault, int]]) -> bool:
    """True if the ranks were apart for under half of `transport.give_up` in all. Each fault has its time."""
    others = [each for each in fired if not each[0].rollout]
    stages = [(stage, time) for fault, time in fired for stage in _stages_of(fault, topology)]
    if not stages:
        return _leave_a_way(topology, job_set, others)
    # Only one batch is out at a time, but nothing that was written says when.
    return all(_leave_a_way(topology, job_set, [*others, stage]) for stage in stages)


def _stages_of(fault: Fault, topology: Topology) -> Iterator[Fault]:
    """For each batch of a rollout, the same fault with the devices that may be out of use during it."""
    if fault.rollout is None:
        return
    wiring = topology.wiring
    fleet = topology.fleet
    plans = [each.rollout for each in topology.faults if each.rollout]
    lasting = {address for plan in plans for address in plan.addresses if wiring.is_nic(address)}
    for versions in topology.versions_in_rollouts():
        ruling = fleet.ruling(versions)
        lasting.update(ruling.quarantined)
        for address in (address for plan in plans for address in plan.addresses):
            links = {each: fleet.link(each, versions, ruling) for each in fleet.channels_at([address])}
            if any(_is_unusable(topology, channel, link) for channel, link in links.items()):
                lasting.add(address)
    # An earlier rollout may have changed which devices are due, and so which share a batch.
    batches = [batch.addresses for batch in fault.rollout.batches(wiring, fleet.versions)]
    for addresses in batches if len(plans) == 1 else [fault.rollout.addresses]:
        yield replace(fault, devices=sorted(map(wiring.device_number, lasting.union(addresses))))


def _leave_a_way(topology: Topology, job_set: JobSet, fired: Sequence[tuple[Fault, int]]) -> bool:
    wiring = topology.wiring
    plans = Blueprint(topology, seed=0, job_set=job_set).fabric.networks
    unusable = [
        channel for channel, link in enumerate(topology.links) if _is_unusable(topology, channel, link)
    ]
    outages = [_Outage(start=0, end=NEVER, channels=unusable + topology.survey.shut_channels)]
    for plan in plans:
        own = [each for fault, time in fired for each in _outages_of(fault, time, topology, plan.id)]
        outages += _with_connections_closed(own, plan.transport.give_up) if wiring.has_relays else own
    give_up = max(plan.transport.give_up for plan in plans)
    outages += _without_a_manager(fired, outages, give_up, wiring)
    if _may_use_up_all_tries(outages, wiring):
        return False
    return 2 * _time_apart(job_set, outages, wiring) < min(plan.transport.give_up for plan in plans)


def _outages_of(fault: Fault, fired_at: int, topology: Topology, network: NetworkId) -> list[_Outage]:
    """What the fault may have put out of use in that network, for no shorter a time than it really did."""
    wiring = topology.wiring
    length = fault.longest_outage()
    if length is None:
        return []
    channels = [each for each in fault.channels if wiring.network_of(wiring.sender(each)) is network]
    if fault.changes:
        changed_links = {channel: amended(topology.links[channel], fault.changes) for channel in channels}
        channels = [
            channel for channel, link in changed_links.items() if _is_unusable(topology, channel, link)
        ]
    # An xPU that hangs only delays what it sends and relays, since its NICs still answer.
    devices = wiring.with_partners(fault.devices) if fault.kills_devices else fault.devices
    if fault.effect is Effect.SLOWDOWN and not fault.kills_devices:
        devices = []
    addresses = [wiring.address_of(device) for device in sorted(devices) if not wiring.is_xpu(device)]
    addresses = [address for address in addresses if wiring.network_of(address) is network]
    channels += [channel for address in addresses for channel in wiring.channels_from(address)]
    if not channels:
        return []
    retrain = max(topology.links[channel].retrain for channel in channels)
    outage = _Outage(start=fired_at, end=min(fired_at + length + retrain, NEVER), channels=channels)
    if not fault.kills_devices:
        return [outage._replace(hung=addresses)]
    return [outage, _Outage(start=fired_at, end=NEVER, dead_nics=list(filter(wiring.is_nic, addresses)))]


def _without_a_manager(
    fired: Sequence[tuple[Fault, int]], outages: list[_Outage], give_up: int, wiring: Wiring
) -> list[_Outage]:
    """A dead manager harms nobody by itself. But it routes round no other outage, and rebuilds no engine.

    So from the start of such an outage until the manager is back, no way counts as left.
    """
    found = []
    for fault, died_at in fired:
        if fault.hits_manager and not fault.is_repair:
            back_at = _managers_return(fault, died_at, fired)
            unmended = [each.start for each in outages if each.channels and each.end + give_up >= died_at]
            start = max(died_at, min(unmended, default=NEVER))
            if start < back_at:
                found.append(_Outage(start=start, end=back_at, channels=range(wiring.channels)))
    return found


def _managers_return(kill: Fault, died_at: int, fired: Sequence[tuple[Fault, int]]) -> int:
    restarts = [time for fault, time in fired if fault.hits_manager and fault.is_repair and time > died_at]
    return min(died_at + kill.span, kill.entry.until or NEVER, NEVER, *(() if kill.entry.every else restarts))


def _with_connections_closed(outages: list[_Outage], give_up: int) -> list[_Outage]:
    """Takes the outages of one network, and lets those that its transport need not ride out last for good.

    A connection may give up while the xPUs go round it, and then it stays closed though its path is mended.
    """
    total = 0
    lasting = []
    for outage in sorted(outages, key=lambda each: each.length):
        total += outage.length
        lasting.append(outage if 2 * total < give_up else outage._replace(end=NEVER))
    return lasting


def _may_use_up_all_tries(outages: list[_Outage], wiring: Wiring) -> bool:
    """An xPU finds what hangs only by trying it, and has a few tries. They are enough for one NIC."""
    hung = {address for outage in outages if outage.end == NEVER for address in outage.hung}
    return wiring.has_relays and (len(hung) > 1 or any(map(wiring.is_switch, hung)))


def _time_apart(job_set: JobSet, outages: list[_Outage], wiring: Wiring) -> int:
    """For how long in all some two xPUs of one job had no way. A rank needs a NIC even to reach itself."""
    pairs = [pair for job in job_set.jobs for pair in itertools.combinations_with_replacement(job.members, 2)]
    changes = sorted({time for outage in outages for time in (outage.start, outage.end)})
    total = 0
    for start, end in itertools.pairwise(changes):
        ongoing = [outage for outage in outages if outage.start <= start < outage.end]
        reach = Reach(
            wiring,
            dead_channels=[channel for outage in ongoing for channel in outage.channels],
            dead_nics=[nic for outage in ongoing for nic in outage.dead_nics],
        )
        if not all(reach.joins(one, other, barred=job_set.xpus_of_others(one)) for one, other in pairs):
            total += end - start
    return total


def _is_unusable(topology: Topology, channel: int, link: LinkSettings) -> bool:
    if link.storm or topology.drops_full_frames(channel, link):
        return True
    return harm(link, topology.keys_at(channel).transport.full_frame) > WORST_USABLE_LOSS
