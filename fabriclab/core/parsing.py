"""Parses a value that a user gave, and names the option at fault in the error."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator

from fabriclab.core.errors import ConfigError, DoesNotDivide
from fabriclab.core.units import shown

# Gives an option's name as the user wrote it: a flag, a keyword, or a key with its file and line.
Spelling = Callable[[str], str]


@contextlib.contextmanager
def option(name: str) -> Iterator[None]:
    """Names the option in an error raised inside."""
    try:
        yield
    except DoesNotDivide as error:
        raise DoesNotDivide(f"{name}: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def whole_number(value: object, least: int, most: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ConfigError(f"expected a whole number from {least} to {most:,}, not {shown(value)}")
    return int(value)


def real_number(value: object, least: float, most: float) -> float:
    """A number in this range, which may be written as a fraction."""
    try:
        top, slash, bottom = str(value).partition("/")
        number = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not least <= number <= most:
        raise ConfigError(f"expected a number from {least:g} to {most:g}, not {shown(value)}")
    return number
