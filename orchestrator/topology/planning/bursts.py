"""How many frames may move as one event, which makes a run faster and its times less exact.

Under `transport.burst: auto`, bursts are kept small enough that each queue, window and path still sees
several.
"""

from __future__ import annotations

from fabriclab.model.settings import FlowControl
from fabriclab.orchestrator.topology.keys.sections import AUTO_BURST
from fabriclab.orchestrator.topology.loading.load import Topology

# Larger bursts would save little more time.
_AUTO_BYTES = 256 * 2**10
_BURSTS_PER_QUEUE = 4
_BURSTS_PER_WINDOW = 4
_BURSTS_PER_PATH = 16
_MOST_PATHS = 16
_CHUNKS_IN_THE_SLOTS = 8
# It stands for the size of a buffer where there is none.
_UNLIMITED_BYTES = 2**40


def largest_burst(topology: Topology, window: int | None = None) -> int:
    """In frames. Pass the `window`, also in frames, if it cannot grow with the bursts."""
    keys = topology.keys.transport
    if keys.burst != AUTO_BURST:
        return int(keys.burst)
    limits = [_AUTO_BYTES // keys.mtu, fitting_burst(topology)]
    if window is not None:
        limits.append(window // _BURSTS_PER_WINDOW)
    return max(1, min(limits))


def fitting_burst(topology: Topology) -> int:
    """The largest burst of which several fit in every queue, and in every buffer whose size was given."""
    keys = topology.keys.transport
    links = set(topology.links)
    sizes: list[int | None] = [keys.window, *(switch.buffer for switch in topology.switches.values())]
    sizes += [link.replay_buffer for link in links if link.retry]
    sizes += [link.credits for link in links if link.flow_control == FlowControl.CREDITS]
    smallest = min(filter(None, sizes), default=_UNLIMITED_BYTES)
    return max(1, smallest // _BURSTS_PER_QUEUE // keys.mtu)


def least_bursts(topology: Topology) -> int:
    """How many bursts a message needs for a NIC's ports, or a switch's uplinks, to share it evenly."""
    if topology.keys.transport.burst != AUTO_BURST:
        return 0
    wiring = topology.wiring
    most_ports_to_switches = max(
        sum(len(channels) for far, channels in neighbours.items() if wiring.is_switch(far))
        for neighbours in wiring.neighbours
    )
    return _BURSTS_PER_PATH * max(1, min(_MOST_PATHS, most_ports_to_switches))


def largest_chunk(topology: Topology, burst: int) -> int:
    """The most frames in one chunk of a switch reduction, so that several fit in the smallest engine."""
    slots = min((each.reduce_slots for each in topology.switches.values() if each.reduce_slots), default=1)
    return max(1, min(burst, slots // _CHUNKS_IN_THE_SLOTS))


def burst_note(topology: Topology) -> str | None:
    """The warning that every output with times in it must carry, if bursts are on."""
    burst = topology.keys.transport.burst
    if burst == 1:
        return None
    return f"transport.burst is {burst}: several frames move as one, so times are not exact"
