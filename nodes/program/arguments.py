"""Checks on what a program passes to the fabric."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fabriclab.core.dtypes import Array, DType, name_of
from fabriclab.core.errors import AccessError, ConfigError, FabricError


def whole_number(value: Any, what: str, error: type[FabricError] = ConfigError) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise error(f"{what} must be an integer, not {value!r}") from None
    if not 0 <= number < 2**63:
        raise error(f"{what} must be from 0 to 2**63 - 1, not {number}")
    return number


def rank_in(size: int, value: Any, error: type[FabricError] = ConfigError) -> int:
    rank = whole_number(value, "a rank", error)
    if rank >= size:
        raise error(f"there is no rank {rank}; the ranks are 0 to {size - 1}")
    return rank


def movable(value: Any) -> Array:
    array = np.asarray(value)
    name_of(array.dtype)
    return array


def as_elements(value: Any, dtype: DType) -> Array:
    """`value` in a window's type. Floats are rounded; anything else that would change is refused."""
    if isinstance(value, np.ndarray) and value.dtype == dtype:
        return value
    try:
        given = np.asarray(value)
        if given.dtype.kind == "c" and dtype.kind != "c":
            raise ValueError
        with np.errstate(all="ignore"):
            elements = np.asarray(value, dtype)
        if dtype.kind in "biu" and not (elements == given).all():
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise AccessError(f"a window of {name_of(dtype)} cannot hold {value!r:.80}") from None
    return elements


def one_element(value: Any, dtype: DType) -> bytes:
    elements = as_elements(value, dtype)
    if elements.size != 1:
        raise AccessError(f"this call takes one value, not {elements.size}")
    return elements.tobytes()


def addend(value: Any, dtype: DType) -> bytes:
    if dtype.kind in "SUMm" or dtype.names is not None:
        raise AccessError(f"elements of {name_of(dtype)} cannot be added")
    if dtype.kind == "u" and isinstance(value, int) and value < 0:
        value += 256**dtype.itemsize
    return one_element(value, dtype)
