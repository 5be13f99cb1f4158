"""Sizes that must be whole elements."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option as option
from fabriclab.numerics.dtypes import item_size


def whole_elements(size: int, dtype: str) -> int:
    if extra := size % item_size(dtype):
        below = size - extra
        above = size - extra + item_size(dtype)
        raise ConfigError(f"{size} bytes is not a whole number of {dtype}; use {below} or {above}")
    return size
