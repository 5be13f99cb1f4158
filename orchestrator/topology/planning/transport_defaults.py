"""The transport's settings for a job: the topology's keys, and defaults from the worst of the job's paths.

Each connection then derives its own window and timeouts from its own path, in `Context.transport_towards`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from fabriclab.core.units import MAX_TIME, MS, SECOND, wire_time
from fabriclab.model.path_map import PathFigures, PathMap
from fabriclab.model.settings import MAX_WINDOW_FRAMES, LinkSettings, TransportSettings, default_window
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, harm
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import largest_burst, largest_chunk, least_bursts
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of

_LEAST_GIVE_UP = 10 * MS
_ROUND_TRIPS_TO_GIVE_UP = 16
_TIMEOUTS_TO_GIVE_UP = 64
_TCP_LEAST_TIMEOUT = MS
# A watchdog must trip and restore its port well before anyone gives up.
_WATCHDOGS_TO_GIVE_UP = 8


def transport_settings(
    topology: Topology,
    path_map: PathMap,
    variants: Sequence[Sequence[LinkSettings]],
    xpus: Collection[int],
    nic_rate: int,
) -> TransportSettings:
    """`variants` are, by channel, all the settings that faults give it. `nic_rate` is the fastest NIC's."""
    keys = topology.keys.transport
    path = path_map.worst_among(xpus)
    if not path.cables:
        # A lone xPU has no cable to go by.
        path = PathFigures(
            cables=1,
            rtt_ps=wire_time(keys.full_frame, nic_rate),
            slowest_rate=nic_rate,
            fastest_rate=nic_rate,
        )
    if keys.window:
        window = min(keys.window // keys.mtu, MAX_WINDOW_FRAMES)
    else:
        window = default_window(path, nic_rate, keys.mtu, keys.header)
    least_timeout = keys.least_timeout
    if least_timeout is None:
        least_timeout = _TCP_LEAST_TIMEOUT if keys.congestion == "tcp" else 0
    slowest_path = path
    at_their_slowest = {each: _slowest(each, keys.full_frame) for each in set(map(tuple, variants))}
    if any(link != each[0] for each, link in at_their_slowest.items()):
        links = [at_their_slowest[tuple(each)] for each in variants]
        slowest_path = path_map_of(topology, links).worst_among(xpus)
    give_up = keys.give_up or min(
        max(usual_give_up(slowest_path), _TIMEOUTS_TO_GIVE_UP * least_timeout), MAX_TIME
    )
    usual_watchdog = max(1, give_up // _WATCHDOGS_TO_GIVE_UP)
    watchdog = topology.keys.qos.watchdog or usual_watchdog
    go_back_n = keys.recovery == "go-back-n"
    can_grow = not keys.window and keys.congestion == "none"
    burst = largest_burst(topology, None if can_grow else window)
    return TransportSettings(
        mtu=keys.mtu,
        header=keys.header,
        path=path,
        window=window,
        window_rate=0 if keys.window else nic_rate,
        give_up=give_up,
        go_back_n=go_back_n,
        paths=keys.paths or ("ecmp" if go_back_n or keys.congestion == "tcp" else "spray"),
        congestion=topology.controller or keys.congestion,
        telemetry=keys.congestion == "hpcc" if keys.telemetry is None else keys.telemetry,
        least_timeout=least_timeout,
        watchdog=watchdog,
        watchdog_restore=topology.keys.qos.watchdog_restore or min(watchdog, usual_watchdog),
        burst=burst,
        least_bursts=least_bursts(topology),
        reduce_burst=largest_chunk(topology, burst),
    )


def usual_give_up(path: PathFigures) -> int:
    """Long enough that a peer which is only behind full queues is never given up on."""
    queueing = path.cables * wire_time(path.largest_buffer, path.slowest_rate)
    return min(max(_LEAST_GIVE_UP, _ROUND_TRIPS_TO_GIVE_UP * (path.rtt_ps + queueing)), MAX_TIME)


def _slowest(variants: Sequence[LinkSettings], frame: int) -> LinkSettings:
    """Overlapping faults can mix one's rate with another's delay."""
    longest = max(variants, key=lambda link: link.flight + link.jitter)
    rate = min(link.rate for link in variants)
    chance = max((each for link in variants if (each := harm(link, frame)) <= WORST_USABLE_LOSS), default=0)
    if longest.retry and (stall := int(chance * 2 * longest.flight)):
        # Under link retry each error stops the cable for a round trip, which leaves little of a long one.
        rate = max(1, min(rate, frame * 8 * SECOND // stall))
    return replace(longest, rate=rate)
