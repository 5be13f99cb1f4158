"""Flags that name an address or a wall time. Light, since every container's agent reads them."""

from __future__ import annotations

import re

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import SECOND, parse_time


def address_of(flag: str, text: str) -> str:
    """HOST:PORT, from that or from either half."""
    given = text.strip().removeprefix("tcp://")
    host, _, port = (f":{given}" if given.isdecimal() else given).partition(":")
    if (
        not given
        or not re.fullmatch(r"[\w.-]{0,253}:\d{0,5}", f"{host}:{port}", re.ASCII)
        or int(port or 0) > 65_535
    ):
        raise ConfigError(f"{flag}: '{text:.80}' is not HOST:PORT; write it like 127.0.0.1:7400")
    return f"{host or '127.0.0.1'}:{port or 0}"


def seconds_of(flag: str, text: str) -> float:
    try:
        if seconds := parse_time(text) / SECOND:
            return seconds
        raise ConfigError("must be longer than 0; try 30s")
    except ConfigError as error:
        raise ConfigError(f"{flag}: {error}") from None
