"""Sizes the buffers that link-level retry (LLR), PFC and credits need on each cable.

Each follows from the cable's RTT, since that is how long a sender goes on before a NACK, an XOFF or a credit
can act. The ingress buffer of a switch is split evenly among its ports, and PFC's headroom comes on top of a
share. In a shared buffer PFC's threshold moves with the pool, but credits are a fixed share, since one that
has been granted cannot be taken back.
"""

from __future__ import annotations

from fabriclab.core.units import SECOND, wire_time
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of, reverse_of
from fabriclab.model.settings import FlowControl, LinkLayer, SwitchSettings
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import largest_burst

# With a lower XOFF threshold there would be no room below it for the pause to end in.
_LEAST_FRAMES_BEFORE_XOFF = 4


class LinkLayers:
    """Those of one network."""

    def __init__(self, topology: Topology, network: NetworkId, large_burst: int = 0) -> None:
        """`large_burst` is in frames, for a run whose bursts grow beyond those of the topology alone."""
        self._topology = topology
        self._wiring = topology.wiring
        self._frame_bytes = topology.keys_of(network).transport.full_frame
        # A burst cannot be stopped part way, so it counts here as one large frame.
        self._burst_bytes = self._frame_bytes * max(large_burst, largest_burst(topology, network))
        self._ports = {switch: len(self._wiring.channels_from(switch)) for switch in topology.switches}
        self._least_held: dict[int, int | None] = {}

    def of(self, channel: int) -> LinkLayer | None:
        """None for a channel with neither retry nor flow control."""
        link = self._topology.links[channel]
        if not link.retry and link.flow_control == FlowControl.NONE:
            return None
        receiver = self._wiring.receiver(channel)
        switch = self._topology.switches.get(receiver)
        share = self._ingress_share(receiver, switch)
        needed = self.headroom_needed(channel)
        credits = link.credits or share + needed
        return LinkLayer(
            self._rtt_ps(channel),
            replay_buffer=self._replay_buffer(channel),
            credits=credits if link.flow_control == FlowControl.CREDITS else 0,
            pause_above=self.xoff_threshold(receiver, switch) if link.flow_control == FlowControl.PFC else 0,
            headroom=needed if link.headroom is None else link.headroom,
            headroom_needed=needed,
        )

    def xoff_threshold(self, receiver: int, switch: SwitchSettings | None) -> int:
        """That of a NIC, or of a switch with these settings. If it is dynamic, the least that it falls to."""
        if switch and switch.shared_buffer and not switch.pause_above:
            return _LEAST_FRAMES_BEFORE_XOFF * self._frame_bytes
        return self._ingress_share(receiver, switch)

    def least_held_for_a_port(self, switch: int) -> int | None:
        """The fewest bytes that a port of this switch takes in before flow control stops its sender.

        It is None if no port has flow control.
        """
        if switch not in self._least_held:
            links = self._topology.links
            limits = []
            for link in {links[reverse_of(channel)] for channel in self._wiring.channels_from(switch)}:
                if link.flow_control == FlowControl.CREDITS and link.credits:
                    limits.append(link.credits)
                elif link.flow_control != FlowControl.NONE:
                    limits.append(self._ingress_share(switch, self._topology.switches[switch]))
            self._least_held[switch] = min(limits, default=None)
        return self._least_held[switch]

    def headroom_needed(self, channel: int) -> int:
        """The bytes that can still arrive after an XOFF is sent.

        They are an RTT's worth, the frame that set off the XOFF, one that is under way, and a whole replay.
        """
        return self._bdp(channel) + 2 * self._burst_bytes + self._replay_buffer(channel)

    def _replay_buffer(self, channel: int) -> int:
        link = self._topology.links[channel]
        if not link.retry:
            return 0
        return link.replay_buffer or 2 * self._bdp(channel) + 2 * self._burst_bytes

    def _bdp(self, channel: int) -> int:
        """The bandwidth-delay product of the cable, in bytes."""
        return self._rtt_ps(channel) * self._topology.links[channel].rate // (8 * SECOND)

    def _rtt_ps(self, channel: int) -> int:
        """From the start of a frame until the answer to it acts, if that has to wait behind another frame."""
        cable = cable_of(channel)
        switches = self._topology.switches
        pipelines = sum(switches[end].latency for end in self._wiring.ends(cable) if end in switches)
        wires = sum(
            link.flight + link.jitter + wire_time(self._burst_bytes, link.rate)
            for link in self._topology.links_of(cable)
        )
        return pipelines + wires

    def _ingress_share(self, address: int, switch: SwitchSettings | None) -> int:
        """The bytes that one port of this NIC or switch may hold, however busy the others are."""
        least = _LEAST_FRAMES_BEFORE_XOFF * self._frame_bytes
        if switch is None:
            return least
        if switch.shared_buffer:
            return switch.pause_above or max(least, self._topology.assured_queue(address))
        # All the other ports may feed one egress queue, and together they must not overflow it.
        feeding_ports = max(1, self._ports[address] - 1)
        return switch.pause_above or max(least, switch.buffer // feeding_ports)
