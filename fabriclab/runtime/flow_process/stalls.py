"""Watches the flows that stand still, so that none does for ever.

One whose peer is silent complains to the manager, and gives up after `transport.give_up`. One that a higher
priority starves keeps trying, and the orchestrator ends that standstill as it does with frames. One that
waits for a host link or a paused xPU just waits, since both always come back.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from fabriclab.core.errors import PeerUnreachable, name_ranks
from fabriclab.core.events import Timer
from fabriclab.core.units import NEVER
from fabriclab.flow.fluid import Fluid
from fabriclab.flow.network import NOTHING
from fabriclab.flow.transfers import Transfer
from fabriclab.model.channels import cable_of, reverse_of
from fabriclab.model.counters import Activity
from fabriclab.model.management import GaveUp, Notice, Report, Silent
from fabriclab.model.ways import MOST_GIVE_UPS
from fabriclab.numerics.dtypes import Array
from fabriclab.runtime.flow_process.jobs import CAUSES_SHOWN, Jobs, RunningJob

# A starved job counts this many retries in each `transport.give_up`.
_RETRIES_IN_A_GIVE_UP = 4


class Stalls:
    def __init__(
        self,
        fluid: Fluid,
        jobs: Jobs,
        *,
        make_timer: Callable[[Callable[[], None]], Timer],
        activity: Activity,
        report: Callable[[Report], None],
    ) -> None:
        self._fluid = fluid
        self._network = fluid.network
        self._wiring = fluid.network.wiring
        self._jobs = jobs
        self._activity = activity
        self._report = report
        self._give_up_timer = make_timer(self._give_up)
        self._retry_timer = make_timer(self._retry)
        # By network, what its manager has said of broken parts.
        self._bad_links: dict[int, tuple[str, ...]] = {}
        self._give_ups: Counter[Transfer] = Counter()

    def learn(self, notice: Notice) -> None:
        self._bad_links[notice.network] = notice.bad_links

    def _transfers(self) -> list[tuple[RunningJob, Transfer]]:
        return [
            (running, transfer)
            for running in self._jobs.running
            if not running.has_ended
            for transfer in running.ranks.traffic.transfers
        ]

    def watch(self) -> None:
        """Called whenever the rates have been settled."""
        now = self._fluid.now
        self._pass_on_complaints()
        transfers = self._transfers()
        give_up_at = min((self._give_up_at(transfer) for _, transfer in transfers), default=math.inf)
        if give_up_at < math.inf:
            self._give_up_timer.set(max(now, math.ceil(give_up_at)))
        else:
            self._give_up_timer.clear()
        moving = [each for running, each in transfers if len(each.moving) and not running.job.background]
        if not (moving and all(each.is_starved for each in moving)):
            self._activity.deliveries += 1
            self._retry_timer.clear()
        elif self._retry_timer.deadline == NEVER:
            self._retry_timer.set(now + max(1, max(self._network.give_ups) // _RETRIES_IN_A_GIVE_UP))

    def _retry(self) -> None:
        self._activity.retries += 1

    def _pass_on_complaints(self) -> None:
        """A complaint has the manager test all its cables, so one is enough for each network."""
        while self._fluid.complaints:
            sources, targets = self._fluid.router.connections.ends_of(self._fluid.complaints.pop())
            _, firsts = np.unique(self._network.network_of[sources], return_index=True)
            for first in firsts:
                self._report(Silent(self._fluid.now, int(sources[first]), int(targets[first])))

    # Giving up.

    def _give_up_at(self, transfer: Transfer) -> float:
        if transfer.silences.since == math.inf:
            return math.inf
        return transfer.silences.since + self._patience(transfer)

    def _patience(self, transfer: Transfer) -> int:
        """That of the connection which has been silent for longest. As with frames, an engine gets half."""
        _, connections = transfer.silences.unanswered_since(transfer.silences.since)
        sources, targets = self._fluid.router.connections.ends_of(connections[:1])
        higher = int(max(sources[0], targets[0]))
        give_up = self._network.give_ups[self._wiring.network_of(higher)]
        return give_up // 2 if self._wiring.is_switch(higher) else give_up

    def _give_up(self) -> None:
        now = self._fluid.now
        for running, transfer in self._transfers():
            if self._give_up_at(transfer) > now or running.has_ended:
                continue
            flows, connections = transfer.silences.unanswered_since(now - self._patience(transfer))
            sources, targets = self._fluid.router.connections.ends_of(np.unique(connections))
            self._give_ups[transfer] += 1
            goes_on = self._give_ups[transfer] < MOST_GIVE_UPS and self._may_find_other_ways(transfer, flows)
            # A job that fails needs only a line or two in its timeline.
            reported = slice(None) if goes_on else slice(CAUSES_SHOWN)
            for source, target in zip(sources[reported].tolist(), targets[reported].tolist(), strict=True):
                self._report(GaveUp(now, source, target))
            if goes_on:
                transfer.silences.wait_again(flows, now)
            else:
                self._jobs.fail(running, self._unreachable(running, transfer, flows))

    def _may_find_other_ways(self, transfer: Transfer, flows: Array) -> bool:
        """Whether the managers have yet to hear that these ways carry nothing, and could give others."""
        wiring = self._wiring
        for sender, receiver in zip(
            transfer.senders[flows].tolist(), transfer.receivers[flows].tolist(), strict=True
        ):
            if wiring.is_switch(max(sender, receiver)):
                continue
            if not (wiring.has_relays and self._network.ways.usable.find(sender, receiver, transfer.barred)):
                return False
        return True

    def _unreachable(self, running: RunningJob, transfer: Transfer, flows: Array) -> PeerUnreachable:
        """It names the ranks that most of the silent flows have at one end, and what is wrong on the way."""
        ends = Counter([*transfer.senders[flows].tolist(), *transfer.receivers[flows].tolist()])
        most = max(count for xpu, count in ends.items() if xpu in running.rank_of)
        blamed = [xpu for xpu, count in ends.items() if count == most and xpu in running.rank_of]
        receivers = set(transfer.receivers[flows].tolist()).intersection(blamed)
        ranks = sorted(running.rank_of[xpu] for xpu in receivers or blamed)
        silence = "did not answer within transport.give_up"
        if self._wiring.has_relays:
            silence = "cannot be reached, directly or through a neighbour"
        known = [link for links in self._bad_links.values() for link in links]
        causes = list(dict.fromkeys([*known, *self._dark_parts(transfer, flows)]))
        return PeerUnreachable("; ".join([f"{name_ranks(ranks)} {silence}", *causes[:CAUSES_SHOWN]]), ranks)

    def _dark_parts(self, transfer: Transfer, flows: Array) -> list[str]:
        """The dead and paused devices and the dark cables on these flows' paths, in words."""
        network = self._network
        wiring = self._wiring
        channels = self._fluid.segments.crossings(transfer.routed.rows[flows]).channels
        is_cut = np.minimum(
            network.longest_payloads[channels], network.longest_payloads[reverse_of(channels)]
        )
        parts = []
        for channel in channels[(is_cut == NOTHING) | network.is_paused[channels]].tolist():
            devices = [wiring.device_number(address) for address in wiring.ends(cable_of(channel))]
            if dead := [device for device in devices if device in network.dead]:
                parts.append(f"{wiring.device_name(dead[0])} is dead")
            elif paused := [device for device in devices if device in network.pauses]:
                parts.append(f"{wiring.device_name(paused[0])} is paused")
            elif not network.dark.isdisjoint((channel, reverse_of(channel))):
                parts.append(f"{wiring.cable_name(cable_of(channel))} is down")
        return parts
