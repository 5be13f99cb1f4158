"""The kinds of constant that a built-in controller lets a topology set.

A controller lists its own. Its keys under `transport`, their checks and the JSON Schema follow from the list.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import real_number, whole_number
from fabriclab.core.units import NS, SECOND, parse_clock_time, parse_rate, shown
from fabriclab.model.settings import Amount
from fabriclab.transport.congestion.controller import NetworkPath

# Smaller steps and shorter intervals would only have a controller spin.
_LEAST_RATE = 10**6
_LEAST_PERCENT = 0.0001
_LEAST_TIME = 10 * NS
_MOST_TIME = SECOND
_LEAST_RTTS = 0.01
_MOST_RTTS = 10_000


@dataclass(frozen=True)
class Number:
    """One with no unit. It may be written as a fraction, such as 1/256."""

    default: float
    least: float
    most: float
    help: str

    def parse(self, value: object) -> Amount:
        return Amount(real_number(value, self.least, self.most), is_relative=False)

    def scale(self, path: NetworkPath) -> float:
        """What the default, and any relative amount, is a multiple of."""
        return 1


class Count(Number):
    def parse(self, value: object) -> Amount:
        return Amount(whole_number(value, int(self.least), int(self.most)), is_relative=False)


@dataclass(frozen=True)
class Rate:
    """In bits per second, or as a share of the line rate, as the default is."""

    default: float
    help: str

    def parse(self, value: object) -> Amount:
        text = value.strip() if isinstance(value, str) else ""
        try:
            if text.endswith("%"):
                percent = real_number(text.removesuffix("%"), _LEAST_PERCENT, 100)
                return Amount(percent / 100, is_relative=True)
            rate = parse_rate(value)
        except ConfigError:
            rate = 0
        if rate < _LEAST_RATE:
            raise ConfigError(
                f"expected a rate of 1Mbps or more, or {_LEAST_PERCENT}% to 100% of the line rate, "
                f"such as 40Mbps or 1%, not {shown(value)}"
            )
        return Amount(rate, is_relative=False)

    def scale(self, path: NetworkPath) -> float:
        return path.rate


@dataclass(frozen=True)
class Time:
    """In seconds, or in base RTTs, as the default is."""

    default: float
    help: str

    def parse(self, value: object) -> Amount:
        text = value.strip() if isinstance(value, str) else ""
        try:
            if in_rtts := re.fullmatch(r"(?i)(.*)rtts?", text):
                return Amount(real_number(in_rtts[1], _LEAST_RTTS, _MOST_RTTS), is_relative=True)
            time = parse_clock_time(value)
        except ConfigError:
            time = 0
        if not _LEAST_TIME <= time <= _MOST_TIME:
            raise ConfigError(
                f"expected a time from 10ns to 1s, or {_LEAST_RTTS} to {_MOST_RTTS:,} round trips, "
                f"such as 55us or 3rtt, not {shown(value)}"
            )
        return Amount(time / SECOND, is_relative=False)

    def scale(self, path: NetworkPath) -> float:
        return path.round_trip


Constant = Number | Rate | Time
