"""The parts from which each kind of job estimates the memory that it needs.

The constants are peaks that were measured in one process, rounded up.
"""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.numerics.dtypes import item_size

COPIES_OF_TENSORS = 4
# A connection in one direction has a sender and a receiver. Replies and ACKs make it go both ways.
BYTES_PER_CONNECTION = 11 * 2**10
# A message takes this much beside its payload, while it is in flight.
BYTES_PER_MESSAGE = 4 * 2**10
_BYTES_PER_MULTICAST_COPY = 2 * 2**10
# Each expert that a token chooses takes this much, whatever the token's size.
_BYTES_PER_ROUTE = 2**10


class MemoryNeeds(NamedTuple):
    """All are in bytes."""

    tensors: int = 0
    # Connections, and the messages that are in flight.
    traffic: int = 0
    # Processes that the job starts beside the workers.
    processes: int = 0
    # The part of `tensors` that stays where they have no elements: the routes of MoE tokens.
    routes: int = 0


def traffic_bytes(collective: Collective, algo: str | None, ranks: int, calls_at_once: int = 1) -> int:
    pairs = ranks * (ranks - 1)
    if algo == IN_SWITCH:
        does_every_rank_multicast = collective.moves_data and not (collective.reduces or collective.is_rooted)
        return pairs * _BYTES_PER_MULTICAST_COPY if does_every_rank_multicast else 0
    if not collective.is_rooted and (collective.is_personalised or algo == "direct"):
        return pairs * (BYTES_PER_CONNECTION + calls_at_once * BYTES_PER_MESSAGE)
    # A ring has two neighbours. The other algorithms, and every barrier, double the distance each step.
    is_plain_ring = algo == "ring" and collective.moves_data and not collective.is_rooted
    peers = 2 if is_plain_ring else 2 * ranks.bit_length()
    return min(pairs, ranks * peers) * BYTES_PER_CONNECTION + ranks * calls_at_once * BYTES_PER_MESSAGE


def token_bytes(*, tokens: int, hidden: int, top_k: int, dtype: str) -> int:
    """A token and its copy for each expert are held three times in their own type, and checked in fp32."""
    per_copy = hidden * (3 * item_size(dtype) + item_size("fp32"))
    return tokens * (top_k + 1) * per_copy + route_bytes(tokens=tokens, top_k=top_k)


def route_bytes(*, tokens: int, top_k: int) -> int:
    return tokens * top_k * _BYTES_PER_ROUTE
