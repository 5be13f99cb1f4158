"""The counters of the FEC decoder at the far end of one direction of a cable.

A link with light carries codewords all the time, with idles in them where there is no frame. That is tens of
millions a second, so they are not events. The counts are worked out when somebody reads them, for the
*stretch* of time since the link last changed, and cost a frame nothing.

A stretch is cut into blocks of codewords, each twice as long as the one before. One multinomial draw gives a
block's histogram of bad symbols, and a block that is under way counts by its share. So a counter never falls,
and does not depend on when or how often it was read. The draws have a random stream of their own.

Codewords that cannot be corrected are drawn here only for the idle time. Those under frames are the ones by
which `Impairments` has lost frames, so no frame is lost to bit errors while that counter stands at 0.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from fabriclab.core.rng import generator
from fabriclab.core.units import SECOND
from fabriclab.link import fec
from fabriclab.model.device import NetworkContext
from fabriclab.model.readings import PortReading, summed_histograms
from fabriclab.model.settings import LinkSettings

_FIRST_BLOCK = 64
# numpy draws from at most 63 bits' worth of codewords at once.
_LONGEST_BLOCK = 2**62
# The BER is inferred from the bad symbols that share a codeword with another. With this many, chance takes a
# healthy link for a dying one in fewer than one reading in a hundred million.
_LEAST_FURTHER_SYMBOLS = 20


class FecCounters:
    def __init__(self, context: NetworkContext, name: str, reading: PortReading) -> None:
        """`reading` is the port's own, which gets the counts of each stretch that has ended."""
        self._context = context
        self._name = name
        self._reading = reading
        self._link: LinkSettings | None = None
        self._since = 0
        self._sent_before = 0
        self._uncorrectable_under_frames = 0.0

    def follow(self, link: LinkSettings | None) -> None:
        """Starts a new stretch if the link has changed. None is for a link with no light."""
        if link == self._link:
            return
        self.add_to(self._reading)
        self._link = link
        self._since = self._context.queue.now
        self._sent_before = self._reading.sent_bytes
        self._uncorrectable_under_frames = 0.0

    def on_lost(self, size: int, frames: int) -> None:
        """Bit errors have lost frames of `size` bytes.

        Neighbouring frames share codewords, so each counts for the bad ones in its own bytes, on average.
        """
        link = self._link
        if link and (code := fec.code_of(link.fec)):
            expected = 8 * size / code.data_bits * fec.uncorrectable(code, link.ber)
            self._uncorrectable_under_frames += frames * expected / fec.frame_loss(link.fec, link.ber, size)

    def add_to(self, reading: PortReading) -> None:
        """Adds the counts of the present stretch."""
        link = self._link
        if link is None or (code := fec.code_of(link.fec)) is None:
            return
        bits = (self._context.queue.now - self._since) * link.rate // SECOND
        codewords = bits // code.data_bits
        reading.fec = link.fec
        reading.fec_codewords += codewords
        if not (link.ber and codewords):
            return
        busy_bits = 8 * (self._reading.sent_bytes - self._sent_before)
        idle_codewords = max(0, bits - busy_bits) // code.data_bits
        blocks = self._draw_blocks(code, link.ber, codewords)
        *corrected, _ = _counts_in_first(codewords, blocks)
        *_, uncorrectable = _counts_in_first(idle_codewords, blocks)
        while corrected and not corrected[-1]:
            corrected.pop()
        reading.fec_corrected += sum(corrected)
        reading.fec_symbols += sum(symbols * count for symbols, count in enumerate(corrected, start=1))
        reading.fec_uncorrectable += uncorrectable + math.ceil(self._uncorrectable_under_frames)
        reading.fec_histogram = summed_histograms(reading.fec_histogram, corrected)

    def _draw_blocks(self, code: fec.Code, ber: float, codewords: int) -> list[list[int]]:
        """For each block, its codewords with 1, 2, ... t bad symbols, with more, and with none."""
        sizes = [_FIRST_BLOCK]
        while sum(sizes) < codewords:
            sizes.append(min(2 * sizes[-1], _LONGEST_BLOCK))
        random = generator(self._context.fabric.seed, "fec", self._name, self._since)
        blocks: list[list[int]] = random.multinomial(sizes, _chances(code, ber)).tolist()
        return blocks


def pre_fec_ber(port: PortReading) -> float | None:
    """The BER while the link was erring, or None if too few errors tell it.

    An uncorrectable codeword counts with the fewest bad symbols that it can have had.
    """
    code = fec.code_of(port.fec)
    if code is None:
        return None
    codewords = port.fec_corrected + port.fec_uncorrectable
    symbols = port.fec_symbols + (code.t + 1) * port.fec_uncorrectable
    if symbols - codewords < _LEAST_FURTHER_SYMBOLS:
        return None
    return fec.inferred_ber(code, symbols, codewords)


@functools.lru_cache(maxsize=256)
def _chances(code: fec.Code, ber: float) -> np.ndarray:
    """In the order of a block's counts. Clean codewords come last, since numpy gives the last the rest."""
    corrected = [fec.chance_of_errors(code, ber, symbols) for symbols in range(1, code.t + 1)]
    chances = np.array([*corrected, fec.uncorrectable(code, ber), fec.chance_of_errors(code, ber, 0)])
    return np.asarray(chances / chances.sum())


def _counts_in_first(codewords: int, blocks: list[list[int]]) -> list[int]:
    """The counts of the bad ones among so many codewords from the start of the stretch."""
    parts = []
    for block in blocks:
        size = sum(block)
        if codewords < size:
            parts.append([(count * codewords + size // 2) // size for count in block])
            break
        parts.append(block)
        codewords -= size
    return list(summed_histograms(*parts)[:-1])
