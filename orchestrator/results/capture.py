"""Writes what crosses some cables as pcapng. The usual libraries' writers drop the nanoseconds."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import BinaryIO

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import NEVER, NS, format_size, format_time
from fabriclab.model.frames import Frame
from fabriclab.orchestrator.results.roce import TappedChannel, ip_of, packet, pause_packet
from fabriclab.orchestrator.topology.keys.patterns import match_channels
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.runtime.protocol import Tapped

MAX_BYTES = 2**30
_SECTION = 0x0A0D0D0A
_INTERFACE = 1
_NAMES = 4
_PACKET = 6
_ETHERNET = 1
_NAME = 2
_SPEED = 8
_RESOLUTION = 9
_IPV4_NAME = 1
_NO_MORE_OPTIONS = bytes(4)


def channels_to_capture(topology: Topology, links: str | Sequence[str]) -> list[int]:
    patterns = [links] if isinstance(links, str) else links
    if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
        raise ConfigError(f"expected a link such as nic0-sw0, or a list of them, not {links!r:.60}")
    if patterns and topology.keys.transport.burst != 1:
        raise ConfigError("bursts do not move frame by frame; add --set transport.burst=1")
    return match_channels(topology.wiring, list(patterns)) if patterns else []


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _option(code: int, value: bytes) -> bytes:
    return struct.pack("<HH", code, len(value)) + _padded(value)


class Capture:
    """Each direction of a cable is an interface. The file is the same in any placement."""

    def __init__(self, file: BinaryIO, topology: Topology, channels: list[int]) -> None:
        self.warnings: list[str] = []
        self._file = file
        self._mtu = topology.keys.transport.mtu
        wiring = topology.wiring
        self._waiting: list[Tapped] = []
        self._interfaces: dict[int, tuple[int, TappedChannel]] = {}
        self._block(_SECTION, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
        for number, channel in enumerate(channels):
            hop = TappedChannel(
                wiring.sender(channel), wiring.receiver(channel), topology.links[channel].rate
            )
            self._interfaces[channel] = number, hop
            options = _option(_NAME, wiring.channel_name(channel).encode())
            options += _option(_SPEED, struct.pack("<Q", hop.rate)) + _option(_RESOLUTION, bytes([9]))
            self._block(_INTERFACE, struct.pack("<HHI", _ETHERNET, 0, 0) + options + _NO_MORE_OPTIONS)
        names = (ip_of(address) + name.encode() + b"\0" for address, name in enumerate(wiring.names))
        self._block(_NAMES, b"".join(_option(_IPV4_NAME, each) for each in names) + _NO_MORE_OPTIONS)

    def add(self, tapped: list[Tapped]) -> None:
        if not self.warnings:
            self._waiting += tapped

    def write_before(self, end: int = NEVER) -> None:
        """Nothing earlier than `end` may be added afterwards."""
        waiting = sorted(self._waiting, key=lambda each: each[:2])
        self._waiting = [each for each in waiting if each[0] >= end]
        for time, channel, item in waiting[: len(waiting) - len(self._waiting)]:
            if self._file.tell() >= MAX_BYTES:
                self.warnings = [
                    f"the capture stops at {format_time(time)}, at its limit of {format_size(MAX_BYTES)}"
                ]
                self._waiting = []
                return
            number, hop = self._interfaces[channel]
            if isinstance(item, Frame):
                data = packet(hop, item, self._mtu)
            else:
                data = pause_packet(hop, item.traffic_class, item.value)
            head = struct.pack("<5I", number, *divmod(time // NS, 2**32), len(data), len(data))
            self._block(_PACKET, head + _padded(data))

    def _block(self, kind: int, body: bytes) -> None:
        size = struct.pack("<I", len(body) + 12)
        self._file.write(struct.pack("<I", kind) + size + body + size)
