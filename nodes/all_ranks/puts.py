"""Puts that each have a queue pair of their own, as the rows of a flow file do."""

from __future__ import annotations

import numpy as np

from fabriclab.model.management import FlowsSoFar
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases.phase import Flows
from fabriclab.numerics.dtypes import Array


class Puts:
    def __init__(self, traffic: Traffic, flows: Flows, starts: Array) -> None:
        self.messages = traffic.messages(flows, starts, own_queue_pairs=True)
        self._fluid = traffic.fluid
        self._replies = traffic.route(flows.receivers, flows.senders).latencies

    @property
    def ends(self) -> Array:
        """When the reply to each is back, or NaN if its last byte has not left."""
        ends: Array = np.ceil(self.messages.arrivals + self._replies)
        return ends

    def so_far(self, time: int) -> FlowsSoFar:
        """The bytes that are still on the cables are taken to have left at the put's mean rate."""
        messages = self.messages
        if not messages.admitted:
            return FlowsSoFar()
        sent = messages.sizes * (1 - self._fluid.left_at(messages, time) / messages.amounts)
        sending_times = np.maximum(1, np.fmin(messages.ends, time) - messages.starts)
        landing_times = time - messages.starts - messages.routed.delays(messages.sizes)
        delivered = (sent * np.clip(landing_times / sending_times, 0, 1)).astype(np.int64)
        ends = self.ends
        has_ended = ends <= time
        return FlowsSoFar(
            ends={number: int(ends[number]) for number in np.flatnonzero(has_ended).tolist()},
            delivered={number: int(delivered[number]) for number in np.flatnonzero(~has_ended).tolist()},
        )
