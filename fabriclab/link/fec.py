"""Forward error correction: its delay, and the frames that it still loses to independent bit errors."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from fabriclab.core.units import NS, wire_time

_SYMBOL_BITS = 10


class _Code(NamedTuple):
    symbols: int
    data_symbols: int
    corrects: int
    # Codewords that are sent, and thrown away, together.
    interleaved: int
    # Assumed, so that the totals fall among the usual figures.
    decoding: int


CODES = {"rs272": _Code(272, 257, 7, 1, 30 * NS), "rs544": _Code(544, 514, 15, 2, 50 * NS)}


def latency(fec: str, rate: int) -> int:
    """The lanes run faster than `rate` by just the code's overhead."""
    code = CODES.get(fec)
    return (
        code.decoding + wire_time(code.interleaved * code.data_symbols * _SYMBOL_BITS // 8, rate)
        if code
        else 0
    )


def frame_loss(fec: str, ber: float, size: int) -> float:
    code = CODES.get(fec)
    if code is None:
        return _any_of(ber, 8 * size)
    return _any_of(
        _uncorrectable(code, ber), 8 * size / (_SYMBOL_BITS * code.data_symbols) + code.interleaved
    )


@functools.lru_cache(maxsize=256)
def _uncorrectable(code: _Code, ber: float) -> float:
    """The upper tail is summed itself, since 1 less the rest would round to 0."""
    bad = _any_of(ber, _SYMBOL_BITS)
    n = code.symbols
    return min(
        1, sum(math.comb(n, i) * bad**i * (1 - bad) ** (n - i) for i in range(code.corrects + 1, n + 1))
    )


def _any_of(chance: float, tries: float) -> float:
    return 1 if chance >= 1 else -math.expm1(tries * math.log1p(-chance))
