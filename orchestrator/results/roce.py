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

_IPV4, _MAC_CONTROL, _UDP, _ROCE_PORT = 0x0800, 0x8808, 17, 4791
_WRITE_FIRST, _WRITE_MIDDLE, _WRITE_LAST, _WRITE_ONLY, _ACKNOWLEDGE = 0x06, 0x07, 0x08, 0x0A, 0x11
_UNRELIABLE = 0x20
_ACK_WITHOUT_CREDITS, _NAK_OF_SEQUENCE = 0x1F, 0x60
_ECN_CAPABLE, _CONGESTION_MET, _BECN = 2, 3, 0x40
# Queue pairs 0 and 1 are for management.
_FIRST_QUEUE_PAIR = 0x100
_CONTROL_PRIORITY, _LAST_PRIORITY = 6, 7
_PSN_MASK = _MSN_MASK = 2**24 - 1
_WORD_MASK = 2**32 - 1
_PAUSE_ADDRESS, _PAUSE_BY_PRIORITY, _QUANTUM_BYTES, _LEAST_BYTES = (
    bytes.fromhex("0180c2000001"),
    0x0101,
    64,
    60,
)
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


class Hop(NamedTuple):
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


def pause_packet(hop: Hop, traffic_class: int, duration: int) -> bytes:
    quanta, priority = [0] * (_LAST_PRIORITY + 1), _priority(traffic_class)
    quanta[priority] = min(0xFFFF, duration * 1024 // wire_time(1024 * _QUANTUM_BYTES, hop.rate))
    body = struct.pack("!HHH8H", _MAC_CONTROL, _PAUSE_BY_PRIORITY, 1 << priority, *quanta)
    return (_PAUSE_ADDRESS + _mac_of(hop.sender) + body).ljust(_LEAST_BYTES, b"\0")


def packet(hop: Hop, frame: Frame, mtu: int) -> bytes:
    transport = _transport(frame, mtu)
    udp = struct.pack("!HHH", 0xC000 | abs(frame.entropy) & 0x3FFF, _ROCE_PORT, 8 + len(transport) + 4)
    size, ends = 20 + 8 + len(transport) + 4, ip_of(frame.src) + ip_of(frame.dst)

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
    body, congestion, wants_answer = b"", 0, False
    if kind in (header.ACK, header.TRIMMED):
        is_nak = kind == header.TRIMMED or flags & header.GAP
        opcode, psn = _ACKNOWLEDGE, psn if is_nak else psn - 1
        syndrome = _NAK_OF_SEQUENCE if is_nak else _ACK_WITHOUT_CREDITS
        body = bytes([syndrome]) + (frame.messages_completed & _MSN_MASK).to_bytes(3)
        congestion = _BECN if flags & header.MARKED else 0
    elif kind == header.PROBE:
        opcode, body, wants_answer = _UNRELIABLE | _WRITE_ONLY, bytes(16), True
    else:
        is_last = index == frames - 1
        opcode = ((_WRITE_FIRST, _WRITE_ONLY), (_WRITE_MIDDLE, _WRITE_LAST))[index > 0][is_last]
        wants_answer = bool(flags & header.ACK_FRAME or (is_last and flags & header.ACK_MESSAGE))
        body = (b"" if index else _rdma_header(frame, frames, mtu)) + frame.payload
    padding, queue_pair = -len(body) % 4, _FIRST_QUEUE_PAIR + frame.src
    words = congestion << 24 | queue_pair, wants_answer << 31 | psn & _PSN_MASK
    return struct.pack("!BBHII", opcode, padding << 4, 0xFFFF, *words) + body + bytes(padding)


def _rdma_header(frame: Frame, frames: int, mtu: int) -> bytes:
    offset, transfer, size = 0, 0, frames * mtu if frames > 1 else len(frame.payload)
    try:
        envelope = _decode_envelope(frame.header[header.HEADER.size :])
        offset, transfer, size = (
            envelope.offset,
            envelope.transfer,
            min(size, envelope.size - envelope.offset),
        )
    except (msgspec.DecodeError, UnicodeError):
        # Loads, stores and what engines exchange have none, and a damaged one tells nothing.
        pass
    return struct.pack("!QII", offset % 2**64, transfer & _WORD_MASK, size & _WORD_MASK)
