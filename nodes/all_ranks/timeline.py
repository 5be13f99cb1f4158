"""When each rank is ready to go on, and how a phase moves that on if nothing else is in the fabric.

Ranks do not wait for each other between phases or calls: each goes on when its own messages have come. A
NIC sends, and takes in, the messages of one phase after those of the one before. That is what lets a root
start the next broadcast while the last is still on its way, and no sooner than its cable is free.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Self, assert_never

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.model.host_bursts import BURST_BYTES
from fabriclab.nodes.all_ranks.engine_times import EngineTimes
from fabriclab.nodes.all_ranks.lane_times import forest_times, ring_times
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases.phase import (
    Chain,
    Exchange,
    Flows,
    Forest,
    InEngines,
    Phase,
    Pipeline,
    Ring,
    Rings,
    Setup,
    Stage,
    Together,
    joined,
    transfers_in,
)
from fabriclab.nodes.hostlink import SHORT_BYTES
from fabriclab.numerics.dtypes import Array

# A ring is followed round by round for this long. Its further rounds all take the same time.
_ROUNDS_FOLLOWED = 64


class Timeline:
    def __init__(self, traffic: Traffic, engines: EngineTimes) -> None:
        fabric = traffic.fabric
        self._traffic = traffic
        self._engines = engines
        self._fabric = fabric
        self._domain_of = np.array(fabric.domain_of)
        network = traffic.fluid.network
        # By network and xPU.
        self._nic_of = np.array([fabric.nics_in(each) for each in fabric.network_ids])
        # By NIC, as planned.
        self._host_rates = network.rates[
            [network.wiring.host_channels(nic)[0] for nic in network.wiring.nics]
        ]
        # By xPU: when it has got all that it has waited for so far.
        self.ready = np.zeros(fabric.xpus)
        # By network and xPU: when its NIC has sent, and has taken in, all that it has been given.
        self._sent = np.zeros((len(fabric.networks), fabric.xpus))
        self._taken_in = np.zeros_like(self._sent)
        # When the last byte of any phase has left.
        self.last_byte = 0.0
        # For each hop of the latest chain, when its first message leaves and when its last has arrived.
        self.chain_starts = np.empty(0)
        self.chain_arrivals = np.empty(0)

    # Its times as a whole.

    def branch(self) -> Self:
        """For work that the ranks do alongside their other work, on the same NICs."""
        branch = copy.copy(self)
        branch.ready = self.ready.copy()
        return branch

    def wait_for(self, branch: Timeline) -> None:
        np.maximum(self.ready, branch.ready, out=self.ready)
        self.last_byte = max(self.last_byte, branch.last_byte)

    def trial(self) -> Self:
        """A copy that shares nothing."""
        trial = self.branch()
        trial._sent = self._sent.copy()
        trial._taken_in = self._taken_in.copy()
        trial.last_byte = 0
        return trial

    def times(self) -> Array:
        """All of them, with a column for each xPU."""
        return np.vstack([self.ready, self._sent, self._taken_in])

    def move_on_to(self, times: Array) -> None:
        """Takes those of these `times` that are later than its own."""
        sent, taken_in = np.split(times[1:], 2)
        for own, other in ((self.ready, times[0]), (self._sent, sent), (self._taken_in, taken_in)):
            np.maximum(own, other, out=own)

    def later_by(self, delay: float, *, changed_since: Array) -> Array:
        """Its `times`, with the delay added to those that have changed."""
        times = self.times()
        return np.where(times > changed_since, times + delay, times)

    def first_start(self, flows: Flows) -> float:
        """The earliest time at which an xPU could start one of these flows."""
        is_from_xpu = flows.senders < self._fabric.xpus
        senders = flows.senders[is_from_xpu]
        nics_free = self._sent[self.networks_of(flows)[is_from_xpu], senders]
        is_short = flows.sizes[is_from_xpu] <= SHORT_BYTES
        return float(np.maximum(self.ready[senders], np.where(is_short, 0, nics_free)).min())

    # Phases.

    def follow(self, phases: Iterable[Phase]) -> None:
        for phase in phases:
            if isinstance(phase, Setup):
                self.ready[phase.xpus] += phase.durations
            elif isinstance(phase, Together):
                self._together(phase)
            elif isinstance(phase, Pipeline):
                self._pipeline(phase)
            elif not len(phase.flows.sizes):
                continue
            elif isinstance(phase, Exchange):
                self._exchange(phase)
            elif isinstance(phase, Ring):
                self._ring(phase.flows)
            elif isinstance(phase, Chain):
                self._chain(phase)
            elif isinstance(phase, Rings | Forest):
                self._lanes(phase)
            elif isinstance(phase, InEngines):
                self._in_engines(phase)
            else:
                assert_never(phase)

    def _together(self, phase: Together) -> None:
        """The branches may use different cables. Where they share one, their stream finds that out."""
        trials = [self.trial() for _ in phase.branches]
        for trial, phases in zip(trials, phase.branches, strict=True):
            trial.follow(phases)
            self.move_on_to(trial.times())
            self.wait_for(trial)

    def _exchange(self, phase: Exchange) -> None:
        flows = phase.flows
        costs = self._traffic.costs(flows)
        prepared = self.ready[flows.senders] + self.step_costs_of(phase)
        ends = np.maximum(prepared, self.nics_free(flows)) + np.maximum(
            costs.busy, phase.bunching * costs.alone
        )
        arrivals = ends + costs.delays
        self.occupy_nics(flows, ends)
        np.maximum.at(self.ready, flows.receivers, arrivals)
        if phase.is_awaited:
            np.maximum.at(self.ready, flows.senders, self.acknowledged(flows, arrivals, costs.latencies))

    def acknowledged(self, flows: Flows, arrivals: Array, latencies: Array) -> Array:
        """When senders hear of it. The receiver's NIC answers, so neither way crosses that host link."""
        host_links = np.array([network.tuning.host_latency for network in self._fabric.networks])
        times: Array = arrivals + latencies - host_links[self.networks_of(flows)]
        return times

    def _ring(self, flows: Flows) -> None:
        """In steady state a round takes the mean time of the hops, or that of the busiest cable if more."""
        costs = self._traffic.costs(flows)
        rounds = int(flows.counts[0])
        step_costs = self._step_costs(flows)
        on_cable = costs.busy / rounds
        ends = self.nics_free(flows)
        for _ in range(min(rounds, _ROUNDS_FOLLOWED)):
            ends = np.maximum(self.ready[flows.senders] + step_costs, ends) + on_cable
            self.ready[flows.receivers] = np.maximum(self.ready[flows.receivers], ends + costs.delays)
        round_time = max(on_cable.max(), (step_costs + on_cable + costs.delays).mean())
        rest = max(0, rounds - _ROUNDS_FOLLOWED) * round_time
        self.ready[flows.receivers] += rest
        self.occupy_nics(flows, ends + rest)

    def _chain(self, phase: Chain) -> None:
        """A hop ends once it has sent all its messages in a row, or else just behind the hop before it."""
        flows = phase.flows
        costs = self._traffic.costs(flows)

        def by_chain(by_flow: Array) -> Array:
            return by_flow.reshape(-1, phase.hops)

        step_costs = by_chain(self._step_costs(flows))
        counts = by_chain(flows.counts)
        # Of the hops that share a channel, one with few messages does not stay until the channel is drained.
        on_cable = by_chain(np.maximum(costs.alone / flows.counts, costs.busy / flows.counts.max()))
        delays = by_chain(costs.delays)
        # From the end of a message on the hop before, until it can start on this one.
        passing_on = np.roll(delays, 1, axis=1) + step_costs
        starts = np.maximum(by_chain(self.ready[flows.senders]) + step_costs, by_chain(self.nics_free(flows)))
        if not phase.starts_everywhere:
            starts = _one_behind_another(starts, gaps=np.roll(on_cable, 1, axis=1) + passing_on)
        # A rank that keeps the last message for itself has ended once it has passed on the one before.
        kept = np.maximum(0, np.roll(counts, 1, axis=1) - counts)
        spacing = np.maximum.accumulate(on_cable, axis=1)
        gaps = passing_on + on_cable - kept * np.roll(spacing, 1, axis=1)
        ends = _one_behind_another(starts + counts * on_cable, gaps)
        self.occupy_nics(flows, ends.ravel())
        self.chain_starts = starts.ravel()
        self.chain_arrivals = (ends + delays).ravel()
        np.maximum.at(self.ready, flows.receivers, self.chain_arrivals)

    def _lanes(self, phase: Rings | Forest) -> None:
        flows = phase.flows
        costs = self._traffic.costs(flows)
        starts = np.maximum(self.ready[flows.senders], self.nics_free(flows) - phase.kernel.delays)
        if isinstance(phase, Rings):
            times = ring_times(phase, costs, starts)
        else:
            times = forest_times(phase, costs, starts)
        self.occupy_nics(flows, times.last_bytes)
        np.maximum.at(self.ready, flows.senders, times.senders_done)
        np.maximum.at(self.ready, flows.receivers, times.receivers_done)

    def _in_engines(self, phase: InEngines) -> None:
        """The members of a group start together with the last of them, and all end together."""
        flows = phase.flows
        costs = self._traffic.costs(flows)
        latencies = self._engines.latencies(phase, costs)
        is_from_xpu = flows.senders < self._fabric.xpus
        is_to_xpu = flows.receivers < self._fabric.xpus
        senders_ready = np.zeros(len(flows.sizes))
        senders_ready[is_from_xpu] = self.ready[flows.senders[is_from_xpu]]
        starts = np.zeros(len(latencies))
        np.maximum.at(starts, phase.groups, np.maximum(senders_ready, self.nics_free(flows)))
        # The time of the first frame is part of the latency.
        after_first_frame = np.maximum(costs.busy, self._engines.busy(phase, costs)) - costs.frame_times
        durations = np.zeros(len(latencies))
        np.maximum.at(durations, phase.groups, after_first_frame)
        ends = (starts + durations)[phase.groups]
        self.occupy_nics(flows, ends + costs.frame_times)
        np.maximum.at(self.ready, flows.receivers[is_to_xpu], (ends + latencies[phase.groups])[is_to_xpu])

    def _pipeline(self, phase: Pipeline) -> None:
        """The first segment goes through all stages. Each further one adds the time of the bottleneck."""
        stages = phase.stages(None)
        before = self.times()
        interval = 0.0
        for stage in stages:
            entered = self.ready.copy()
            self.follow(stage.phases)
            if stage.window and phase.segments > stage.window:
                interval = max(interval, _longest_stay(entered, self.ready) / stage.window)
        if phase.segments == 1:
            return
        every_phase = [each for stage in stages for each in stage.phases]
        flows = joined(each.flows for each in transfers_in(every_phase))
        interval = max(interval, self._traffic.costs(flows).busy.max(), self.time_in_engines(every_phase))
        rest = (phase.segments - 1) * interval
        if phase.window and phase.segments > phase.window:
            laps = (phase.segments - 1) // phase.window
            rest += laps * max(0, self._lap_time(stages) - phase.window * interval)
        self.move_on_to(self.later_by(rest, changed_since=before))
        self.last_byte += rest

    def _lap_time(self, stages: Sequence[Stage]) -> float:
        """How long the ranks would take for one more segment. A rank that only sends does not wait for it."""
        trial = self.trial()
        for stage in stages:
            trial.follow(stage.phases)
        return float((trial.ready - self.ready).max())

    def time_in_engines(self, phases: Iterable[Phase]) -> float:
        """How long these phases need the busiest adder or set of slots."""
        times = [
            self._engines.busy(phase, self._traffic.costs(phase.flows)).max()
            for phase in transfers_in(phases)
            if isinstance(phase, InEngines)
        ]
        return float(max(times, default=0))

    # NICs and software.

    def networks_of(self, flows: Flows) -> Array:
        """That of each flow in the healthy fabric."""
        fabric = self._fabric
        if not fabric.has_two_networks:
            return np.full(len(flows.sizes), NetworkId.SCALE_OUT)
        # Engines come after all xPUs, so the higher end is an engine if either is.
        higher = np.maximum(flows.senders, flows.receivers)
        sender_domains = self._domain_of.take(flows.senders, mode="clip")
        is_in_one_domain = sender_domains == self._domain_of.take(flows.receivers, mode="clip")
        is_inside = np.where(higher < fabric.xpus, is_in_one_domain, higher < fabric.first_scale_out_switch)
        return np.where(is_inside, NetworkId.SCALE_UP, NetworkId.SCALE_OUT)

    def _nics_used(self, flows: Flows) -> list[tuple[Array, Array, tuple[Array, Array]]]:
        """For each direction: its times, the flows that queue there, and their places in those times.

        A short message slips in between the bytes of long ones.
        """
        networks = self.networks_of(flows)
        is_long = flows.sizes > SHORT_BYTES
        directions = []
        for times, ends in ((self._sent, flows.senders), (self._taken_in, flows.receivers)):
            queues = is_long & (ends < self._fabric.xpus)
            directions.append((times, queues, (networks[queues], ends[queues])))
        return directions

    def nics_free(self, flows: Flows) -> Array:
        free = np.zeros(len(flows.sizes))
        for times, queues, places in self._nics_used(flows):
            free[queues] = np.maximum(free[queues], times[places])
        return free

    def occupy_nics(self, flows: Flows, ends: Array) -> None:
        for times, queues, places in self._nics_used(flows):
            np.maximum.at(times, places, ends[queues])
        self.last_byte = max(self.last_byte, float(ends.max()))

    def waits_at_host_link(self, flows: Flows) -> Array:
        """How long each of these flows from xPUs waits for the first bursts of its sender's other ones.

        A sender starts with the next xPU. The wait shows only where its peers are behind different cables.
        """
        xpus = self._fabric.xpus
        nics = self._nic_of[self.networks_of(flows), flows.senders]
        order = np.argsort(nics * xpus + (flows.receivers - flows.senders) % xpus, kind="stable")
        in_turn = nics[order]
        first_bursts = np.minimum(flows.totals, BURST_BYTES)[order]
        ahead = np.cumsum(first_bursts) - first_bursts
        waits = np.empty(len(order))
        waits[order] = (ahead - ahead[np.searchsorted(in_turn, in_turn)]) / self._host_rates[in_turn]
        return waits

    def step_costs_of(self, phase: Exchange) -> Array:
        if phase.delays is not None:
            return phase.delays
        return self._step_costs(phase.flows) if phase.has_step_cost else np.zeros(len(phase.flows.sizes))

    def _step_costs(self, flows: Flows) -> Array:
        costs = np.zeros(len(flows.sizes))
        for network in self._fabric.networks:
            software = network.software
            if software.step:
                own = self.networks_of(flows) == network.id
                sizes, size_of = np.unique(flows.sizes[own].astype(np.int64), return_inverse=True)
                costs[own] = np.array([software.of(software.step, size) for size in sizes.tolist()])[size_of]
        return costs


def _one_behind_another(earliest: Array, gaps: Array) -> Array:
    """Along each row: the earliest times at which each is at least its gap after the one before."""
    offsets = np.cumsum(gaps, axis=1)
    times: Array = np.maximum.accumulate(earliest - offsets, axis=1) + offsets
    return times


def _longest_stay(entered: Array, left: Array) -> float:
    """How long a stage took, from when the last of its ranks entered it."""
    took_part = left > entered
    return float(left[took_part].max() - entered[took_part].max()) if took_part.any() else 0
