"""A frame as RoCEv2 would put it on Ethernet. docs/capture.md says how each field is filled."""

from __future__ import annotations

import struct
from typing import NamedTuple

import msgspec
from zlib_ng.zlib_ng import crc32

from fabriclab.core.units import wire_time
from fabriclab.model.frames import CONTROL_CLASS, Frame, checksum
from fabriclab.nodes.services.base.descriptors import Envelope
from fabriclab.transport import header

_IPV4 = 0x0800
_MAC_CONTROL = 0x8808
_UDP = 17
_ROCE_PORT = 4791
_WRITE_FIRST = 0x06
_WRITE_MIDDLE = 0x07
_WRITE_LAST = 0x08
_WRITE_ONLY = 0x0A
_ACKNOWLEDGE = 0x11
_UNRELIABLE = 0x20
_ACK_WITHOUT_CREDITS = 0x1F
_NAK_OF_SEQUENCE = 0x60
_ECN_CAPABLE = 2
_CONGESTION_MET = 3
_BECN = 0x40
# Queue pairs 0 and 1 are for management.
_FIRST_QUEUE_PAIR = 0x100
_CONTROL_PRIORITY = 6
_LAST_PRIORITY = 7
_PSN_MASK = _MSN_MASK = 2**24 - 1
_WORD_MASK = 2**32 - 1
_PAUSE_ADDRESS = bytes.fromhex("0180c2000001")
_PAUSE_BY_PRIORITY = 0x0101
_QUANTUM_BYTES = 64
_LEAST_BYTES = 60
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


class TappedChannel(NamedTuple):
    """One direction of a cable, by the addresses of its ends."""

    sender: int
    receiver: int
    rate: int


def ip_of(address: int) -> bytes:
    return bytes([10]) + (address + 1).to_bytes(3)


def _mac_of(address: int) -> bytes:
    return bytes([2, 0]) + ip_of(address)


def _priority(traffic_class: int) -> int:
    return _CONTROL_PRIORITY if traffic_class == CONTROL_CLASS else min(traffic_class, _LAST_PRIORITY)


def pause_packet(hop: TappedChannel, traffic_class: int, duration: int) -> bytes:
    quanta = [0] * (_LAST_PRIORITY + 1)
    priority = _priority(traffic_class)
    quanta[priority] = min(0xFFFF, duration * 1024 // wire_time(1024 * _QUANTUM_BYTES, hop.rate))
    body = struct.pack("!HHH8H", _MAC_CONTROL, _PAUSE_BY_PRIORITY, 1 << priority, *quanta)
    return (_PAUSE_ADDRESS + _mac_of(hop.sender) + body).ljust(_LEAST_BYTES, b"\0")


def packet(hop: TappedChannel, frame: Frame, mtu: int) -> bytes:
    transport = _transport(frame, mtu)
    udp = struct.pack("!HHH", 0xC000 | abs(frame.entropy) & 0x3FFF, _ROCE_PORT, 8 + len(transport) + 4)
    size = 20 + 8 + len(transport) + 4
    ends = ip_of(frame.src) + ip_of(frame.dst)

    def ip(service: int, hops_left: int, check: int) -> bytes:
        return struct.pack("!BBHHHBBH", 0x45, service, size, 0, 0x4000, hops_left, _UDP, check) + ends

    # The ICRC takes what switches may change as all ones.
    masked = (
        b"\xff" * 8 + ip(0xFF, 0xFF, 0xFFFF) + udp + b"\xff\xff" + transport[:4] + b"\xff" + transport[5:]
    )
    is_whole = checksum(frame.header, frame.payload) == frame.crc
    icrc = (crc32(masked) ^ (0 if is_whole else _WORD_MASK)).to_bytes(4, "little")
    ecn = _CONGESTION_MET if frame.marked else _ECN_CAPABLE * frame.is_data
    fields = _priority(frame.traffic_class) << 5 | ecn, max(1, 64 - frame.switches)
    check = -sum(struct.unpack("!10H", ip(*fields, 0))) % 0xFFFF
    ethernet = _mac_of(hop.receiver) + _mac_of(hop.sender) + _IPV4.to_bytes(2)
    return ethernet + ip(*fields, check) + udp + b"\0\0" + transport + icrc


def _transport(frame: Frame, mtu: int) -> bytes:
    """From the base transport header to the end of the padding."""
    kind, flags, _, psn, _, _, index, frames, _ = header.HEADER.unpack_from(frame.header)
    body = b""
    congestion = 0
    wants_answer = False
    if kind in (header.FrameKind.ACK, header.FrameKind.TRIMMED):
        is_nak = kind == header.FrameKind.TRIMMED or flags & header.GAP
        opcode = _ACKNOWLEDGE
        psn = psn if is_nak else psn - 1
        syndrome = _NAK_OF_SEQUENCE if is_nak else _ACK_WITHOUT_CREDITS
        body = bytes([syndrome]) + (frame.messages_completed & _MSN_MASK).to_bytes(3)
        congestion = _BECN if flags & header.MARKED else 0
    elif kind == header.FrameKind.PROBE:
        opcode = _UNRELIABLE | _WRITE_ONLY
        body = bytes(16)
        wants_answer = True
    else:
        is_last = index == frames - 1
        opcode = ((_WRITE_FIRST, _WRITE_ONLY), (_WRITE_MIDDLE, _WRITE_LAST))[index > 0][is_last]
        wants_answer = bool(flags & header.ACK_FRAME or (is_last and flags & header.ACK_MESSAGE))
        body = (b"" if index else _rdma_header(frame, frames, mtu)) + frame.payload
    padding = -len(body) % 4
    queue_pair = _FIRST_QUEUE_PAIR + frame.src
    words = congestion << 24 | queue_pair, wants_answer << 31 | psn & _PSN_MASK
    return struct.pack("!BBHII", opcode, padding << 4, 0xFFFF, *words) + body + bytes(padding)


def _rdma_header(frame: Frame, frames: int, mtu: int) -> bytes:
    offset = 0
    transfer = 0
    size = frames * mtu if frames > 1 else len(frame.payload)
    try:
        envelope = _decode_envelope(frame.header[header.HEADER.size :])
        offset = envelope.offset
        transfer = envelope.transfer
        size = min(size, envelope.size - envelope.offset)
    except (msgspec.DecodeError, UnicodeError):
        # Loads, stores and what engines exchange have none, and a damaged one tells nothing.
        pass
    return struct.pack("!QII", offset % 2**64, transfer & _WORD_MASK, size & _WORD_MASK)
