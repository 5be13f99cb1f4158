"""How many frames may move as one event, which makes a run faster and its times less exact.

Under `transport.burst: auto`, bursts are kept small enough that each queue, window and path still sees
several. Without bytes they may be far larger, on a network where no single frame decides the outcome. Its
windows, credits and replay buffers then grow with them.
"""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from fabriclab.core.units import NEVER, SECOND, US
from fabriclab.model.addresses import NetworkId
from fabriclab.model.burst_sizes import BurstSizes
from fabriclab.model.settings import NO_CONTROLLER, FlowControl, LinkSettings
from fabriclab.orchestrator.topology.keys.optics import harm
from fabriclab.orchestrator.topology.keys.sections import AUTO_BURST
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.schema import section_of
from fabriclab.orchestrator.topology.shapes.entries import SHAPE_KINDS

# Where bytes are copied, larger bursts would save little more time.
AUTO_BYTES = 256 * 2**10
# The limits of large bursts. The time is a hundredth of the least default of `transport.give_up`.
_LARGE_BYTES = 4 * 2**20
_LONGEST_BURST = 100 * US
_BURSTS_TO_GIVE_UP = 100
_BURSTS_TO_WATCHDOG = 12
_LARGE_BURSTS_PER_STEP = 64
# At this chance for each frame, a terabyte is unlikely to lose one.
_NEGLIGIBLE_HARM = 1e-10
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
    limits = [AUTO_BYTES // keys.mtu, fitting_burst(topology, network)]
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


def _least_bursts(topology: Topology, network: NetworkId) -> int:
    """How many bursts a message needs for a NIC's ports, or a switch's uplinks, to share it evenly."""
    wiring = topology.wiring
    most_ports_to_switches = max(
        sum(len(channels) for far, channels in wiring.neighbours[address].items() if wiring.is_switch(far))
        for address in wiring.addresses_in(network)
    )
    return _BURSTS_PER_PATH * max(1, min(_MOST_PATHS, most_ports_to_switches))


def burst_sizes(
    topology: Topology, network: NetworkId, *, window: int, links: Collection[LinkSettings], blank_bytes: int
) -> BurstSizes:
    """`window` is in frames, and `links` are the settings that the network's links ever have.

    `blank_bytes` is what a rank of a job without bytes moves in a step, if that has the fabric to itself.
    """
    keys = topology.keys_of(network).transport
    has_controller = keys.congestion != NO_CONTROLLER
    largest = largest_burst(topology, network, window if keys.window or has_controller else None)
    slots = min((each.reduce_slots for each in topology.switches_in(network) if each.reduce_slots), default=1)
    # Several chunks must fit in the smallest engine.
    chunk = max(1, min(largest, slots // _CHUNKS_IN_THE_SLOTS))
    usual = BurstSizes(largest=largest, largest_chunk=chunk, slots_per_chunk=chunk)
    if keys.burst != AUTO_BURST:
        return usual
    is_governed = has_controller or _can_block_in_a_cycle(topology, network)
    usual = replace(usual, least_per_message=_least_bursts(topology, network), is_governed=is_governed)
    large = _large_burst(topology, network, links, blank_bytes)
    if is_governed or large <= largest:
        return usual
    is_lossless = all(link.flow_control != FlowControl.NONE for link in links)
    # Slots that cover less than a window limit a reduction's rate, and larger chunks would lift that limit.
    has_ample_slots = slots >= window or not any(each.reduce_slots for each in topology.switches_in(network))
    return replace(
        usual,
        # A queue that drops keeps its size. What is for an engine passes through none.
        largest=large if is_lossless else min(large, fitting_burst(topology, network)),
        largest_chunk=large if has_ample_slots else chunk,
        are_large=True,
    )


def _can_block_in_a_cycle(topology: Topology, network: NetworkId) -> bool:
    shape = topology.keys_of(network).shape
    has_cycles = shape is not None and SHAPE_KINDS[shape.kind].has_cycles
    return has_cycles and any(link.flow_control != FlowControl.NONE for link in topology.links_in(network))


def _large_burst(
    topology: Topology, network: NetworkId, links: Collection[LinkSettings], blank_bytes: int
) -> int:
    """The most frames in a burst where payloads have no bytes. It is 0 where bursts must not grow."""
    keys = topology.keys_of(network).transport
    has_given_sizes = keys.window or any(
        link.replay_buffer or link.credits or link.headroom for link in links
    )
    is_impaired = any(
        harm(link, keys.full_frame) > _NEGLIGIBLE_HARM or link.reorder or link.duplicate or link.mtu
        for link in links
    )
    if has_given_sizes or is_impaired or not links:
        return 0
    # Timers that end a connection or a pause must still be far longer than a burst.
    watchdog = topology.keys_of(network).qos.watchdog
    longest = min(
        _LONGEST_BURST,
        (keys.give_up or NEVER) // _BURSTS_TO_GIVE_UP,
        (watchdog or NEVER) // _BURSTS_TO_WATCHDOG,
    )
    in_that_time = longest * min(link.rate for link in links) // (8 * SECOND)
    return min(_LARGE_BYTES, in_that_time, blank_bytes // _LARGE_BURSTS_PER_STEP) // keys.mtu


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
