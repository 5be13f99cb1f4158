"""A frame as RoCEv2 would put it on Ethernet. docs/capture.md says how each field is filled."""

from __future__ import annotations

import struct
from typing import NamedTuple

import msgspec
from zlib_ng.zlib_ng import crc32

from fabriclab.core.payload import real_bytes
from fabriclab.core.units import wire_time
from fabriclab.model.frames import CONTROL_CLASS, Frame, checksum
from fabriclab.nodes.services.base.descriptors import Envelope
from fabriclab.nodes.services.base.failover import Label
from fabriclab.transport import header

# Ethernet, and priority flow control (IEEE 802.1Qbb).
_ETHERTYPE_IPV4 = 0x0800
_ETHERTYPE_MAC_CONTROL = 0x8808
_MIN_FRAME_BYTES = 60
_PFC_ADDRESS = bytes.fromhex("0180c2000001")
_PFC_OPCODE = 0x0101
_QUANTUM_BYTES = 64
_MAX_QUANTA = 0xFFFF
_CONTROL_PRIORITY = 6
_LAST_PRIORITY = 7

# IPv4 and UDP, with the codepoints of ECN (RFC 3168).
_IP_HEADER_BYTES = 20
_VERSION_AND_IHL = 0x45
_DONT_FRAGMENT = 0x4000
_INITIAL_TTL = 64
_PROTOCOL_UDP = 17
_NOT_ECT = 0
_ECT_0 = 2
_CE = 3
_UDP_HEADER_BYTES = 8
_NO_UDP_CHECKSUM = bytes(2)
_FIRST_DYNAMIC_PORT = 0xC000
_ENTROPY_MASK = 0x3FFF
_ROCE_PORT = 4791

# InfiniBand's base transport header (BTH), and the extended headers of an ACK (AETH) and a write (RETH).
_WRITE_FIRST = 0x06
_WRITE_MIDDLE = 0x07
_WRITE_LAST = 0x08
_WRITE_ONLY = 0x0A
_ACKNOWLEDGE = 0x11
_UNRELIABLE_CONNECTION = 0x20
_DEFAULT_P_KEY = 0xFFFF
_BECN = 0x40
_ACK_REQUEST = 1 << 31
# Queue pairs 0 and 1 are for management.
_FIRST_QUEUE_PAIR = 0x100
# The stride is above every address. The count of numbers is odd, so all of them come before any repeats.
_QUEUE_PAIR_STRIDE = 0x20000
_QUEUE_PAIRS = 0xFFFFFF - _FIRST_QUEUE_PAIR
_PSN_MASK = 2**24 - 1
_ACK_WITHOUT_CREDITS = 0x1F
_NAK_PSN_SEQUENCE_ERROR = 0x60
_MSN_MASK = 2**24 - 1
_RETH_BYTES = 16
_ICRC_BYTES = 4
_WORD_MASK = 2**32 - 1

_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_label = msgspec.msgpack.Decoder(Label).decode


class TappedChannel(NamedTuple):
    """One direction of a cable, by the addresses of its ends."""

    sender: int
    receiver: int
    rate: int
    # The transport's, on this cable's network.
    mtu: int
    # Where xPUs may relay, each descriptor is inside a label.
    has_labels: bool


def ip_of(address: int) -> bytes:
    return bytes([10]) + (address + 1).to_bytes(3)


def _mac_of(address: int) -> bytes:
    return bytes([2, 0]) + ip_of(address)


def _priority(traffic_class: int) -> int:
    return _CONTROL_PRIORITY if traffic_class == CONTROL_CLASS else min(traffic_class, _LAST_PRIORITY)


