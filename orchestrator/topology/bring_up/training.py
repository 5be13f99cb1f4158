"""Runs every port's agent over the cables as they really are, before the job and on a clock of its own.

This side knows the truth, as the cables do. All that leaves it is what the ports report.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fabriclab.core.events import ARRIVAL, Channel, DirectChannel, EventQueue, Handler, first_order
from fabriclab.core.units import NEVER
from fabriclab.link.training import LinkTrainer, Medium
from fabriclab.model.counters import Activity
from fabriclab.model.device import Context
from fabriclab.model.discovery import End, Identity, PortReport
from fabriclab.model.management import Report, SetLinkUp
from fabriclab.model.path_map import PathFigures, PathMap
from fabriclab.model.settings import (
    DevicePlan,
    EngineMap,
    FabricPlan,
    LinkSettings,
    PortPlan,
    TransportSettings,
)
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.entries import Fault
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.schema import TopologyFile

# A port that lists no rates falls back to a half and a quarter of its lanes.
_LANE_SHARES = (1, 2, 4)


class _Bench:
    """The runtime of the agents. They log nothing, and their reports are collected at the end."""

    def __init__(self, channels: int) -> None:
        self.queue = EventQueue()
        self.activity = Activity()
        self._channels = [DirectChannel(self.queue, first_order(ARRIVAL, each)) for each in range(channels)]

    def connect(self, channel: int, receive: Handler) -> Channel:
        self._channels[channel ^ 1].receive = receive
        return self._channels[channel]

    def incarnation(self, device: int) -> int:
        return 0

    def report(self, report: Report) -> None:
        pass

    def log(self, device: str, level: str, event: str, **fields: object) -> None:
        pass

    def running(self, rank: int | None) -> None:
        pass


def bring_up(
    keys: TopologyFile,
    laid: Wiring,
    ends: Sequence[End],
    links: Sequence[LinkSettings],
    identities: Sequence[Identity],
    faults: Iterable[Fault],
) -> list[PortReport]:
    """`ends` and `links` are by channel, and `identities` by address."""
    bench = _Bench(laid.channels)
    fabric = _before_any_job(keys, laid)
    contexts = [
        Context(bench, DevicePlan(name, address, address), fabric) for address, name in enumerate(laid.names)
    ]
    wires, dark = _under_standing_faults(laid, links, faults)
    greeters = []
    for channel, (address, port) in enumerate(ends):
        identity = identities[address]
        medium = _medium(laid, links, channel >> 1)
        if laid.roles.get(channel >> 1) == "inner":
            identity = Identity(identity.firmware, None, identity.abilities)
        name = f"{laid.channel_name(channel)} at bring-up"
        plan = PortPlan(name, channel, laid.receiver(channel), wires[channel], 0, 0, None, None)
        greeters.append(LinkTrainer(contexts[address], port, plan, identity, medium))
    for channel in dark:
        greeters[channel ^ 1].port.obey(SetLinkUp(channel, False))
    bench.queue.run_before(NEVER)
    return [greeter.report for greeter in greeters]


def _medium(laid: Wiring, links: Sequence[LinkSettings], cable: int) -> Medium:
    both = links[2 * cable : 2 * cable + 2]
    name = laid.cable_name(cable)
    best = max(link.rate for link in both)
    if laid.roles.get(cable) == "inner":
        return Medium(name, (best,), best, 0)
    holds = min(best, *(best if link.training is None else link.training for link in both))
    rates = {best // share for share in _LANE_SHARES} | {holds or best}
    return Medium(
        name, tuple(sorted(rates, reverse=True)), holds, max(link.training_failure for link in both)
    )


def _under_standing_faults(
    laid: Wiring, links: Sequence[LinkSettings], faults: Iterable[Fault]
) -> tuple[list[LinkSettings], set[int]]:
    """Each channel's settings, and the channels that are dark."""
    changes: dict[int, list[Fault]] = {}
    cut: set[int] = set()
    dead: set[int] = set()
    for fault in (each for each in faults if each.entry.standing):
        addresses = set(map(laid.address_of, fault.devices))
        for channel in fault.channels:
            if fault.changes:
                changes.setdefault(channel, []).append(fault)
            elif fault.kind in ("down", "partition"):
                cut.add(channel)
            elif fault.kind == "up":
                cut.discard(channel)
                changes[channel] = [each for each in changes.get(channel, ()) if each.kind != "blackhole"]
        if fault.kind == "kill":
            dead |= addresses
        elif fault.kind == "restart":
            dead -= addresses
    wires = list(links)
    for channel, active in changes.items():
        for fault in active:
            wires[channel] = amended(wires[channel], fault.changes)
    return wires, cut | {each for at in dead for c in laid.channels_from(at) for each in (c, c ^ 1)}


def _before_any_job(keys: TopologyFile, laid: Wiring) -> FabricPlan:
    """A port reads only the seed and the sizes of frames. The rest follows from what bring-up finds."""
    transport = TransportSettings(
        mtu=keys.transport.mtu,
        header=keys.transport.header,
        window=0,
        window_rate=0,
        give_up=0,
        path=PathFigures(),
        go_back_n=False,
        paths="ecmp",
        congestion="none",
        telemetry=False,
        least_timeout=0,
        watchdog=0,
        watchdog_restore=0,
    )
    return FabricPlan(
        seed=keys.manager.seed,
        transport=transport,
        path_map=PathMap(place_of=[], access=[], trunks={}, switches={}),
        xpus=laid.xpus,
        site_of=[],
        engines=EngineMap([], {}),
        classes=[],
        class_of={},
        lanes=1,
        domain_of=[],
        has_scale_up=False,
    )
