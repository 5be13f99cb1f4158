"""Runs every port's `LinkTrainer` over the real cables, before the job and on a clock of its own.

This module knows where the cables lead and how they will train. The manager learns only what the ports
report.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fabriclab.core.events import ARRIVAL, Channel, DirectChannel, EventQueue, Handler, first_order
from fabriclab.core.units import NEVER
from fabriclab.link.training import LinkTrainer, Medium
from fabriclab.model.channels import cable_of, channels_of, reverse_of
from fabriclab.model.counters import Activity
from fabriclab.model.device import NetworkContext
from fabriclab.model.discovery import End, Identity, PortReport
from fabriclab.model.management import Report, SetLinkUp
from fabriclab.model.path_map import PathFigures, PathMap
from fabriclab.model.settings import (
    NO_CONTROLLER,
    DevicePlan,
    EngineMap,
    FabricPlan,
    LinkSettings,
    NetworkPlan,
    PathChoice,
    PortPlan,
    TransportSettings,
)
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Fault, StandingState
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.sections import TransportKeys
from fabriclab.orchestrator.topology.schema import TopologyFile

# A port that lists no rates can fall back on a half or a quarter of its SerDes lanes.
_RATE_DIVISORS = (1, 2, 4)


class _TrainingRuntime:
    """Stands in for the process around the trainers. They log nothing, and report only at the end."""

    def __init__(self, channels: int) -> None:
        self.queue = EventQueue()
        self.activity = Activity()
        self._channels = [DirectChannel(self.queue, first_order(ARRIVAL, each)) for each in range(channels)]

    def connect(self, channel: int, receive: Handler) -> Channel:
        self._channels[reverse_of(channel)].receive = receive
        return self._channels[channel]

    def incarnation(self, device: int) -> int:
        return 0

    def report(self, report: Report) -> None:
        pass

    def log(self, device: str, level: str, event: str, **fields: object) -> None:
        pass

    def running(self, rank: int | None) -> None:
        pass


def train_links(
    keys: TopologyFile,
    *,
    laid: Wiring,
    ports: Sequence[End],
    links: Sequence[LinkSettings],
    identities: Sequence[Identity],
    faults: Iterable[Fault],
) -> list[PortReport]:
    """`ports` and `links` are by channel, and `identities` by address."""
    runtime = _TrainingRuntime(laid.channels)
    fabric = _before_any_job(keys, laid)
    contexts = [
        NetworkContext(runtime, DevicePlan(name=name, number=address, address=address), fabric)
        for address, name in enumerate(laid.names)
    ]
    faulty_links, dark_channels = _under_standing_faults(laid, links, faults)
    trainers = []
    for channel, (address, port) in enumerate(ports):
        identity = identities[address]
        if laid.is_inner(cable_of(channel)):
            # A device's list of rates is for its cables, and does not bind a link inside its chip.
            identity = replace(identity, rates=None)
        plan = PortPlan(
            name=f"{laid.channel_name(channel)} at bring-up",
            channel=channel,
            far_address=laid.receiver(channel),
            settings=faulty_links[channel],
            near_latency=0,
            far_latency=0,
            outgoing=None,
            incoming=None,
        )
        medium = _medium(laid, links, cable_of(channel))
        trainers.append(LinkTrainer(contexts[address], port, plan, identity, medium))
    for channel in dark_channels:
        trainers[reverse_of(channel)].port.obey(SetLinkUp(channel, up=False))
    runtime.queue.run_before(NEVER)
    return [trainer.report for trainer in trainers]


def _medium(laid: Wiring, links: Sequence[LinkSettings], cable: int) -> Medium:
    directions = [links[channel] for channel in channels_of(cable)]
    name = laid.cable_name(cable)
    planned = max(link.rate for link in directions)
    if laid.is_inner(cable):
        return Medium(name, (planned,), planned, 0)
    best_that_locks = min([planned, *(link.training for link in directions if link.training is not None)])
    rates = {planned // divisor for divisor in _RATE_DIVISORS} | {best_that_locks or planned}
    chance_of_failure = max(link.training_failure for link in directions)
    return Medium(name, tuple(sorted(rates, reverse=True)), best_that_locks, chance_of_failure)


def _under_standing_faults(
    laid: Wiring, links: Sequence[LinkSettings], faults: Iterable[Fault]
) -> tuple[list[LinkSettings], set[int]]:
    """Each channel's settings, and the channels that are dark."""
    state = StandingState()
    for fault in faults:
        if fault.entry.standing:
            fault.stand(state, laid)
    faulty_links = list(links)
    for channel, changers in state.changed_by.items():
        for fault in changers:
            faulty_links[channel] = amended(faulty_links[channel], fault.changes)
    dark_channels = set(state.cut_channels)
    for address in state.dead_addresses:
        for cable in laid.cables_at(address):
            dark_channels.update(channels_of(cable))
    return faulty_links, dark_channels


def _before_any_job(keys: TopologyFile, laid: Wiring) -> FabricPlan:
    """A plan with only what a trainer reads, the seed and the sizes of frames. The rest is not yet known."""
    return FabricPlan(
        seed=keys.manager.seed,
        xpus=laid.xpus,
        nic_count=laid.nic_count,
        first_scale_out_switch=laid.first_scale_out_switch,
        networks=[NetworkPlan(each, _sizes_only(keys.networks[each].transport)) for each in laid.network_ids],
        path_map=PathMap(place_of=[], access=[], trunks={}, switches={}),
        site_of=[],
        engines=EngineMap(of_nic=[], below_spine={}),
        classes=[],
        class_of={},
        domain_of=[],
        has_scale_up=False,
    )


def _sizes_only(keys: TransportKeys) -> TransportSettings:
    return TransportSettings(
        mtu=keys.mtu,
        header=keys.header,
        window=0,
        window_rate=0,
        give_up=0,
        path=PathFigures(),
        go_back_n=False,
        paths=PathChoice.ECMP,
        congestion=NO_CONTROLLER,
        telemetry=False,
        least_timeout=0,
        watchdog=0,
        watchdog_restore=0,
    )
