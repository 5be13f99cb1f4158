"""Forward error correction: its delay, and the frames that it still loses to independent bit errors."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, assert_never

from fabriclab.core.units import NS, wire_time
from fabriclab.model.settings import Fec

_SYMBOL_BITS = 10


class _Code(NamedTuple):
    """The Reed-Solomon code RS(n, k), which corrects t symbols of a codeword."""

    n: int
    k: int
    t: int
    # The codewords that are sent, and thrown away, together.
    interleaved: int
    # Assumed, so that the whole delay falls among the usual figures.
    decoding_ps: int


_RS272 = _Code(n=272, k=257, t=7, interleaved=1, decoding_ps=30 * NS)
# Also known as KP4.
_RS544 = _Code(n=544, k=514, t=15, interleaved=2, decoding_ps=50 * NS)


def latency(fec: Fec, rate: int) -> int:
    """The wire runs faster than `rate` by the code's overhead, so only the data symbols take time."""
    code = _code_of(fec)
    if code is None:
        return 0
    block_bytes = code.interleaved * code.k * _SYMBOL_BITS // 8
    return code.decoding_ps + wire_time(block_bytes, rate)


def frame_loss(fec: Fec, ber: float, size: int) -> float:
    """The chance that a frame of `size` bytes is lost, at this bit error rate before FEC."""
    code = _code_of(fec)
    if code is None:
        return _any_of(ber, 8 * size)
    codewords = 8 * size / (_SYMBOL_BITS * code.k) + code.interleaved
    return _any_of(_uncorrectable(code, ber), codewords)


@functools.cache
def _code_of(fec: Fec) -> _Code | None:
    match fec:
        case Fec.NONE:
            return None
        case Fec.RS272:
            return _RS272
        case Fec.RS544:
            return _RS544
        case _:
            assert_never(fec)


@functools.lru_cache(maxsize=256)
def _uncorrectable(code: _Code, ber: float) -> float:
    """The chance of more than t bad symbols. It is summed itself, since 1 less the rest would round to 0."""
    bad = _any_of(ber, _SYMBOL_BITS)
    n = code.n
    tail = sum(math.comb(n, i) * bad**i * (1 - bad) ** (n - i) for i in range(code.t + 1, n + 1))
    return min(1, tail)


def _any_of(chance: float, tries: float) -> float:
    """The chance that at least one of these independent tries hits."""
    return 1 if chance >= 1 else -math.expm1(tries * math.log1p(-chance))
