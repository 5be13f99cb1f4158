"""Firmware versions, and the conditions on them in a compatibility matrix."""

from __future__ import annotations

import functools
import operator
import re

from fabriclab.core.errors import ConfigError

_MAX_PARTS = 6
_VERSION = rf"\d{{1,9}}(?:\.\d{{1,9}}){{0,{_MAX_PARTS - 1}}}"
# Such as `>=2.1` or `2.10`, or a family such as `2.*`.
_CONDITION = re.compile(rf"(?P<operator><=|>=|<|>|!=|==|)(?P<version>{_VERSION})|(?P<family>{_VERSION})\.\*")
_OPERATORS = {
    "": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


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
    if family := parts["family"]:
        length = family.count(".") + 1
        return version[:length] == _numbers(family)[:length]
    return bool(_OPERATORS[parts["operator"]](version, _numbers(parts["version"])))


def _numbers(version: str) -> tuple[int, ...]:
    """They are padded with zeros, so that 2 and 2.0 are one version."""
    numbers = tuple(map(int, version.split(".")))
    return numbers + (0,) * (_MAX_PARTS - len(numbers))


def _text(value: object) -> str:
    if isinstance(value, float):
        raise ConfigError(
            f"was read as the number {value}, which cannot tell 2.1 from 2.10; put the version in quotes"
        )
    return "".join(str(value).split())
