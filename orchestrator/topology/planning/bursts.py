"""How many frames may move as one event, which makes a run faster and its times less exact.

Under `transport.burst: auto`, bursts are kept small enough that each queue, window and path still sees
several.
"""

from __future__ import annotations

from fabriclab.model.addresses import NetworkId
from fabriclab.model.settings import FlowControl
from fabriclab.orchestrator.topology.keys.sections import AUTO_BURST
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.schema import section_of

# Larger bursts would save little more time.
_AUTO_BYTES = 256 * 2**10
_BURSTS_PER_QUEUE = 4
_BURSTS_PER_WINDOW = 4
_BURSTS_PER_PATH = 16
_MOST_PATHS = 16
_CHUNKS_IN_THE_SLOTS = 8
# It stands for the size of a buffer where there is none.
_UNLIMITED_BYTES = 2**40


def largest_burst(topology: Topology, network: NetworkId, window: int | None = None) -> int:
    """In frames. Pass the `window`, also in frames, if it cannot grow with the bursts."""
    keys = topology.keys_of(network).transport
    if keys.burst != AUTO_BURST:
        return int(keys.burst)
    limits = [_AUTO_BYTES // keys.mtu, fitting_burst(topology, network)]
    if window is not None:
        limits.append(window // _BURSTS_PER_WINDOW)
    return max(1, min(limits))


def fitting_burst(topology: Topology, network: NetworkId) -> int:
    """The largest burst of which several fit in every queue, and in every buffer whose size was given."""
    keys = topology.keys_of(network).transport
    links = topology.links_in(network)
    sizes: list[int | None] = [
        keys.window,
        *map(topology.assured_queue, topology.wiring.switches_in(network)),
    ]
    sizes += [link.replay_buffer for link in links if link.retry]
    sizes += [link.credits for link in links if link.flow_control == FlowControl.CREDITS]
    smallest = min(filter(None, sizes), default=_UNLIMITED_BYTES)
    return max(1, smallest // _BURSTS_PER_QUEUE // keys.mtu)


def least_bursts(topology: Topology, network: NetworkId) -> int:
    """How many bursts a message needs for a NIC's ports, or a switch's uplinks, to share it evenly."""
    if topology.keys_of(network).transport.burst != AUTO_BURST:
        return 0
    wiring = topology.wiring
    most_ports_to_switches = max(
        sum(len(channels) for far, channels in wiring.neighbours[address].items() if wiring.is_switch(far))
        for address in wiring.addresses_in(network)
    )
    return _BURSTS_PER_PATH * max(1, min(_MOST_PATHS, most_ports_to_switches))


def largest_chunk(topology: Topology, network: NetworkId, burst: int) -> int:
    """The most frames in one chunk of a switch reduction, so that several fit in the smallest engine."""
    slots = min((each.reduce_slots for each in topology.switches_in(network) if each.reduce_slots), default=1)
    return max(1, min(burst, slots // _CHUNKS_IN_THE_SLOTS))


def burst_in_force(topology: Topology) -> int | str:
    """The `transport.burst` of the first network that has bursts, so that 1 always means an exact run."""
    return next((keys.transport.burst for keys in topology.keys.networks if keys.transport.burst != 1), 1)


def burst_key(network: NetworkId) -> str:
    return ".".join(map(str, (*section_of(network), "transport", "burst")))


def burst_note(topology: Topology) -> str | None:
    """The warning that every output with times in it must carry, if bursts are on."""
    settings = [
        f"{burst_key(network)} is {keys.transport.burst}"
        for network, keys in zip(NetworkId, topology.keys.networks, strict=False)
        if keys.transport.burst != 1
    ]
    if not settings:
        return None
    return f"{' and '.join(settings)}: several frames move as one, so times are not exact"