def pause_packet(hop: TappedChannel, traffic_class: int, duration: int) -> bytes:
    quanta = [0] * (_LAST_PRIORITY + 1)
    priority = _priority(traffic_class)
    # The time of many quanta is taken, since that of one would be rounded to a whole picosecond.
    quanta[priority] = min(_MAX_QUANTA, duration * 1024 // wire_time(1024 * _QUANTUM_BYTES, hop.rate))
    body = struct.pack("!HHH8H", _ETHERTYPE_MAC_CONTROL, _PFC_OPCODE, 1 << priority, *quanta)
    return (_PFC_ADDRESS + _mac_of(hop.sender) + body).ljust(_MIN_FRAME_BYTES, b"\0")


def packet(hop: TappedChannel, frame: Frame) -> bytes:
    transport = _transport(hop, frame)
    udp_length = _UDP_HEADER_BYTES + len(transport) + _ICRC_BYTES
    source_port = _FIRST_DYNAMIC_PORT | (abs(frame.entropy) & _ENTROPY_MASK)
    udp = struct.pack("!HHH", source_port, _ROCE_PORT, udp_length)

    def ip_header(*, tos: int, ttl: int, ip_checksum: int) -> bytes:
        first_word = struct.pack("!BBH", _VERSION_AND_IHL, tos, _IP_HEADER_BYTES + udp_length)
        second_word = struct.pack("!HH", 0, _DONT_FRAGMENT)
        third_word = struct.pack("!BBH", ttl, _PROTOCOL_UDP, ip_checksum)
        return first_word + second_word + third_word + ip_of(frame.src) + ip_of(frame.dst)

    # The ICRC takes as all ones the fields that switches may change, and 8 bytes that stand for the LRH.
    masked_ip = ip_header(tos=0xFF, ttl=0xFF, ip_checksum=0xFFFF)
    masked_transport = transport[:4] + b"\xff" + transport[5:]
    icrc = crc32(b"\xff" * 8 + masked_ip + udp + b"\xff\xff" + masked_transport)
    is_damaged = checksum(frame.header, frame.payload) != frame.crc
    if is_damaged:
        icrc ^= _WORD_MASK

    tos = (_priority(frame.traffic_class) << 5) | _ecn(frame)
    ttl = max(1, _INITIAL_TTL - frame.switches)
    ip_checksum = -sum(struct.unpack("!10H", ip_header(tos=tos, ttl=ttl, ip_checksum=0))) % 0xFFFF
    ip = ip_header(tos=tos, ttl=ttl, ip_checksum=ip_checksum)
    ethernet = _mac_of(hop.receiver) + _mac_of(hop.sender) + _ETHERTYPE_IPV4.to_bytes(2)
    return ethernet + ip + udp + _NO_UDP_CHECKSUM + transport + icrc.to_bytes(_ICRC_BYTES, "little")


def _ecn(frame: Frame) -> int:
    if frame.marked:
        return _CE
    return _ECT_0 if frame.is_data else _NOT_ECT


def _transport(hop: TappedChannel, frame: Frame) -> bytes:
    """The packet from its BTH to the end of its padding."""
    kind, flags, _, psn, _, _, index, frames, _ = header.HEADER.unpack_from(frame.header)
    becn = 0
    wants_ack = False
    if kind in (header.FrameKind.ACK, header.FrameKind.TRIMMED):
        opcode = _ACKNOWLEDGE
        if kind == header.FrameKind.TRIMMED or flags & header.GAP:
            syndrome = _NAK_PSN_SEQUENCE_ERROR
        else:
            syndrome = _ACK_WITHOUT_CREDITS
            # The transport names the first PSN that is missing, and RoCE the last that has arrived.
            psn -= 1
        body = bytes([syndrome]) + (frame.messages_completed & _MSN_MASK).to_bytes(3)
        becn = _BECN if flags & header.MARKED else 0
    elif kind == header.FrameKind.PROBE:
        opcode = _UNRELIABLE_CONNECTION | _WRITE_ONLY
        body = bytes(_RETH_BYTES)
        wants_ack = True
    else:
        is_first = index == 0
        is_last = index == frames - 1
        opcode = _write_opcode(is_first=is_first, is_last=is_last)
        wants_ack = bool(flags & header.ACK_FRAME or (is_last and flags & header.ACK_MESSAGE))
        body = (_reth(hop, frame, frames) if is_first else b"") + real_bytes(frame.payload)
    padding = -len(body) % 4
    queue_pair = _queue_pair(frame)
    ack_request = _ACK_REQUEST if wants_ack else 0
    bth = struct.pack("!BBH", opcode, padding << 4, _DEFAULT_P_KEY)
    bth += struct.pack("!II", (becn << 24) | queue_pair, ack_request | (psn & _PSN_MASK))
    return bth + body + bytes(padding)


def _queue_pair(frame: Frame) -> int:
    """The field has 24 bits, so between two devices the numbers repeat after 16 million queue pairs."""
    return _FIRST_QUEUE_PAIR + (frame.src + _QUEUE_PAIR_STRIDE * frame.queue_pair) % _QUEUE_PAIRS


def _write_opcode(*, is_first: bool, is_last: bool) -> int:
    if is_first:
        return _WRITE_ONLY if is_last else _WRITE_FIRST
    return _WRITE_LAST if is_last else _WRITE_MIDDLE


def _reth(hop: TappedChannel, frame: Frame, frames: int) -> bytes:
    offset = 0
    transfer = 0
    size = frames * hop.mtu if frames > 1 else len(frame.payload)
    try:
        descriptor = frame.header[header.HEADER.size :]
        if hop.has_labels:
            descriptor = _decode_label(descriptor).descriptor
        envelope = _decode_envelope(descriptor)
        offset = envelope.offset
        transfer = envelope.transfer
        size = min(size, envelope.size - envelope.offset)
    except (msgspec.DecodeError, UnicodeError):
        # Loads, stores and the engines' frames have no envelope, and a damaged one tells nothing.
        pass
    return struct.pack("!QII", offset % 2**64, transfer & _WORD_MASK, size & _WORD_MASK)
