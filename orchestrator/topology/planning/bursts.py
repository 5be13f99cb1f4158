"""How many frames may move as one event."""

from __future__ import annotations

from fabriclab.orchestrator.topology.loading.load import Topology

# Larger ones would save little more.
_AUTO_BYTES = 256 * 2**10
_BURSTS_PER_QUEUE = _BURSTS_PER_WINDOW = 4
_BURSTS_PER_PATH = 16
_CHUNKS_IN_THE_SLOTS = 8


def largest_burst(topology: Topology, window: int | None = None) -> int:
    """`window` is given in frames if it cannot grow with the bursts."""
    keys = topology.keys.transport
    if keys.burst != "auto":
        return int(keys.burst)
    limits = [_AUTO_BYTES // keys.mtu, fitting_burst(topology)]
    return max(1, min(limits + ([] if window is None else [window // _BURSTS_PER_WINDOW])))


def fitting_burst(topology: Topology) -> int:
    """The most that leaves room for several in every queue, and in every buffer whose size was given."""
    keys = topology.keys.transport
    links = set(topology.links)
    sizes: list[int | None] = [keys.window, *(switch.buffer for switch in topology.switches.values())]
    sizes += [link.replay_buffer for link in links if link.retry]
    sizes += [link.credits for link in links if link.flow_control == "credits"]
    return max(1, min(filter(None, sizes), default=2**40) // _BURSTS_PER_QUEUE // keys.mtu)


def least_bursts(topology: Topology) -> int:
    """Enough that a NIC's ports, or a switch's uplinks, can share a message evenly."""
    if topology.keys.transport.burst != "auto":
        return 0
    wiring = topology.wiring
    ways = (
        sum(len(channels) for far, channels in near.items() if far >= wiring.xpus)
        for near in wiring.neighbours
    )
    return _BURSTS_PER_PATH * max(1, min(_BURSTS_PER_PATH, max(ways)))


def largest_chunk(topology: Topology, burst: int) -> int:
    slots = min((each.reduce_slots for each in topology.switches.values() if each.reduce_slots), default=1)
    return max(1, min(burst, slots // _CHUNKS_IN_THE_SLOTS))


def burst_note(topology: Topology) -> str | None:
    """For every output that gives times."""
    burst = topology.keys.transport.burst
    return (
        None
        if burst == 1
        else f"transport.burst is {burst}: several frames move as one, so times are not exact"
    )
