"""Sets of xPUs as integers with one bit for each, which makes unions cheap on the largest fabrics."""

from __future__ import annotations

from collections.abc import Iterable


def bitset_of(xpus: Iterable[int]) -> int:
    bits = 0
    for xpu in xpus:
        bits |= 1 << xpu
    return bits


def full_bitset(xpus: int) -> int:
    return (1 << xpus) - 1


def lowest_in(bitset: int) -> int:
    return (bitset & -bitset).bit_length() - 1
