"""The transport's settings for a job: the topology's keys, and defaults from the worst of the job's paths.

Each connection then derives its own window and timeouts from its own path, in `transport.negotiation`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from fabriclab.core.units import MAX_TIME, MS, SECOND, wire_time
from fabriclab.model.addresses import NetworkId
from fabriclab.model.path_map import PathFigures, PathMap
from fabriclab.model.settings import (
    MAX_WINDOW_FRAMES,
    LinkSettings,
    PathChoice,
    TransportSettings,
    default_window,
)
from fabriclab.orchestrator.topology.keys.controller_keys import given_constants
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, harm
from fabriclab.orchestrator.topology.keys.sections import LossRecovery, TransportKeys
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_sizes
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.transport.congestion.choice import traits_of

# The default of `transport.give_up` is the longest of these three.
_LEAST_GIVE_UP = 10 * MS
_RTTS_TO_GIVE_UP = 16
_RTOS_TO_GIVE_UP = 64
# A watchdog must trip and restore its port well before anyone gives up.
_WATCHDOGS_TO_GIVE_UP = 8


def transport_settings(
    topology: Topology,
    network: NetworkId,
    path_map: PathMap,
    *,
    variants: Sequence[Sequence[LinkSettings]],
    nics: Collection[int],
    nic_rate: int,
    blank_bytes: int,
) -> TransportSettings:
    """`variants` has each channel's settings, alone and under each fault. `nic_rate` is the highest.

    `blank_bytes` is as for `burst_sizes`.
    """
    keys = topology.keys_of(network).transport
    qos = topology.keys_of(network).qos
    users_controller = topology.controller if network is NetworkId.SCALE_OUT else None
    traits = traits_of(keys.congestion)
    path = path_map.worst_among(nics)
    if not path.cables:
        path = _path_of_a_lone_xpu(keys, nic_rate)
    if keys.window:
        window = min(keys.window // keys.mtu, MAX_WINDOW_FRAMES)
    else:
        window = default_window(path, nic_rate, keys.mtu, keys.header)

    least_timeout = traits.least_timeout if keys.least_timeout is None else keys.least_timeout
    give_up = keys.give_up
    if not give_up:
        slowest_path = _slowest_path_under_faults(topology, variants, nics, keys.full_frame) or path
        give_up = min(max(usual_give_up(slowest_path), _RTOS_TO_GIVE_UP * least_timeout), MAX_TIME)
    usual_watchdog = max(1, give_up // _WATCHDOGS_TO_GIVE_UP)
    watchdog = qos.watchdog or usual_watchdog

    go_back_n = keys.recovery is LossRecovery.GO_BACK_N
    # Go-back-N and some controllers take reordering for loss, so they keep each connection to one path.
    usual_paths = PathChoice.ECMP if go_back_n or traits.needs_order else PathChoice.SPRAY
    return TransportSettings(
        mtu=keys.mtu,
        header=keys.header,
        path=path,
        window=window,
        window_rate=0 if keys.window else nic_rate,
        give_up=give_up,
        go_back_n=go_back_n,
        paths=keys.paths or usual_paths,
        connections=keys.connections,
        congestion=users_controller or keys.congestion,
        telemetry=traits.needs_telemetry if keys.telemetry is None else keys.telemetry,
        least_timeout=least_timeout,
        watchdog=watchdog,
        watchdog_restore=qos.watchdog_restore or min(watchdog, usual_watchdog),
        bursts=burst_sizes(
            topology,
            network,
            window=window,
            links=_links_ever_in(topology, network, variants),
            blank_bytes=blank_bytes,
        ),
        constants=tuple(given_constants(keys)),
    )


def _links_ever_in(
    topology: Topology, network: NetworkId, variants: Sequence[Sequence[LinkSettings]]
) -> set[LinkSettings]:
    links = topology.links_in(network)
    for channel, (_, *under_faults) in enumerate(variants):
        if under_faults and topology.wiring.network_of(topology.wiring.sender(channel)) is network:
            links.update(under_faults)
    return links


def usual_give_up(path: PathFigures) -> int:
    """A time long enough that a peer which is only behind full queues is never given up on."""
    queueing = path.cables * wire_time(path.largest_buffer, path.slowest_rate)
    return min(max(_LEAST_GIVE_UP, _RTTS_TO_GIVE_UP * (path.rtt_ps + queueing)), MAX_TIME)


def _path_of_a_lone_xpu(keys: TransportKeys, nic_rate: int) -> PathFigures:
    """A job of one xPU has no path to go by, so it gets that of one cable with no delay."""
    rtt_ps = wire_time(keys.full_frame, nic_rate)
    return PathFigures(cables=1, rtt_ps=rtt_ps, slowest_rate=nic_rate, fastest_rate=nic_rate)


def _slowest_path_under_faults(
    topology: Topology, variants: Sequence[Sequence[LinkSettings]], nics: Collection[int], frame: int
) -> PathFigures | None:
    """The worst path with every link and switch at its slowest, or None if none is ever slowed."""
    switches = topology.slowest_switches()
    slowest_of = {each: _at_its_slowest(each, frame) for each in set(map(tuple, variants))}
    if all(slowest == each[0] for each, slowest in slowest_of.items()) and switches == topology.switches:
        return None
    links = [slowest_of[tuple(each)] for each in variants]
    return path_map_of(topology, links, switches=switches).worst_among(nics)


def _at_its_slowest(variants: Sequence[LinkSettings], frame: int) -> LinkSettings:
    """The longest delay with the lowest rate, since overlapping faults can mix one's with another's."""
    longest = max(variants, key=lambda link: link.flight + link.jitter)
    rate = min(link.rate for link in variants)
    if longest.retry:
        # Under link retry each error stops the cable for an RTT, which leaves little of a long cable's rate.
        chances = [harm(link, frame) for link in variants]
        worst_usable = max((chance for chance in chances if chance <= WORST_USABLE_LOSS), default=0)
        stall_per_frame = int(worst_usable * 2 * longest.flight)
        if stall_per_frame:
            rate = max(1, min(rate, frame * 8 * SECOND // stall_per_frame))
    return replace(longest, rate=rate)
