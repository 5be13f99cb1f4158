"""Looks up a million pairs at once, and works out only those that it has not seen."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fabriclab.numerics.dtypes import Array

# The second of a pair is below this.
_SECONDS = 2**31 - 1


class PairMemo(dict[int, int]):
    """A whole number for each pair of whole numbers."""

    def __init__(self, work_out: Callable[[int, int], int]) -> None:
        self._work_out = work_out

    def __missing__(self, key: int) -> int:
        self[key] = self._work_out(*divmod(key, _SECONDS))
        return self[key]

    def one(self, first: int, second: int) -> int:
        return self[first * _SECONDS + second]

    def many(self, firsts: Array | int, seconds: Array) -> Array:
        keys = (firsts * _SECONDS + seconds).tolist()
        return np.fromiter(map(self.__getitem__, keys), np.int64, len(keys))
