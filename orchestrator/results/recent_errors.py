"""The recent part of the FEC counters of one job, so that a link's BER falls once its optic is replaced."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.link.fec_counters import pre_fec_ber
from fabriclab.model.readings import PortReading

# That is 257 us at 400 Gb/s, and thirty times what it takes to tell the BER of a dying optic.
_WINDOW_CODEWORDS = 20_000


class RecentErrors:
    def __init__(self) -> None:
        # By channel, the readings with which the last whole window and the present one began.
        self._marks: dict[int, tuple[PortReading, PortReading]] = {}

    def note(self, ports: Iterable[PortReading]) -> None:
        for port in ports:
            _, present = self._marks_of(port)
            if port.fec_codewords - present.fec_codewords >= _WINDOW_CODEWORDS:
                self._marks[port.channel] = (present, port)

    def ber(self, port: PortReading) -> float:
        """It is 0 if too few errors tell it."""
        earlier, _ = self._marks_of(port)
        since = PortReading(
            port.channel,
            fec=port.fec,
            fec_corrected=port.fec_corrected - earlier.fec_corrected,
            fec_symbols=port.fec_symbols - earlier.fec_symbols,
            fec_uncorrectable=port.fec_uncorrectable - earlier.fec_uncorrectable,
        )
        return pre_fec_ber(since) or 0.0

    def _marks_of(self, port: PortReading) -> tuple[PortReading, PortReading]:
        """A device that has restarted counts from 0 again."""
        start = PortReading(port.channel)
        earlier, present = self._marks.get(port.channel, (start, start))
        has_restarted = port.fec_codewords < present.fec_codewords or port.fec_symbols < present.fec_symbols
        return (start, start) if has_restarted else (earlier, present)
