"""Runs the phases of one collective call as flows.

Ranks do not wait for each other between phases: each goes on when its own messages have come. To follow that
exactly would take a solution for every rank and phase. So a phase is started only once its last sender is
ready, but each message is dated back to when its own sender was, and is credited with what it would have sent
since. A phase then costs one solution, and a rank that is ahead stays ahead.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fabriclab.flow.router import Routed
from fabriclab.model.addresses import NetworkId
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases import Phase
from fabriclab.numerics.dtypes import Array


class PhaseRunner:
    def __init__(self, traffic: Traffic) -> None:
        fabric = traffic.fabric
        self._traffic = traffic
        self._fabric = fabric
        self._domain_of = np.array(fabric.domain_of)
        # By xPU: when it has got all that it has waited for so far.
        self._ready = np.full(fabric.xpus, float(traffic.now))
        # By network and xPU: when its NIC has sent, and has taken in, all that it has been given.
        self._sent = np.zeros((len(fabric.networks), fabric.xpus))
        self._taken_in = np.zeros_like(self._sent)

    async def run(self, phases: Iterable[Phase]) -> None:
        for phase in phases:
            if not len(phase.sizes):
                continue
            if phase.is_chain:
                await self._chain(phase)
            elif phase.repeats > 1:
                await self._ring(phase)
            else:
                await self._messages(phase)
        await self._traffic.until(self._ready.max())

    async def _messages(self, phase: Phase) -> None:
        networks = self._networks(phase)
        prepared = self._ready[phase.senders] + self._step_costs(phase)
        nics_free = np.maximum(self._sent[networks, phase.senders], self._taken_in[networks, phase.receivers])
        starts = np.maximum(prepared, nics_free)
        await self._traffic.until(starts.max())
        sent = await self._traffic.messages(phase.senders, phase.receivers, phase.sizes, starts)
        np.maximum.at(self._sent, (networks, phase.senders), sent.ends)
        np.maximum.at(self._taken_in, (networks, phase.receivers), sent.ends)
        np.maximum.at(self._ready, phase.receivers, sent.arrivals)

    async def _ring(self, phase: Phase) -> None:
        """A chunk meets each hop in turn, so a round takes the mean of their times, unless one is full."""
        step_costs = self._step_costs(phase)

        def last_hop(routed: Routed) -> float:
            return float((routed.delays(phase.sizes) + step_costs).max())

        def least_time(routed: Routed) -> float:
            return phase.repeats * float(_times_alone(routed, phase.sizes, step_costs).mean()) - last_hop(
                routed
            )

        await self._traffic.until(self._ready.max())
        sent = await self._traffic.stream(
            phase.senders, phase.receivers, phase.repeats * phase.sizes, least_time
        )
        self._ready[phase.receivers] = sent.ends[0] + last_hop(sent.routed)

    async def _chain(self, phase: Phase) -> None:
        """All parts cross the slowest hop one after another, and one part crosses each of the others."""
        await self._traffic.until(self._ready.max())
        sent = await self._traffic.stream(
            phase.senders, phase.receivers, phase.repeats * phase.sizes, lambda _: 0
        )
        routed = sent.routed
        through_all = _times_alone(routed, phase.sizes, self._step_costs(phase)).sum()
        slowest = (phase.sizes / routed.rates_alone).max()
        self._ready[phase.receivers] = sent.ends[0] + through_all - slowest

    def _networks(self, phase: Phase) -> Array:
        """That of each message in the healthy fabric."""
        is_inside = self._domain_of[phase.senders] == self._domain_of[phase.receivers]
        return np.where(is_inside & self._fabric.has_two_networks, NetworkId.SCALE_UP, NetworkId.SCALE_OUT)

    def _step_costs(self, phase: Phase) -> Array:
        costs = np.zeros(len(phase.sizes))
        networks = self._networks(phase)
        for network in self._fabric.networks:
            software = network.software
            if software.step:
                own = networks == network.id
                sizes, size_of = np.unique(phase.sizes[own], return_inverse=True)
                costs[own] = np.array([software.of(software.step, int(size)) for size in sizes])[size_of]
        return costs


def _times_alone(routed: Routed, sizes: Array, step_costs: Array) -> Array:
    times: Array = step_costs + routed.delays(sizes) + routed.with_headers(sizes) / routed.rates_alone
    return times
