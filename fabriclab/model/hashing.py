"""How a connection's label picks one of several equally good ports. Frames and flows both go by it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from fabriclab.core.rng import stable_hash
from fabriclab.model.channels import Whole

# RoCEv2 takes a flow's UDP source port from this range.
_FIRST_SOURCE_PORT = 0xC000
_SOURCE_PORTS = 0x4000
# The source ports of a peer's queue pairs are this far apart. It is odd, so none repeats before it must.
_SOURCE_PORT_STRIDE = 0x101
_HASH_BITS = 64


# A connection's choices.


def label_offset(seed: int, source: int, target: int) -> int:
    """Where in their range the labels from one NIC to another start."""
    return stable_hash(seed, source, target) % _SOURCE_PORTS


def hashed_label(offset: Whole, moves: Whole, queue_pair: Whole) -> Whole:
    """For ECMP, a UDP source port. A connection that has left `moves` silent paths has another."""
    place: Whole = (offset + moves + _SOURCE_PORT_STRIDE * queue_pair) % _SOURCE_PORTS
    return _FIRST_SOURCE_PORT + place


def pinned_label(moves: Whole) -> Whole:
    """It is negative, and says how far each switch moves the path on."""
    return -1 - moves


def pinned_shift(queue_pair: Whole, connections: Whole, ports: Whole) -> Whole:
    """Queue pairs that share traffic take neighbouring paths, once each of `ports` has one of them."""
    return queue_pair % connections // ports


def place_at_nic(nic: Whole, first_label: Whole, queue_pair: Whole, ports: Whole) -> Whole:
    """For queue pairs that keep to one port, and take the ports in turn. The label is that of the first."""
    return (nic + abs(first_label) + queue_pair) % ports


# A switch's choices.


def pinned_place(label: Whole, in_port: Whole, ports: Whole) -> Whole:
    return (in_port - 1 - label) % ports


def hash_seed_of(seed: int, switch: str, given: int | None) -> int:
    return stable_hash(seed, switch) if given is None else given


def hashed_place(
    hash_seed: int, source: int, target: int, label: int, ports: int, weights: Sequence[int] = ()
) -> int:
    """With `weights`, each port has a share of the hash's range, as in WCMP."""
    hashed = stable_hash(hash_seed, source, target, label)
    if not weights:
        return hashed % ports
    bounds = list(itertools.accumulate(weights))
    return bisect.bisect_right(bounds, (hashed * bounds[-1]) >> _HASH_BITS)
