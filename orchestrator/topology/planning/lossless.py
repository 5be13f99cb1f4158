"""The buffers that link-level retry and flow control need on each cable."""

from __future__ import annotations

from fabriclab.core.units import SECOND, wire_time
from fabriclab.model.settings import LinkLayer
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import largest_burst

# Below this a pause would have no room to end in.
_LEAST_FRAMES_BEFORE_A_PAUSE = 4


class LinkLayers:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._wiring = topology.wiring
        self._one_frame = topology.keys.transport.full_frame
        # The most that moves as one.
        self._frame = self._one_frame * largest_burst(topology)
        self._ports = {address: len(self._wiring.channels_from(address)) for address in topology.switches}
        self._least_held: dict[int, int | None] = {}

    def of(self, channel: int) -> LinkLayer | None:
        link = self._topology.links[channel]
        if not link.retry and link.flow_control == "none":
            return None
        share = self._share(self._wiring.receiver(channel))
        needed = self.headroom_needed(channel)
        return LinkLayer(
            round_trip=self._round_trip(channel),
            replay_buffer=self._replay_buffer(channel),
            credits=(link.credits or share + needed) if link.flow_control == "credits" else 0,
            pause_above=share if link.flow_control == "pfc" else 0,
            headroom=needed if link.headroom is None else link.headroom,
        )

    def least_held_for_a_port(self, switch: int) -> int | None:
        """What the switch takes in by one port before flow control stops the sender. None if none does."""
        if switch not in self._least_held:
            incoming = {self._topology.links[each ^ 1] for each in self._wiring.channels_from(switch)}
            limits = [
                link.credits if link.credits and link.flow_control == "credits" else self._share(switch)
                for link in incoming
                if link.flow_control != "none"
            ]
            self._least_held[switch] = min(limits, default=None)
        return self._least_held[switch]

    def headroom_needed(self, channel: int) -> int:
        """What is in the cable's round trip, the frame that set the pause off, and one that is under way."""
        return self._in_round_trip(channel) + 2 * self._frame + self._replay_buffer(channel)

    def _replay_buffer(self, channel: int) -> int:
        link = self._topology.links[channel]
        return (link.replay_buffer or 2 * self._in_round_trip(channel) + 2 * self._frame) if link.retry else 0

    def _in_round_trip(self, channel: int) -> int:
        return self._round_trip(channel) * self._topology.links[channel].rate // (8 * SECOND)

    def _round_trip(self, channel: int) -> int:
        """From a frame's start until the answer acts, with a frame in the way of that."""
        links = (self._topology.links[each] for each in (channel, channel ^ 1))
        switches = self._topology.switches
        pipelines = sum(switches[end].latency for end in self._wiring.ends(channel >> 1) if end in switches)
        return pipelines + sum(
            link.flight + link.jitter + wire_time(self._frame, link.rate) for link in links
        )

    def _share(self, address: int) -> int:
        least = _LEAST_FRAMES_BEFORE_A_PAUSE * self._one_frame
        switch = self._topology.switches.get(address)
        if switch is None:
            return least
        return switch.pause_above or max(least, switch.buffer // max(1, self._ports[address] - 1))
