"""Writes what crosses some cables as pcapng. The usual libraries' writers drop the nanoseconds."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Sequence
from typing import BinaryIO

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import NEVER, NS, format_size, format_time
from fabriclab.model.frames import Frame
from fabriclab.orchestrator.results.roce import TappedChannel, ip_of, packet, pause_packet
from fabriclab.orchestrator.topology.keys.patterns import match_channels
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_key
from fabriclab.runtime.protocol import Tapped

MAX_BYTES = 2**30

# These are named as in the pcapng specification.
_SECTION_HEADER_BLOCK = 0x0A0D0D0A
_INTERFACE_DESCRIPTION_BLOCK = 1
_NAME_RESOLUTION_BLOCK = 4
_ENHANCED_PACKET_BLOCK = 6
_BYTE_ORDER_MAGIC = 0x1A2B3C4D
_LINKTYPE_ETHERNET = 1
_IF_NAME = 2
_IF_SPEED = 8
_IF_TSRESOL = 9
_NRB_RECORD_IPV4 = 1
# A resolution is a negative power of ten.
_NANOSECONDS = bytes([9])
_OPT_ENDOFOPT = bytes(4)


def channels_to_capture(topology: Topology, links: str | Sequence[str]) -> list[int]:
    patterns = [links] if isinstance(links, str) else links
    if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
        raise ConfigError(f"expected a link such as nic0-sw0, or a list of them, not {links!r:.60}")
    wiring = topology.wiring
    channels = match_channels(wiring, list(patterns)) if patterns else []
    for network in sorted({wiring.network_of(wiring.sender(channel)) for channel in channels}):
        if topology.keys_of(network).transport.burst != 1:
            raise ConfigError(f"bursts do not move frame by frame; add --set {burst_key(network)}=1")
    return channels


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _option(code: int, value: bytes) -> bytes:
    return struct.pack("<HH", code, len(value)) + _padded(value)


def _time_and_channel(tapped: Tapped) -> tuple[int, int]:
    return tapped[:2]


class Capture:
    """Each direction of a cable is an interface. The file is the same in any placement."""

    def __init__(self, file: BinaryIO, topology: Topology, channels: list[int]) -> None:
        self.warnings: list[str] = []
        self._file = file
        wiring = topology.wiring
        self._waiting: list[Tapped] = []
        self._interfaces: dict[int, tuple[int, TappedChannel]] = {}
        # The format's version is 1.0, and the length of the section is not given.
        self._block(_SECTION_HEADER_BLOCK, struct.pack("<IHHq", _BYTE_ORDER_MAGIC, 1, 0, -1))
        for number, channel in enumerate(channels):
            hop = TappedChannel(
                sender=wiring.sender(channel),
                receiver=wiring.receiver(channel),
                rate=topology.links[channel].rate,
                mtu=topology.keys_at(channel).transport.mtu,
                has_labels=wiring.has_relays,
            )
            self._interfaces[channel] = number, hop
            options = _option(_IF_NAME, wiring.channel_name(channel).encode())
            options += _option(_IF_SPEED, struct.pack("<Q", hop.rate))
            options += _option(_IF_TSRESOL, _NANOSECONDS)
            self._block(
                _INTERFACE_DESCRIPTION_BLOCK,
                struct.pack("<HHI", _LINKTYPE_ETHERNET, 0, 0) + options + _OPT_ENDOFOPT,
            )
        names = (ip_of(address) + name.encode() + b"\0" for address, name in enumerate(wiring.names))
        self._block(
            _NAME_RESOLUTION_BLOCK,
            b"".join(_option(_NRB_RECORD_IPV4, each) for each in names) + _OPT_ENDOFOPT,
        )

    def add(self, tapped: list[Tapped]) -> None:
        if not self.warnings:
            self._waiting += tapped

    def write_before(self, end: int = NEVER) -> None:
        """Writes the frames that started before `end`. None of those may be added afterwards."""
        waiting = sorted(self._waiting, key=_time_and_channel)
        due = bisect.bisect_left(waiting, end, key=lambda each: each[0])
        self._waiting = waiting[due:]
        for time, channel, item in waiting[:due]:
            if self._file.tell() >= MAX_BYTES:
                self.warnings = [
                    f"the capture stops at {format_time(time)}, at its limit of {format_size(MAX_BYTES)}"
                ]
                self._waiting = []
                return
            number, hop = self._interfaces[channel]
            if isinstance(item, Frame):
                data = packet(hop, item)
            else:
                data = pause_packet(hop, item.traffic_class, item.value)
            time_high, time_low = divmod(time // NS, 2**32)
            head = struct.pack("<5I", number, time_high, time_low, len(data), len(data))
            self._block(_ENHANCED_PACKET_BLOCK, head + _padded(data))

    def _block(self, kind: int, body: bytes) -> None:
        size = struct.pack("<I", len(body) + 12)
        self._file.write(struct.pack("<I", kind) + size + body + size)
