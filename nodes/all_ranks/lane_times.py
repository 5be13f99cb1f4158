"""How long the library's rings and trees take on an idle fabric. The arrays are by flow."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fabriclab.nodes.all_ranks.traffic import Costs
from fabriclab.nodes.collectives.phases.phase import Forest, Rings
from fabriclab.numerics.dtypes import Array


class LaneTimes(NamedTuple):
    # When the flow's last byte has left, and when its sender's and its receiver's thread blocks are done.
    last_bytes: Array
    senders_done: Array
    receivers_done: Array


def ring_times(phase: Rings, costs: Costs, starts: Array) -> LaneTimes:
    """A ring starts with its last rank. A chunk then takes the mean time of the hops for each of its steps,
    unless a cable or the thread blocks need longer for each step's message.
    """

    def by_ring(by_flow: Array) -> Array:
        return by_flow.reshape(-1, phase.ranks)

    kernel = phase.kernel
    counts = phase.flows.counts
    steps = counts[0] / phase.loops
    on_cable = by_ring(costs.busy / counts)
    hops = by_ring(kernel.delays + costs.delays) + np.maximum(on_cable, kernel.writing)
    bottleneck = np.maximum(kernel.turn, on_cable.max(axis=1))
    round_the_ring = np.maximum(steps * hops.mean(axis=1), (steps - 1) * bottleneck + hops.max(axis=1))
    loop = np.maximum(round_the_ring, steps * kernel.turn) + kernel.copy
    # A further loop starts while the slowest hop still has the last message of the one before.
    steady_loop = np.maximum(steps * hops.mean(axis=1), steps * bottleneck) + kernel.copy
    ends = np.repeat(by_ring(starts).max(axis=1) + loop + (phase.loops - 1) * steady_loop, phase.ranks)
    return LaneTimes(last_bytes=ends - kernel.copy - costs.delays, senders_done=ends, receivers_done=ends)


def forest_times(phase: Forest, costs: Costs, starts: Array) -> LaneTimes:
    """The first slice goes through all levels. Each further one adds the time of the bottleneck."""
    flows = phase.flows
    kernel = phase.kernel
    slices = flows.counts[0]
    # A slice shares its cables with those that leave or reach the same xPU at the same level.
    is_proxied = kernel.delays > kernel.delays.min()
    company = [_alike(phase.levels, is_proxied, ends) for ends in (flows.senders, flows.receivers)]
    on_cable = np.minimum(costs.busy, costs.alone * np.maximum(*company)) / slices
    hops = kernel.delays + np.maximum(on_cable, kernel.writing) + costs.delays

    has_first_slice = np.zeros(max(phase.sources.max(), phase.targets.max()) + 1)
    first_starts = np.empty(len(hops))
    by_level = np.argsort(phase.levels, kind="stable")
    for level in np.split(by_level, np.flatnonzero(np.diff(phase.levels[by_level])) + 1):
        first_starts[level] = np.maximum(starts[level], has_first_slice[phase.sources[level]])
        np.maximum.at(has_first_slice, phase.targets[level], first_starts[level] + hops[level])

    rest = (slices - 1) * max(kernel.turn, costs.busy.max() / slices)
    arrivals = first_starts + hops + rest
    # The first of a chain waits for nobody, and only its NIC is slow to get rid of the slices.
    waits = has_first_slice[phase.sources] > 0
    senders_done = first_starts + kernel.turn + np.where(waits, rest, (slices - 1) * kernel.turn)
    return LaneTimes(arrivals - costs.delays, senders_done, receivers_done=arrivals + kernel.copy)


def _alike(levels: Array, is_proxied: Array, xpus: Array) -> Array:
    """For each flow, how many have the same three."""
    keys = np.ravel_multi_index((levels, is_proxied, xpus), (levels.max() + 1, 2, xpus.max() + 1))
    _, key_of, counts = np.unique(keys, return_inverse=True, return_counts=True)
    alike: Array = counts[key_of]
    return alike
