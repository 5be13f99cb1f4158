"""Quantities as people write them. Inside, time is in picoseconds, size in bytes and rate in bits/s."""

from __future__ import annotations

import numbers
import re
from decimal import Decimal
from fractions import Fraction

from fabriclab.core.errors import ConfigError

NS = 10**3
US = 10**6
MS = 10**9
SECOND = 10**12
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
YEAR = 365 * DAY
# A run's clock is a 64-bit integer, which is full after 106 days. So this is as far as a run can go, and a
# later time stays in the orchestrator, whose integers have no bound.
MAX_TIME = 100 * DAY
NEVER = 2**63 - 1
# The delays along a path are added up, and the sum must fit the clock too.
_MAX_DELAY = 10 * DAY
# A failure rate of 0.1 FIT is a mean time of over a million years.
_MAX_YEARS = 10**9

_QUANTITY = re.compile(r"([+-]?(?:\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,3})?)\s*(\D*)")
_TIME_UNITS = {"ps": 1, "ns": NS, "us": US, "μs": US, "ms": MS, "s": SECOND, "min": MINUTE}
_TIME_UNITS |= {"nsec": NS, "usec": US, "msec": MS, "sec": SECOND, "h": HOUR, "d": DAY, "y": YEAR}
_TIME_UNITS |= {"hour": HOUR, "hours": HOUR, "day": DAY, "days": DAY, "year": YEAR, "years": YEAR}
_SIZE_UNIT = re.compile(r"(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE)
_RATE_UNIT = re.compile(r"([kKmMgGtT]?)(i?)(b|B|[bB]its?|[bB]ytes?)(?:ps|/s|/sec)")
# As ports are named: 100G, 100Gb, 100GE, 100GbE, 1.6T. These count bits.
_PORT_SPEED = re.compile(r"([kKmMgGtT])(?:b|bit|b?[eE]|BE|igE?)?")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
# In millimetres.
_LENGTH_UNITS = {"mm": 1, "cm": 10, "m": 1000, "km": 10**6}
_MAX_LENGTH = 100_000 * _LENGTH_UNITS["km"]
# How long one byte lasts at 1 bit/s.
_BYTE_TIME = 8 * SECOND


def parse_time(value: object) -> int:
    """A time of any length. One that a device is told needs `parse_clock_time` or `parse_delay`."""
    amount, unit = _split(value, "a time", "100ns or 1.5us")
    if not unit and amount:
        raise ConfigError(f"{value} has no unit; write a time such as {value}ns or {value}us")
    scale = _TIME_UNITS.get(unit.casefold() or "s")
    if scale is None:
        raise ConfigError(f"'{unit}' is not a unit of time; use ps, ns, us, ms, s, min, h, d or y")
    if amount * scale > _MAX_YEARS * YEAR:
        raise ConfigError(f"{value} is too long; the limit is {_MAX_YEARS:,} years")
    return round(amount * scale)


def parse_clock_time(value: object) -> int:
    """A time that a device counts, such as a timeout."""
    return _time_up_to(MAX_TIME, value, "a run lasts for")


def parse_delay(value: object) -> int:
    """A time that one part takes to pass something on."""
    return _time_up_to(_MAX_DELAY, value, "one part's delay is")


def _time_up_to(limit: int, value: object, what: str) -> int:
    time = parse_time(value)
    if time > limit:
        raise ConfigError(f"{value} is too long; {what} at most {limit // DAY} days")
    return time


def parse_size(value: object) -> int:
    amount, unit = _split(value, "a size", "4096 or 64KiB")
    match = _SIZE_UNIT.fullmatch(unit)
    if not match or unit in ("Kb", "Mb", "Gb", "Tb"):
        raise ConfigError(f"'{unit}' is not a unit of size; use B, KB, KiB, MB, MiB, GB or GiB")
    prefix, binary, suffix = match.groups()
    # A bare prefix, as in 64K, is binary, as it is in nccl-tests.
    size = amount * _multiplier(prefix, is_binary=bool(binary or not suffix))
    if size.denominator != 1 and not prefix:
        raise ConfigError(f"{value} is not a whole number of bytes; round it, or add a unit such as MiB")
    if size > 2**50:
        raise ConfigError(f"{value} is too large; the limit is 1024 TiB")
    return round(size)


def parse_rate(value: object) -> int:
    amount, unit = _split(value, "a rate", "400Gbps or 50GB/s")
    if not unit and amount:
        raise ConfigError(f"{value} has no unit; write a rate such as 400Gbps or 50GB/s")
    if port_speed := _PORT_SPEED.fullmatch(unit):
        unit = f"{port_speed[1]}bps"
    if re.fullmatch(r"[KMGT]?B(PS|/S)", unit):
        raise ConfigError(
            f"in capitals, '{unit}' could be bits or bytes; use Gbps for bits or GB/s for bytes"
        )
    match = _RATE_UNIT.fullmatch(unit or "bps")
    if not match:
        raise ConfigError(f"'{unit}' is not a unit of rate; use Gbps for bits or GB/s for bytes")
    prefix, binary, word = match.groups()
    bits = 8 if word == "B" or word.lower().startswith("byte") else 1
    rate = round(amount * bits * _multiplier(prefix, is_binary=bool(binary)))
    if not 10**3 <= rate <= 10**18:
        raise ConfigError(f"{value} is out of range; a rate lies between 1kbps and 1e6Tbps")
    return rate


def parse_operation_rate(value: object) -> int:
    amount, unit = _split(value, "a rate of operations", "100TFLOPS")
    match = re.fullmatch(r"([kmgt]?|p)flop(?:s|/s|s/s)?", unit.lower())
    if not match:
        raise ConfigError(f"{value} has no unit that is known; write it like 100TFLOPS or 500GFLOPS")
    rate = round(amount * _multiplier(match[1], is_binary=False))
    if not 10**6 <= rate <= 10**18:
        raise ConfigError(f"{value} is out of range; it lies between 1MFLOPS and 1000PFLOPS")
    return rate


def parse_tflops(value: object) -> float:
    """A bare number counts TFLOPS, and any other rate of operations needs its unit."""
    _, unit = _split(value, "a number of TFLOPS", "500 or 1.2PFLOPS")
    return parse_operation_rate(value if unit else f"{value}TFLOPS") / 10**12


def parse_length(value: object) -> int:
    """In millimetres."""
    amount, unit = _split(value, "a length", "3m or 2km")
    if not unit and not amount:
        return 0
    scale = _LENGTH_UNITS.get(unit.lower())
    if scale is None or amount * scale > _MAX_LENGTH:
        raise ConfigError(f"{value} is not a length of up to 100,000km; write it with mm, cm, m or km")
    return round(amount * scale)


def parse_probability(value: object) -> float:
    amount, unit = _split(value, "a probability", "0.001 or 0.1%")
    if unit == "%":
        amount /= 100
    if unit not in ("", "%") or amount > 1:
        raise ConfigError(f"{value} is not a probability; write 0 to 1, or a percentage such as 2%")
    return float(amount)


def shown(value: object) -> str:
    """A short form for a message."""
    try:
        return f"{value!r:.60}"
    except ValueError:
        # Python refuses to print an integer of thousands of digits.
        return "a number of thousands of digits"


def _multiplier(prefix: str | None, *, is_binary: bool) -> int:
    base = 1024 if is_binary else 1000
    return int(base ** _POWERS[(prefix or "").lower()])


def _split(value: object, kind: str, example: str) -> tuple[Fraction, str]:
    """The number and the unit. `kind` and `example` are for the error."""
    text = ""
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        text = shown(value) if isinstance(value, int) else str(value).strip()
    match = _QUANTITY.fullmatch(text)
    if not match:
        what = "an empty value" if value in (None, "") else shown(value)
        if re.search(r"\d,\d", text):
            example += ", with a decimal point and no thousands separator"
        raise ConfigError(f"{what} is not {kind}; write it like {example}")
    amount = Fraction(match[1].replace("_", ""))
    if amount < 0:
        raise ConfigError(f"{value} is negative; {kind} is 0 or more")
    return amount, "".join(match[2].split())


def wire_time(size: int, rate: int) -> int:
    """Picoseconds that `size` bytes last at `rate`, rounded up so that nothing takes no time."""
    return -(-size * _BYTE_TIME // rate)


def format_time(ps: float) -> str:
    long_units = (("y", YEAR), ("d", DAY), ("h", HOUR))
    return _scaled(ps, (*long_units, ("s", SECOND), ("ms", MS), ("us", US), ("ns", NS)))


def format_size(size: float) -> str:
    return _scaled(size, (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)))


def format_rate(rate: float) -> str:
    return _scaled(rate, (("Tb/s", 10**12), ("Gb/s", 10**9), ("Mb/s", 10**6), ("kb/s", 10**3)))


def _scaled(amount: float, units: tuple[tuple[str, int], ...]) -> str:
    """In the first unit that it fills, or else in the last."""
    filled = ((name, scale) for name, scale in units if amount >= scale)
    name, scale = next(filled, units[-1])
    return f"{amount / scale:.3f}".rstrip("0").rstrip(".") + f" {name}"


def exact_time(ps: int) -> str:
    """A form for a file, which parses to the same time again."""
    if ps and ps % HOUR == 0:
        return _exactly(ps, ("y", YEAR), ("d", DAY), ("h", HOUR))
    return _exactly(ps, ("us", US), ("ns", NS))


def exact_rate(rate: int) -> str:
    return _exactly(rate, ("Gbps", 10**9), ("GiB/s", 2**33), ("Mbps", 10**6), ("bps", 1))


def _exactly(amount: int, *units: tuple[str, int]) -> str:
    """In the first unit that it fills with no more than three decimals, or else in the last."""
    for name, scale in units:
        if amount >= scale and amount * 1000 % scale == 0:
            return f"{Decimal(amount) / scale:f}{name}"
    name, scale = units[-1]
    return f"{Decimal(amount) / scale:f}{name}"
