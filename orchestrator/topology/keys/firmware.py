"""Firmware versions, and the conditions on them in a compatibility matrix."""

from __future__ import annotations

import functools
import operator
import re

from fabriclab.core.errors import ConfigError

_VERSION = r"\d{1,9}(?:\.\d{1,9}){0,5}"
_CONDITION = re.compile(rf"(<=|>=|<|>|!=|==|)({_VERSION})|({_VERSION})\.\*")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne}


def parse_version(value: object) -> str:
    text = _text(value)
    if not re.fullmatch(_VERSION, text):
        raise ConfigError(f"{value!r:.60} is not a version; write numbers and dots, such as '2.10' or 2.10.1")
    return text


def parse_conditions(value: object) -> str:
    text = _text(value)
    if not all(_CONDITION.fullmatch(each) for each in text.split(",")):
        raise ConfigError(f"{value!r:.60} is not a range of versions; write '2.10', '2.*' or '>=2.1, <3'")
    return text


@functools.lru_cache(maxsize=4096)
def satisfies(version: str | None, conditions: str | None) -> bool:
    """A device that states no version meets no condition."""
    if conditions is None:
        return True
    return version is not None and all(_meets(_numbers(version), each) for each in conditions.split(","))


def _meets(version: tuple[int, ...], condition: str) -> bool:
    parts = _CONDITION.fullmatch(condition)
    assert parts
    if family := parts[3]:
        length = family.count(".") + 1
        return version[:length] == _numbers(family)[:length]
    return bool(_COMPARE.get(parts[1], operator.eq)(version, _numbers(parts[2])))


def _numbers(version: str) -> tuple[int, ...]:
    """Padded, so that 2 and 2.0 are one version."""
    return (*map(int, version.split(".")), 0, 0, 0, 0, 0)[:6]


def _text(value: object) -> str:
    if isinstance(value, float):
        raise ConfigError(
            f"was read as the number {value}, which cannot tell 2.1 from 2.10; put the version in quotes"
        )
    return "".join(str(value).split())
