"""Where a watched frame ends, its stamps are taken off and summed up by path."""

from __future__ import annotations

from copy import deepcopy

from fabriclab.link.port import Port
from fabriclab.model.channels import reverse_of
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame, checksum
from fabriclab.model.readings import HopReading, PathReading


class TelemetrySink:
    def __init__(self, context: NetworkContext) -> None:
        self._clock = context.queue
        # By the xPUs of a relayed way, and the channels crossed.
        self._paths: dict[tuple[tuple[int, ...], tuple[int, ...]], PathReading] = {}

    def take(self, frame: Frame, port: Port) -> None:
        """A frame with a bad CRC is left out, since nothing in it can be trusted."""
        trail = frame.trail
        if trail is None or checksum(frame.header, frame.payload) != frame.crc:
            return
        arrived = self._clock.now - port.near_latency
        channels = (*(stamp.channel for stamp in trail.stamps), reverse_of(port.channel))
        path = self._paths.get((trail.relayed, channels))
        if path is None:
            hops = [HopReading(channel) for channel in channels]
            path = PathReading(hops, frames=0, first=arrived, last=arrived, relayed=trail.relayed)
            self._paths[trail.relayed, channels] = path
        frames = frame.count
        latency = arrived - trail.launched
        path.frames += frames
        path.payload_bytes += len(frame.payload)
        path.has_bursts |= frames > 1
        path.last = arrived
        path.latency_total += frames * latency
        path.latency_most = max(path.latency_most, latency)

        first, *later = path.hops
        first_end, *later_ends = (*(stamp.arrived for stamp in trail.stamps), arrived)
        # The sender makes a frame only when the wire is free, so the first hop has no queue.
        first.wire_total += frames * (first_end - trail.launched)
        first.delay_most = max(first.delay_most, first_end - trail.launched)
        for hop, stamp, end in zip(later, trail.stamps, later_ends, strict=True):
            wait = stamp.left - stamp.queued
            hop.queue_total += frames * stamp.queue_bytes
            hop.queue_most = max(hop.queue_most, stamp.queue_bytes)
            hop.pipeline_total += frames * (stamp.queued - stamp.arrived)
            hop.wait_total += frames * wait
            hop.wait_most = max(hop.wait_most, wait)
            hop.wire_total += frames * (end - stamp.left)
            hop.delay_most = max(hop.delay_most, end - stamp.arrived)

    def read(self) -> list[PathReading]:
        return deepcopy(list(self._paths.values()))
