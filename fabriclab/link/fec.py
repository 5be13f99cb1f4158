"""Forward error correction: its delay, and the frames that it still loses to independent bit errors."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, assert_never

from fabriclab.core.units import NS, wire_time
from fabriclab.model.settings import Fec

_SYMBOL_BITS = 10
_BISECTIONS = 40


class Code(NamedTuple):
    """The Reed-Solomon code RS(n, k), which corrects t symbols of a codeword."""

    n: int
    k: int
    t: int
    # The codewords that are sent, and thrown away, together.
    interleaved: int
    # Assumed, so that the whole delay falls among the usual figures.
    decoding_ps: int

    @property
    def data_bits(self) -> int:
        return _SYMBOL_BITS * self.k


_RS272 = Code(n=272, k=257, t=7, interleaved=1, decoding_ps=30 * NS)
# Also known as KP4.
_RS544 = Code(n=544, k=514, t=15, interleaved=2, decoding_ps=50 * NS)


def latency(fec: Fec, rate: int) -> int:
    """The wire runs faster than `rate` by the code's overhead, so only the data symbols take time."""
    code = code_of(fec)
    if code is None:
        return 0
    block_bytes = code.interleaved * code.data_bits // 8
    return code.decoding_ps + wire_time(block_bytes, rate)


def frame_loss(fec: Fec, ber: float, size: int) -> float:
    """The chance that a frame of `size` bytes is lost, at this bit error rate before FEC."""
    code = code_of(fec)
    if code is None:
        return _any_of(ber, 8 * size)
    codewords = 8 * size / code.data_bits + code.interleaved
    return _any_of(uncorrectable(code, ber), codewords)


@functools.cache
def code_of(fec: Fec) -> Code | None:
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
def uncorrectable(code: Code, ber: float) -> float:
    """The chance of more than t bad symbols. It is summed itself, since 1 less the rest would round to 0."""
    return min(1, sum(chance_of_errors(code, ber, symbols) for symbols in range(code.t + 1, code.n + 1)))


def chance_of_errors(code: Code, ber: float, symbols: int) -> float:
    """The chance that a codeword has exactly this many bad symbols."""
    bad = _any_of(ber, _SYMBOL_BITS)
    return math.comb(code.n, symbols) * bad**symbols * (1 - bad) ** (code.n - symbols)


def inferred_ber(code: Code, bad_symbols: int, bad_codewords: int) -> float:
    """The bit error rate at which the codewords that have any bad symbol have this many between them.

    Clean codewords play no part, so the time before an optic went bad does not dilute the figure.
    """
    low = 0.0
    high = 1.0
    for _ in range(_BISECTIONS):
        ber = (low + high) / 2
        mean = code.n * _any_of(ber, _SYMBOL_BITS) / _any_of(ber, _SYMBOL_BITS * code.n)
        if mean * bad_codewords < bad_symbols:
            low = ber
        else:
            high = ber
    return low


def _any_of(chance: float, tries: float) -> float:
    """The chance that at least one of these independent tries hits."""
    return 1 if chance >= 1 else -math.expm1(tries * math.log1p(-chance))
