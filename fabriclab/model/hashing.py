"""How a connection's label picks one of several equally good ports. Frames and flows both go by it."""

from __future__ import annotations

from fabriclab.core.rng import stable_hash

# RoCEv2 takes a flow's UDP source port from this range.
_FIRST_SOURCE_PORT = 0xC000
_SOURCE_PORTS = 0x4000


def flow_label(seed: int, source: int, target: int, moves: int) -> int:
    """For ECMP, like a UDP source port. A connection that has left `moves` silent paths has another."""
    return _FIRST_SOURCE_PORT + (stable_hash(seed, source, target) + moves) % _SOURCE_PORTS


def pinned_label(moves: int) -> int:
    """It is negative, and says how far each switch moves the path on."""
    return -1 - moves


def pinned_place(label: int, in_port: int, ports: int) -> int:
    moves = -1 - label
    return (in_port + moves) % ports


def hash_seed_of(seed: int, switch: str, given: int | None) -> int:
    return stable_hash(seed, switch) if given is None else given


def hashed_place(hash_seed: int, source: int, target: int, label: int, ports: int) -> int:
    return stable_hash(hash_seed, source, target, label) % ports
